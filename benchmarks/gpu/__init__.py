"""Training steps on an NVIDIA GPU, beside eager PyTorch and Inductor."""
