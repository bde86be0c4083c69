"""Published ONNX files and the packages that load them, on graphkiln and on ONNX Runtime."""
