"""Float formats, the batch-norm formula and the mpmath oracle. Knows no model."""
