"""ONNX models as IR."""
