"""A model's run in float64, as it is or with changes."""
