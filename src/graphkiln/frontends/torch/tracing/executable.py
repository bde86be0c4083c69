"""Runs a compiled trace on PyTorch tensors. Work that depends only on sizes is done once for each set of them."""

import operator
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from graphkiln.compiler.driver import BudgetedProgram, compile_program
from graphkiln.frontends.fallbacks import HostOp
from graphkiln.frontends.torch.aten.devices import Settings, current_settings, draw_seed, target_for
from graphkiln.frontends.torch.aten.fallbacks import Unsupported
from graphkiln.frontends.torch.aten.layouts import TORCH_DTYPES, Layout, as_pairs
from graphkiln.frontends.torch.tracing.host import SECOND_HALF, run_host_op
from graphkiln.frontends.torch.tracing.importer import Result
from graphkiln.frontends.torch.tracing.signature import Signature
from graphkiln.ir import Graph
from graphkiln.ir.ops.collectives import VOTE
from graphkiln.ir.ops.control import all_nodes
from graphkiln.ir.ops.effects import HOST
from graphkiln.ir.symbolic import Expr, evaluate
from graphkiln.runtime.calls import BindingCache, BoundCall, CallingConvention
from graphkiln.runtime.program import BoundProgram, Program

_MAX_BINDINGS = 256
_OWN_CALLS = SECOND_HALF, VOTE  # These host ops are no fallbacks.
_address_of = torch.Tensor.data_ptr
Picker = Callable[[Sequence[Any]], Sequence[Any]]
# Makes one result from the inputs and the graph's outputs.
Maker = Callable[[Sequence[Any], Sequence[torch.Tensor]], Any]


def picker(positions: Sequence[int]) -> Picker:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class _OverlapCheck:
    """Refuses a call in which a written input shares memory with another input."""

    def __init__(self, lengths: Sequence[int], written: set[int]) -> None:
        numbers = [number for number, length in enumerate(lengths) if length]
        self._written = picker([number for number in numbers if number in written])
        self._written_lengths = self._written(lengths)
        self._read = [(number, lengths[number]) for number in numbers if number not in written]
        # Weights rarely move, so their sorted ranges are kept: (addresses, starts, ends).
        self._ranges: tuple[Any, list[int], list[int]] = (None, [], [])

    def __call__(self, addresses: Sequence[int]) -> None:
        known, starts, ends = self._ranges
        if (written := self._written(addresses)) != known:
            ranges = sorted((a, a + n) for a, n in zip(written, self._written_lengths, strict=True))
            if any(first[1] > second[0] for first, second in pairwise(ranges)):
                raise Unsupported("two inputs that are changed in place overlap")
            starts, ends = [start for start, _ in ranges], [end for _, end in ranges]
            self._ranges = written, starts, ends
        for number, length in self._read:
            following = bisect_right(ends, addresses[number])
            if following < len(starts) and starts[following] < addresses[number] + length:
                raise Unsupported("an input that is changed in place overlaps another input")


def _maker(result: Result, sizes: Mapping[str, int]) -> Maker:
    """Here `value` counts the finished graph's outputs. A "tensor" with a layout is a view of that output."""
    kind, value, layout, _, position = result
    if kind == "constant":
        constant = evaluate(value, sizes) if isinstance(value, Expr) else value
        return lambda inputs, outputs: constant
    if kind == "number":
        return lambda inputs, outputs: outputs[value].item()
    if kind == "input":
        return lambda inputs, outputs: inputs[position]
    if layout is None:
        return lambda inputs, outputs: outputs[value]
    shape, strides, offset = layout.evaluated(sizes)
    dtype = TORCH_DTYPES[layout.dtype]

    def view(inputs: Sequence[Any], outputs: Sequence[torch.Tensor]) -> Any:
        base = as_pairs(inputs[position] if kind == "view" else outputs[value])
        made = base.as_strided(shape, strides, base.storage_offset() + offset).detach().view(dtype)
        if layout.is_complex:
            made = torch.view_as_complex(made)
            return (made.conj() if layout.is_conjugate else made).detach()
        return made

    return view


class Home(NamedTuple):
    """The device, the target and the memory budget that a trace is compiled for."""

    device: str
    wants_triton: bool
    memory_budget: int | None


