"""Sessions beside ONNX Runtime, OpenVINO and Inductor."""
