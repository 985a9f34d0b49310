"""ONNX models as programs, and their operators in torch."""
