"""A model against its own exact run: each step's rounding error, and its share of the drift."""
