"""Chooses the compilation target from the device, the backend's options and PyTorch's global settings."""

import importlib.util
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from graphkiln.backends.cpu.target import CpuTarget
from graphkiln.backends.target import Target
from graphkiln.compat import settings as torch_settings
from graphkiln.frontends.torch.aten.fallbacks import Unsupported


class Options(NamedTuple):
    """What `torch.compile(options=...)` may set."""

    strict: bool = False
    target: str | None = None  # "triton" also takes CPU tensors through the GPU's pipeline


def parse_options(given: Mapping[str, Any] | None) -> Options:
    if unknown := sorted(set(given or ()) - set(Options._fields)):
        raise ValueError(f"graphkiln has no option {unknown[0]!r}. Its options are 'strict' and 'target'.")
    options = Options(**given or {})
    if options.target not in (None, "triton"):
        raise ValueError(f"graphkiln has no target {options.target!r}. Leave it out, or give 'triton'.")
    return options._replace(strict=bool(options.strict))


class Settings(NamedTuple):
    """All of PyTorch's switches that change a GPU program. They are read at each call."""

    matmul_precision: str
    convolution_precision: str
    deterministic: bool


def current_settings() -> Settings:
    deterministic = torch_settings.deterministic_algorithms() or torch_settings.deterministic_cudnn()
    return Settings(
        torch_settings.float32_precision("cuda", "matmul"),
        torch_settings.float32_precision("cuda", "conv"),
        deterministic,
    )


def target_for(device: str, settings: Settings | None) -> Target:
    """With no settings, the CPU's own target."""
    if settings is None:
        return CpuTarget()
    if not importlib.util.find_spec("triton"):
        raise Unsupported("the GPU target needs Triton, which is not installed (pip install triton)")
    from graphkiln.backends.gpu.target import UnusableGpu, gpu_target

    try:
        return gpu_target(torch.device(device).index, settings.matmul_precision == "tf32", settings.deterministic)
    except UnusableGpu as error:
        raise Unsupported(str(error)) from None


def draw_seed(device: str = "cpu") -> torch.Tensor:
    """One int64 in host memory, from the device's default generator."""
    if device == "cpu":
        return torch.empty((), dtype=torch.int64, device="cpu").random_()
    generator = torch.cuda.default_generators[torch.device(device).index]
    offset = generator.get_offset()
    generator.set_offset(offset + 4)  # It counts in fours.
    mixed = generator.initial_seed() * 0x9E3779B97F4A7C15 + offset * 0xD1B54A32D192ED03
    return torch.scalar_tensor(mixed % (1 << 63), dtype=torch.int64, device="cpu")
