"""Runs PyTorch's own op and module databases through graphkiln, and compares with eager PyTorch."""
