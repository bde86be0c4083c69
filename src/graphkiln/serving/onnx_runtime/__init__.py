"""The parts of ONNX Runtime's interface that a session has for its clients."""
