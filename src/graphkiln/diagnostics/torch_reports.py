"""Makes a report from compiled PyTorch programs."""

from collections.abc import Iterable, Sequence
from typing import Any

from graphkiln.diagnostics.report import Report, report_of
from graphkiln.frontends.fallbacks import Fallback
from graphkiln.frontends.torch.capture.usage import CompiledParts, compiled_parts
from graphkiln.frontends.torch.tracing.executable import Executable


def report_on(
    built: Sequence[Executable],
    shown: Sequence[Executable],
    fallbacks: Iterable[Fallback],
    graph_breaks: Iterable[Fallback],
    recompiles: Iterable[Fallback],
) -> Report:
    """Kernels and memory are those of the `shown` programs, which run one at a time."""
    host_ops = (op.fallback for executable in built for op in executable.fallbacks)
    bound = [executable.bound for executable in shown if executable.bound]
    return report_of(bound, [*fallbacks, *host_ops], len(built), graph_breaks, recompiles)


def eager_graphs(parts: CompiledParts) -> list[Fallback]:
    return [*(Fallback("a graph runs eagerly", why) for why in parts.eager_reasons), *parts.eager_code]


def report_on_callable(compiled: Any) -> Report:
    try:
        parts = compiled_parts(compiled)
    except TypeError:
        kind = type(compiled).__name__
        raise TypeError(f"explain takes what train_step or torch.compile returns, not this {kind}") from None
    return report_on(parts.executables, parts.executables, eager_graphs(parts), parts.graph_breaks, parts.recompiles)
