"""PyTorch's ops, tensors and FX graphs, in graphkiln's terms."""
