"""PyTorch modules as programs."""
