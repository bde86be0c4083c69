"""What the whole frontend shares: facts about ATen ops, tensors and FX graphs, and graphkiln's own custom ops."""
