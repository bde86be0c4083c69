"""PyTorch programs as graphs: the `torch.compile` backend and `train_step`."""
