"""What graphkiln needs of PyTorch's internals, which differ between its releases."""
