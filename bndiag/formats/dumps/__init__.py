"""Saved inputs and activations."""
