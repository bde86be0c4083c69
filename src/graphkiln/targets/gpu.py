"""NVIDIA GPUs."""

from graphkiln.targets import Target


def gpu_target(index: int | None, allows_tf32: bool, deterministic: bool) -> Target:
    raise NotImplementedError("the GPU target is not built yet")
