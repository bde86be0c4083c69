"""Layers over sliding windows: convolution, pooling and resampling."""
