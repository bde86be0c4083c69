"""Records a function's ATen ops on fake tensors, and imports them as IR."""
