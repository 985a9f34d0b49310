"""ONNX files: reading them, and changing a copy."""
