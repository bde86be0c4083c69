"""The report that `graphkiln.explain` gives: kernels, memory, fallbacks and the profile."""

import html
import os
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from graphkiln.compat.pickling import VERSION_KEY, public, with_version, without_version
from graphkiln.diagnostics.roofline import machine_limits
from graphkiln.diagnostics.scaling import Scaling, scaling_of
from graphkiln.frontends.fallbacks import Fallback
from graphkiln.ir.locations import line_of
from graphkiln.ir.text import printable
from graphkiln.runtime.files import saving
from graphkiln.runtime.program import BoundProgram, Kernel

KERNELS_SHOWN = 12
LINE_WIDTH = 48


@dataclass(frozen=True)
class KernelProfile:
    """All launches of one kernel in one call."""

    kernel: Kernel
    calls: int
    seconds: float
    flops: int
    bytes_moved: int

    @property
    def gflops(self) -> float:
        return self.flops / self.seconds / 1e9

    @property
    def gigabytes_per_second(self) -> float:
        return self.bytes_moved / self.seconds / 1e9

    @property
    def share_of_limit(self) -> float:
        """Of the tighter of the machine's arithmetic and memory limits. Data that is in cache can exceed 1."""
        return machine_limits(self.kernel.gpu).seconds_for(self.flops, self.bytes_moved) / self.seconds


@public
@dataclass(frozen=True, repr=False)
class Report:
    """Kernels and memory are those of the latest call. Fallbacks and compilations cover all calls."""

    kernels: list[Kernel]
    fallbacks: list[Fallback]
    arena_bytes: int
    lower_bound_bytes: int  # the most bytes that are live at once, which no arena can go below
    workspace_bytes: int  # the arena and every thread's scratch, which is what `memory_budget` limits
    compilations: int
    host_seconds: float  # in the ops that PyTorch runs, once a call has been profiled
    graph_breaks: list[Fallback]
    recompiles: list[Fallback]
    _programs: list[BoundProgram] = field(compare=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the report as one HTML page, which needs no network."""
        text = self._page()
        with saving(Path(path)) as file:
            file.write(text.encode())

    def _repr_html_(self) -> str:
        """For notebooks. The frame keeps the page's style and script to itself."""
        frame = 'title="graphkiln" sandbox="allow-scripts" style="width: 100%; height: 720px; border: 0"'
        return f'<iframe {frame} srcdoc="{html.escape(self._page())}"></iframe>'

    def _page(self) -> str:
        from graphkiln.diagnostics.page import page_text

        remarks = {"fallback": self.fallbacks, "graph break": self.graph_breaks, "recompile": self.recompiles}
        rows = [{"kind": kind, **asdict(remark)} for kind, group in remarks.items() for remark in group]
        return page_text(self._programs, self.kernels, rows, self.compilations)

    def __getstate__(self) -> dict[str, Any]:
        """Programs hold addresses in this process."""
        return with_version(asdict(replace(self, _programs=[])))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(without_version(state), _programs=[])
        if VERSION_KEY in state:
            records = {"kernels": Kernel, "fallbacks": Fallback, "graph_breaks": Fallback, "recompiles": Fallback}
            vars(self).update({name: [kind(**row) for row in state[name]] for name, kind in records.items()})

    @property
    def profile(self) -> list[KernelProfile]:
        """Slowest first. It is empty until a call has run inside `graphkiln.profile()`."""
        rows = [
            KernelProfile(same[0], len(same), seconds, sum(k.flops for k in same), sum(k.bytes_moved for k in same))
            for same in self._equal_kernels()
            if (seconds := sum(kernel.seconds or 0 for kernel in same))
        ]
        return sorted(rows, key=lambda row: -row.seconds)

    def scaling(self, threads: int) -> Scaling:
        """Replays the profile on so many cores like this machine's."""
        return scaling_of(self._programs, threads)

    def _equal_kernels(self) -> list[list[Kernel]]:
        groups: dict[str, list[Kernel]] = {}
        for kernel in self.kernels:
            groups.setdefault(kernel.name, []).append(kernel)
        return list(groups.values())

    def __repr__(self) -> str:
        figures = {
            "kernels": len(self.kernels),
            "arena bytes": self.arena_bytes,
            "lower bound bytes": self.lower_bound_bytes,
            "workspace bytes": self.workspace_bytes,
            "compilations": self.compilations,
            "fallbacks": len(self.fallbacks),
        }
        lines = [f"{name:18}{value:>14,}" for name, value in figures.items()]
        lines += [f"  {printable(str(remark))}" for remark in (*self.fallbacks, *self.graph_breaks, *self.recompiles)]
        lines += [f"{'host ops, ms':18}{self.host_seconds * 1e3:14.3f}"] * bool(self.host_seconds)
        return "\n".join(lines + self._kernel_table())

    def _kernel_table(self) -> list[str]:
        """The slowest kernels, or without a profile, those that fuse the most ops."""
        if profile := self.profile:
            header = "calls        ms  GFLOP/s    GB/s  of limit  ops"
            rows = [
                f"{row.calls:5}{row.seconds * 1e3:10.3f}{row.gflops:9.0f}{row.gigabytes_per_second:8.0f}"
                f"{row.share_of_limit:10.0%}  {_summary(row.kernel)}"
                for row in profile
            ]
        else:
            header, groups = "calls  ops", sorted(self._equal_kernels(), key=lambda same: -len(same[0].ops))
            rows = [f"{len(same):5}  {_summary(same[0])}" for same in groups]
        more = [f"       and {len(rows) - KERNELS_SHOWN} more"] if len(rows) > KERNELS_SHOWN else []
        return ["", header, *rows[:KERNELS_SHOWN], *more] if rows else []


def report_of(
    bound: Sequence[BoundProgram],
    fallbacks: Iterable[Fallback],
    compilations: int,
    graph_breaks: Iterable[Fallback] = (),
    recompiles: Iterable[Fallback] = (),
) -> Report:
    """For programs that run one at a time."""
    return Report(
        kernels=[kernel for program in bound for kernel in program.kernels],
        fallbacks=list(dict.fromkeys(fallbacks)),
        arena_bytes=max((program.arena_bytes for program in bound), default=0),
        lower_bound_bytes=max((program.lower_bound_bytes for program in bound), default=0),
        workspace_bytes=max((program.workspace_bytes for program in bound), default=0),
        compilations=compilations,
        host_seconds=sum(program.host_seconds.get(step.call, 0) for program in bound for step in program.host_steps),
        graph_breaks=list(dict.fromkeys(graph_breaks)),
        recompiles=list(recompiles),
        _programs=list(bound),
    )


def _summary(kernel: Kernel) -> str:
    """What it computes, and the first of its lines."""
    line = next(filter(line_of, kernel.sources), "")
    title = textwrap.shorten(kernel.title, LINE_WIDTH, placeholder=" ...")
    return printable(f"{title:{LINE_WIDTH}}  {os.path.basename(line)}".rstrip())
