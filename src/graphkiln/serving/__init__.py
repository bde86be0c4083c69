"""Inference on fixed weights, from an ONNX file, a `.kiln` file or an exported module."""
