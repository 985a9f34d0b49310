"""A model and its steps, as plain data."""
