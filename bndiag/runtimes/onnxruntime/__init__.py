"""Running models and single nodes in onnxruntime."""
