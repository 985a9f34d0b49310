"""Testing batch-norm kernels, without a model, against mpmath."""
