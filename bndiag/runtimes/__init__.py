"""Running models: `Program`s for the analysis, and single batch-norm kernels."""
