"""The PyTorch frontend: the `torch.compile` backend and `export`, which turn PyTorch programs into IR.

Its folders depend on each other in this order: `aot`, `capture` and `saved_frames`, `tracing`, `lowerings`, `aten`.
"""
