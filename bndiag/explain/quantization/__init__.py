"""Quantised models: which tensors cost the accuracy, and why."""
