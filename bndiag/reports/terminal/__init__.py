"""A report as the terminal shows it."""
