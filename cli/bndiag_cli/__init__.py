"""The bndiag command. Only this package prints and exits."""
