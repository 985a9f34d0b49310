"""Pairing the other side's tensors with the model's values."""
