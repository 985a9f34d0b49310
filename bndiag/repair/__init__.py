"""Writing a repaired copy of a model, and proving it."""
