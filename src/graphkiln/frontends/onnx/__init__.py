"""The ONNX frontend: reads a model, and translates it to the IR."""
