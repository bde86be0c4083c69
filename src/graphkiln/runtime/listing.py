"""Prints a plan at concrete sizes: its graph of kernels, its execution order and its memory map."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphkiln.ir import Graph, Tensor
from graphkiln.ir.attributes import map_sizes
from graphkiln.ir.ops.chunks import in_chunk
from graphkiln.ir.serialization import from_json
from graphkiln.ir.symbolic import Size, evaluate, hint_of
from graphkiln.ir.text import printable, to_text
from graphkiln.memory.buffers import Location
from graphkiln.runtime.plan import HostStep, KernelStep, Plan, Step


class Value(NamedTuple):
    location: Location
    tensor: Tensor
    source: str | None  # of a result


class Entry(NamedTuple):
    step: Step
    name: str
    reads: list[Value]
    writes: list[Value]
    sources: tuple[str, ...]


class Listing:
    def __init__(self, plan: Plan, size: Callable[[Size], int], offsets: Sequence[int]) -> None:
        self.plan, self.size, self.offsets = plan, in_chunk(size, 0), offsets
        self.bodies: dict[str, Graph] = {code.name: from_json(code.body) for code in plan.codes}
        self.entries = list(map(self._entry, plan.steps))

    def _entry(self, step: Step) -> Entry:
        if isinstance(step, KernelStep):
            code, size = self.plan.codes[step.code], self.plan.sizes_of(step, self.size)
            name, count, body = code.name, code.operands, self.bodies[code.name]
            types = [
                map_sizes(x.type, functools.partial(evaluate, values=size)) for x in body.parameters + body.outputs
            ]
            makers = step.result_sources
        elif isinstance(step, HostStep):
            name, count, types = step.name, len(step.operands), map_sizes(step.operands + step.results, self.size)
            makers = (next(iter(step.sources), None),) * len(step.results)
        else:
            return Entry(step, type(step).__name__.removesuffix("Step").lower(), [], [], ())
        values = [
            Value(location._replace(offset=self.size(location.offset)), kind, source)
            for location, kind, source in zip(step.locations, types, (None,) * count + makers, strict=True)
            if isinstance(kind, Tensor)
        ]
        return Entry(step, name, values[:count], values[count:], step.sources)

    def place(self, location: Location) -> str:
        space, number, offset = location
        name = f"{space}{number}"
        if space == "caller" and (names := self.plan.names):
            name = names[number] if number < len(names) else f"output{number - len(names)}"
        return printable(name) + (f"+{offset}" if offset else "")

    def _call(self, entry: Entry, describe: Callable[[Value], str]) -> str:
        if isinstance(step := entry.step, KernelStep | HostStep):
            reads, writes = (", ".join(map(describe, values)) for values in (entry.reads, entry.writes))
            return f"{writes and f'{writes} = '}{printable(entry.name)}({reads})"
        settings = [f"{name}={value}" for name, value in zip(step._fields[2:], step[2:], strict=True)]
        return f"{entry.name}({', '.join([*map(self.place, step.locations), *settings])})"

    def graph_text(self) -> str:
        """The graph of kernels, then the body of each."""
        calls = [f"  {self._call(x, lambda value: f'{self.place(value[0])}: {value[1]}')}" for x in self.entries]
        return "\n\n".join(["\n".join(["graph main:", *calls]), *(to_text(x, name=n) for n, x in self.bodies.items())])

    def order_text(self) -> str:
        lines = ["# Steps of one phase may overlap.", f"{'step':>6}{'phase':>7}"]
        for number, entry in enumerate(self.entries):
            lines.append(f"{number:6}{entry.step.phase:7}  {self._call(entry, lambda x: self.place(x.location))}")
            lines += [f"{'':17}# {printable(source)}" for source in entry.sources]
        return "\n".join(lines)

    def memory_text(self) -> str:
        plan, size = self.plan, self.size
        lines = [f"{'buffer':12}{'offset':>14}{'bytes':>14}{'first phase':>13}{'last phase':>12}"]
        for number, (offset, (nbytes, first, last)) in enumerate(zip(self.offsets, plan.arena, strict=True)):
            lines.append(f"{f'arena{number}':12}{offset:14}{size(nbytes):14}{first:13}{last:12}")
        lines += ["", "# Outside the arena", f"{'bytes':>14}"]
        for number, tensor in enumerate(plan.callers):
            lines.append(
                f"{size(tensor.nbytes):14}  {self.place(Location('caller', number))}: {map_sizes(tensor, size)}"
            )
        lines += [f"{len(blob.data):14}  literal{number}" for number, blob in enumerate(plan.literals)]
        return "\n".join(lines)

    def files(self) -> dict[str, str]:
        return {"final_graph.ir": self.graph_text(), "order.txt": self.order_text(), "memory.txt": self.memory_text()}


def typical_listing(plan: Plan) -> Listing:
    return Listing(plan, hint_of, plan.offsets)
