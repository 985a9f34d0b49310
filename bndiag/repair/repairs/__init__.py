"""One file for each kind of repair. docs/fix.md gives the methods."""
