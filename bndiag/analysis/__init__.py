"""Measuring a `Program`: local and accumulated error, drift, blame. Never asks for a model's format."""
