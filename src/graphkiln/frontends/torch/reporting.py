"""Makes a report from compiled PyTorch programs."""

from collections.abc import Iterable, Sequence
from typing import Any

from graphkiln.diagnostics.report import Fallback, Report
from graphkiln.frontends.torch import backend
from graphkiln.frontends.torch.executable import Executable


def report_on(built: Sequence[Executable], shown: Sequence[Executable], fallbacks: Iterable[Fallback]) -> Report:
    """Kernels and memory are those of the `shown` programs, which run one at a time."""
    host_ops = (
        Fallback(f"{op.name} runs through PyTorch", "the op has no generated code", op.source)
        for each in built
        for op in each.fallbacks
    )
    bound = [each.bound for each in shown if each.bound]
    return Report(
        kernels=[kernel for each in bound for kernel in each.kernels],
        fallbacks=list(dict.fromkeys([*fallbacks, *host_ops])),
        arena_bytes=max((each.arena_bytes for each in bound), default=0),
        lower_bound_bytes=max((each.lower_bound_bytes for each in bound), default=0),
        workspace_bytes=max((each.workspace_bytes for each in bound), default=0),
        compilations=len(built),
    )


def eager_graphs(parts: backend.CompiledParts) -> list[Fallback]:
    return [Fallback("a graph runs eagerly", why) for why in parts.eager_reasons]


def report_on_callable(compiled: Any) -> Report:
    try:
        parts = backend.compiled_parts(compiled)
    except TypeError:
        kind = type(compiled).__name__
        raise TypeError(f"explain takes what train_step or torch.compile returns, not this {kind}") from None
    return report_on(parts.executables, parts.executables, eager_graphs(parts))
