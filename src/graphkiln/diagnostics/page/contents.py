"""Turns one program's kernels, dependencies and memory plan into JSON data for the HTML report."""

import base64
import gzip
import itertools
from collections.abc import Iterator
from typing import Any

from graphkiln.diagnostics.page.repeats import stretches
from graphkiln.diagnostics.roofline import machine_limits
from graphkiln.diagnostics.scaling import THREAD_COUNTS
from graphkiln.ir.locations import line_of, name_of, op_of, quoted
from graphkiln.ir.symbolic import hint_of
from graphkiln.ir.text import to_text
from graphkiln.memory.buffers import Location
from graphkiln.runtime.listing import Entry, Value
from graphkiln.runtime.plan import CallStep, HostStep, JumpStep, KernelStep, LabelStep, MoveStep
from graphkiln.runtime.program import BoundProgram, Kernel


def _packed(text: str) -> str:
    """Generated code is long, and the page unpacks only what is looked at."""
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


def _nbytes(value: Value) -> int:
    return hint_of(value.tensor.nbytes)


class ProgramContents:
    """A dependency graph of kernel launches, host ops and control-flow steps, which cite source lines by index."""

    def __init__(self, bound: BoundProgram, kernels: Iterator[Kernel]) -> None:
        assert bound.program.origin
        self._bound, self._origin, self._listing = bound, bound.program.origin, bound.listing()
        self._sources: dict[str, int] = {}
        self._codes: dict[str, dict[str, str]] = {}
        self._nodes: list[dict[str, Any]] = []
        self._writes: dict[tuple[str, int], list[tuple[Value, int]]] = {}  # to each buffer, with their nodes
        self._pointers: dict[int, tuple[str, int]] = {}  # the buffer that each register points into
        launches = {id(steps[0]): steps for steps in bound.launches if steps}
        self._replays = zip(*map(bound.replayed, THREAD_COUNTS), strict=True)
        entries, host_seconds = iter(self._listing.entries), bound.host_seconds
        for entry in entries:
            if steps := launches.get(id(entry.step)):
                self._add_launch([entry, *itertools.islice(entries, len(steps) - 1)], steps, next(kernels))
            elif isinstance(entry.step, HostStep):
                seconds = host_seconds.get(entry.step.call)
                self._add_node([entry], kind="host", name=entry.name, title=entry.name, seconds=seconds)
            else:
                self._add_control(entry)

    def _add_control(self, entry: Entry) -> None:
        step, title = entry.step, entry.name if entry.name in ("call", "return") else None
        if isinstance(step, MoveStep | CallStep):
            self._pointers |= dict(zip(step.registers, map(self._buffer, step.locations), strict=True))
        elif isinstance(step, LabelStep):
            title = f"label {step.label}"
        elif isinstance(step, JumpStep):
            title = f"jump to label {' or '.join(map(str, step.labels))}"
        if title:
            self._add_node([entry], kind="control", name=title, title=title)

    def _buffer(self, location: Location) -> tuple[str, int]:
        """A loop's rows and a function's arguments are reached through registers."""
        return self._pointers.get(location.number, location[:2]) if location.space == "pointer" else location[:2]

    def _source(self, source: str | None) -> int | None:
        return self._sources.setdefault(source, len(self._sources)) if source else None

    def _add_launch(self, entries: list[Entry], steps: list[KernelStep], kernel: Kernel) -> None:
        plan, listing = self._listing.plan, self._listing
        if kernel.name not in self._codes:
            codes = {plan.codes[step.code]: plan.sizes_of(step, listing.size) for step in steps}
            self._codes[kernel.name] = {
                "IR": _packed("\n\n".join(to_text(listing.bodies[code.name], name=code.name) for code in codes)),
                "Generated code": _packed(self._origin.target.generated_code(self._bound.program, list(codes))),
                "JSON": _packed("\n".join(code.to_json(sizes) for code, sizes in codes.items())),
            }
        figures: dict[str, Any] = {"seconds": kernel.seconds, "flops": kernel.flops, "bytes": kernel.bytes_moved}
        figures["scaled"] = next(self._replays, None)
        best = machine_limits(kernel.gpu).seconds_for(kernel.flops, kernel.bytes_moved) if kernel.seconds else None
        by_work = sorted(entries, key=lambda entry: -hint_of(plan.codes[entry.step.code].flops))  # type: ignore[union-attr]
        self._add_node(entries, by_work, kind="kernel", name=kernel.name, title=kernel.title, best=best, **figures)

    def _add_node(self, entries: list[Entry], by_work: list[Entry] | None = None, **fields: Any) -> None:
        number, after = len(self._nodes), set[int]()
        reads, writes = dict[Value, None](), dict[Value, None]()
        for entry in entries:
            for value in (operand for operand in entry.reads if operand.location.space != "tile"):
                after.update(makers := self._makers(value))
                reads |= {} if number in makers else {value: None}
            for value in (operand for operand in entry.writes if operand.location.space != "tile"):
                self._writes.setdefault(self._buffer(value.location), []).append((value, number))
                writes[value] = None
        sources = dict.fromkeys(source for entry in by_work or entries for source in entry.sources)
        self._nodes.append(
            {
                **fields,
                "phase": entries[0].step.phase,
                "sources": list(map(self._source, sources)),
                "after": sorted(after - {number}),
                "reads": list(map(self._described, reads)),
                "writes": list(map(self._described, writes)),
            }
        )

    def _makers(self, value: Value) -> set[int]:
        """The latest to write each part of it."""
        start, writes = hint_of(value.location.offset), self._writes.get(self._buffer(value.location), [])
        latest = {hint_of(operand.location.offset): (_nbytes(operand), node) for operand, node in writes}
        return {node for at, (nbytes, node) in latest.items() if at < start + _nbytes(value) and start < at + nbytes}

    def _described(self, value: Value) -> tuple[str, str, int]:
        return self._listing.place(value.location), str(value.tensor), _nbytes(value)

    def _owner(self, place: tuple[str, int], phase: int) -> dict[str, Any]:
        """What a buffer holds in that phase, since kernels may overwrite their operands."""
        if not (writes := self._writes.get(place)):
            return {"node": None, "source": None, "type": ""}
        value, node = next((x for x in reversed(writes) if self._nodes[x[1]]["phase"] <= phase), writes[0])
        source = self._source(value.source)
        main = next(iter(self._nodes[node]["sources"]), None)
        return {"node": node, "source": main if source is None else source, "type": str(value.tensor)}

    def _memory(self) -> dict[str, Any]:
        plan, size, bound = self._listing.plan, self._listing.size, self._bound
        changes = [0] * (max((buffer.last for buffer in plan.arena), default=0) + 2)
        for nbytes, first, last in plan.arena:
            changes[first] += size(nbytes)
            changes[last + 1] -= size(nbytes)
        live = list(itertools.accumulate(changes))
        peak, count, end = live.index(max(live)), len(plan.names), max((x.phase for x in plan.steps), default=0)
        return {
            "arena": bound.arena_bytes,
            "lowerBound": bound.lower_bound_bytes,
            "scratch": bound.workspace_bytes - bound.arena_bytes,
            "parameters": sum(size(buffer.nbytes) for buffer in plan.callers[:count]),
            "peak": peak,
            "phases": end + 1,
            "buffers": [
                {"offset": at, "bytes": size(nbytes), "first": first, "last": last, **self._owner(("arena", n), peak)}
                for n, (at, (nbytes, first, last)) in enumerate(zip(self._listing.offsets, plan.arena, strict=True))
            ],
            "outputs": [
                {"bytes": size(buffer.nbytes), **self._owner(("caller", number), end)}
                for number, buffer in enumerate(plan.callers[count:], count)
            ],
        }

    def as_data(self) -> dict[str, Any]:
        memory = self._memory()
        lines = dict.fromkeys(filter(None, map(line_of, self._sources)))
        return {
            "target": self._origin.target.title,
            "threadCounts": THREAD_COUNTS,
            "nodes": self._nodes,
            "stretches": stretches([node["name"] for node in self._nodes]),
            "codes": self._codes,
            "memory": memory,
            "sources": [(line_of(source), name := name_of(source), op_of(name or "")) for source in self._sources],
            "lines": {line: quoted(line) for line in lines},
            "timings": self._origin.timings,
            "wasCached": self._origin.was_cached,
        }
