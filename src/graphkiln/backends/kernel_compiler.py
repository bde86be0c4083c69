"""Generates and assembles a fused graph's kernels. Only those that the disk cache lacks are assembled."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Protocol

from graphkiln.ir import Graph, Tensor
from graphkiln.ir.ops.reductions import CONTRACT, roles_of
from graphkiln.ir.ops.regions import KERNEL, bound_symbols
from graphkiln.ir.serialization import to_json
from graphkiln.ir.symbolic import Size, Symbol
from graphkiln.memory.buffers import Overwrites
from graphkiln.runtime import cache
from graphkiln.runtime.plan import Code

_OBJECTS = "objects"


def stored_objects(keys: Mapping[str, str]) -> dict[str, bytes]:
    return {name: code for name, key in keys.items() if (code := cache.read(_OBJECTS, key))}


class KernelsReplaced(Exception):
    """Some assembled kernels do not fit the device. The kernel compiler writes others if the graph is planned again."""


class Generated(Protocol):
    """What a target says of one kernel. Sizes are in the body's own symbols."""

    @property
    def units(self) -> Size: ...
    @property
    def scratch_bytes(self) -> Size: ...
    @property
    def cycles(self) -> Size: ...
    @property
    def overwrites(self) -> Sequence[tuple[int, int]]: ...


def _code(name: str, body: Graph, symbols: Sequence[Symbol], source: Generated, description: str) -> Code:
    contractions = [(node, roles_of(node)) for node in body.nodes if node.op is CONTRACT]
    return Code(
        name,
        tuple(symbol.name for symbol in symbols),
        len(body.parameters),
        source.units,
        source.scratch_bytes,
        source.cycles,
        ops=tuple(node.op.name for node in body.nodes if node.inputs and not node.op.source_index),
        flops=sum(2 * node.numel * roles.extent(roles.summed) for node, roles in contractions),
        bytes_moved=sum(
            node.type.nbytes for node in (*body.parameters, *body.outputs) if isinstance(node.type, Tensor)
        ),
        body=description,
        blocking=tuple(getattr(source, "blocking", None) or ()),
    )


class KernelCompiler(ABC):
    """A kernel is named by the hash of its description. Its object code is filed under the hash of its text."""

    def __init__(self, machine: str, threads: int) -> None:
        """`machine` covers whatever changes object code, beside the text. `threads` may assemble it."""
        self._machine, self.threads = machine, threads
        self.codes: dict[Graph, Code] = {}
        self._sources: dict[str, Generated] = {}
        self._texts: dict[str, str] = {}  # of each object, by name

    @abstractmethod
    def _write(self, name: str, body: Graph, symbols: Sequence[Symbol]) -> Generated: ...

    @abstractmethod
    def _object_names(self) -> list[str]:
        """The objects that the latest graph needs."""

    @abstractmethod
    def _assemble(self, texts: Sequence[str]) -> list[bytes]: ...

    def _name(self, body: Graph, description: str) -> str:
        return f"kernel_{cache.cache_key(description)[:16]}"

    def generate(self, graph: Graph) -> Overwrites:
        """Writes the text of a fused graph's kernels, and sets `codes` to theirs."""
        self.codes = {}
        for node in graph.nodes:
            if node.op is KERNEL and (body := node.attrs["body"]) not in self.codes:
                description = to_json(body)
                name, symbols = self._name(body, description), list(bound_symbols(node.attrs["sizes"]))
                if name not in self._sources:
                    self._sources[name] = self._write(name, body, symbols)
                self.codes[body] = _code(name, body, symbols, self._sources[name], description)
        return {body: self._sources[code.name].overwrites for body, code in self.codes.items()}

    def object_keys(self) -> dict[str, str]:
        return {name: cache.cache_key(self._machine, self._texts[name]) for name in dict.fromkeys(self._object_names())}

    def assemble(self, keys: Mapping[str, str]) -> dict[str, bytes]:
        objects = stored_objects(keys)
        missing = sorted(keys.keys() - objects.keys(), key=lambda name: -len(self._texts[name]))
        for name, code in zip(missing, self._assemble([self._texts[name] for name in missing]), strict=True):
            objects[name] = code
            cache.write(_OBJECTS, keys[name], code)
        return objects