def _allocators(outputs: Sequence[Layout], sizes: Mapping[str, int]) -> list[Callable[[], torch.Tensor]]:
    allocators: list[Callable[[], torch.Tensor]] = []
    for layout in outputs:
        (shape, strides, _), dtype, device = layout.evaluated(sizes), TORCH_DTYPES[layout.dtype], layout.device
        if layout.is_complex:
            shape, strides, dtype = shape[:-1], tuple(stride // 2 for stride in strides[:-1]), dtype.to_complex()
        allocators.append(partial(torch.empty_strided, shape, strides, dtype=dtype, device=torch.device(device)))
    return allocators


class Binding(BoundCall[torch.Tensor]):
    """An executable at one set of sizes."""

    def __init__(self, executable: "Executable", sizes: Mapping[str, int]) -> None:
        super().__init__(executable.program().bind(sizes), executable.convention)
        self.makers = None if self.bound.program.has_late_outputs else executable.makers_at(sizes)
        lengths, written = [evaluate(nbytes, sizes) for nbytes in executable.input_bytes], executable.written_tensors
        self.check_overlap = _OverlapCheck(lengths, written) if written else None


class Executable:
    """A trace that has been compiled, and can be called on tensors. Calls may overlap.

    A call reads only the sizes that the examples had as symbolic. The caller answers for the rest of the inputs'
    metadata being as it was traced, as Dynamo's guards do.
    """

    def __init__(
        self,
        graph: Graph,
        signature: Signature,
        outputs: Sequence[Layout],
        results: Sequence[Result],
        written: Sequence[int],
        needs_seed: bool,
        home: Home,
    ) -> None:
        self.signature, self.written = signature, frozenset(written)
        self.outputs, self.results = tuple(outputs), list(results)
        self._home, self._uses_triton = home, home.wants_triton or home.device != "cpu"
        self._graph = graph
        self._programs: dict[Settings | None, Program | BudgetedProgram] = {}
        self.program()
        if not self._uses_triton:
            del self._graph  # Only a GPU has settings that ask for another program.
        self.bound: BoundProgram | None = None  # the latest call's
        host_ops = (n for n in all_nodes(graph) if n.op is HOST and not n.attrs["call"].startswith(_OWN_CALLS))
        self.fallbacks = tuple(HostOp(n.attrs["name"], n.source) for n in host_ops if n.attrs["name"] != "print")
        layouts = {position: layout for position, layout in enumerate(signature.layouts) if layout}
        self.tensors_of = picker(list(layouts))
        self.input_bytes = [layout.physical.nbytes for layout in layouts.values()]
        self.written_tensors = {number for number, position in enumerate(layouts) if position in self.written}
        self._written_of = picker(written)
        seed = partial(draw_seed, home.device) if needs_seed else None
        self.convention = CallingConvention(_address_of, partial(_allocators, self.outputs), seed, run_host_op)
        self._readers = [slot.read for slot in signature.slots]
        self._bindings = BindingCache[Binding | None](_MAX_BINDINGS)

    def program(self) -> Program | BudgetedProgram:
        """The program for PyTorch's present settings."""
        settings = current_settings() if self._uses_triton else None
        if settings not in self._programs:
            graph, target, budget = self._graph, target_for(self._home.device, settings), self._home.memory_budget
            program = compile_program(graph, target) if budget is None else BudgetedProgram(graph, target, budget)
            self._programs[settings] = program
        return self._programs[settings]

    def binding_for(self, inputs: Sequence[Any], also: tuple[Any, ...] = ()) -> Binding | None:
        """None if a guard fails. `also` holds any other metadata that can vary: a new value checks all of it."""
        if self._uses_triton:
            if self._home.device != "cpu" and torch.cuda.is_current_stream_capturing():
                raise Unsupported("the caller is capturing a CUDA graph")
            also = (*also, current_settings())
        key = (*also, *[read(inputs) for read in self._readers]) if self._readers else also
        try:
            return self._bindings[key]
        except KeyError:
            sizes = self.signature.sizes_for(inputs)
        return self._bindings.add(key, None if sizes is None else Binding(self, sizes))

    def accepts(self, inputs: Sequence[Any]) -> bool:
        """Whether the guards hold. If they do not, trace another specialisation."""
        return self.binding_for(inputs) is not None

    def __call__(self, inputs: Sequence[Any], extra_addresses: Sequence[int] = ()) -> list[Any]:
        """Raises `Unsupported`, with nothing changed, if a guard fails or a written input overlaps another."""
        binding = self.binding_for(inputs)
        if binding is None:
            raise Unsupported("the inputs' sizes differ from those that were traced")
        return self.run(binding, inputs, extra_addresses)

    def run(self, binding: Binding, inputs: Sequence[Any], extra_addresses: Sequence[int] = ()) -> list[Any]:
        addresses = list(map(_address_of, self.tensors_of(inputs)))
        if binding.check_overlap:
            binding.check_overlap(addresses)
        self.bound = binding.bound
        outputs, late_sizes = binding.run(addresses, extra_addresses)
        if binding.check_overlap:
            torch.autograd.graph.increment_version(self._written_of(inputs))
        makers = binding.makers if late_sizes is None else self.makers_at(late_sizes)
        return outputs if makers is None else [make(inputs, outputs) for make in makers]

    def makers_at(self, sizes: Mapping[str, int]) -> list[Maker] | None:
        """None if the results are exactly the graph's outputs."""
        if self.results == [Result("tensor", number) for number in range(len(self.outputs))]:
            return None
        return [_maker(result, sizes) for result in self.results]
