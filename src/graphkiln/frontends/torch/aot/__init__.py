"""What the `torch.compile` backend does around AOTAutograd, which splits a graph into forward and backward passes."""
