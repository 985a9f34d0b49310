"""PyTorch checkpoints and modules: reading them, and changing a copy."""
