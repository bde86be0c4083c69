"""Turns a module into a model with fixed weights, through `torch.export`."""

import dataclasses
import functools
import itertools
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export import dynamic_shapes as shapes
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from graphkiln.compat import pytrees, symbolic_shapes
from graphkiln.compat.aot_autograd import export_hooks_removed
from graphkiln.compat.collector import collector_paused
from graphkiln.compat.dispatch import FakeTensorMode
from graphkiln.compat.dynamo import ConstantSource
from graphkiln.frontends.model import Condition, Interface, Model, Port, blank_state
from graphkiln.frontends.signature import takes_shapes
from graphkiln.frontends.size_constraints import Guard
from graphkiln.frontends.torch import specialization
from graphkiln.frontends.torch.aten import recurrent_ops
from graphkiln.frontends.torch.aten.arrays import to_array
from graphkiln.frontends.torch.aten.fallbacks import Unsupported
from graphkiln.frontends.torch.aten.fx_graphs import all_nodes, example_of, examples_of
from graphkiln.frontends.torch.aten.fx_interpreter import run_graph
from graphkiln.frontends.torch.aten.layouts import as_pairs, require_supported
from graphkiln.frontends.torch.capture.prepare import prepare
from graphkiln.frontends.torch.other_sizes import breaking, tied_to
from graphkiln.frontends.torch.tracing.control_ops import CONTROL_OPS
from graphkiln.frontends.torch.tracing.expressions import Translator, is_rounded
from graphkiln.frontends.torch.tracing.fake_inputs import FakeInputs
from graphkiln.frontends.torch.tracing.host import run_host_op
from graphkiln.frontends.torch.tracing.importer import Imported, Result, import_recording
from graphkiln.frontends.torch.tracing.recording import record
from graphkiln.frontends.torch.tracing.signature import Signature
from graphkiln.ir import DType, Graph, Node, ops
from graphkiln.ir.interpreter import Array
from graphkiln.ir.symbolic import (
    Shape,
    Size,
    Symbol,
    at_most,
    evaluate,
    hint_of,
    maximum,
    minimum,
    of_atom,
    substitute,
    symbol,
    symbols_of,
)

_MOST_FALLBACKS = 80  # Enough for four axes, each of which may be zero, one or more.
_MOST_PATHS = 6
_NEW_PATH = -1
_CONCATENATIONS = torch.ops.aten.cat.default, torch.ops.aten.concat.default, torch.ops.aten.concatenate.default
Snapshots = dict[object, tuple[torch.Tensor, Array]]  # by the memory, which the tensor keeps from being used again


class _FunctionModule(nn.Module):
    """Wraps a plain function, since `torch.export` takes only modules."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


class _RecurrenceAsLoops(TorchFunctionMode):
    """PyTorch would unroll an RNN, GRU or LSTM, and so fix a length that is dynamic."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_network = function in recurrent_ops.KINDS and not kwargs and isinstance(args[3], bool)  # It is not packed.
        if is_network and isinstance(args[0].shape[1 if args[-1] else 0], torch.SymInt):
            return recurrent_ops.run_network(recurrent_ops.KINDS[function], *args)
        return function(*args, **kwargs or {})


class _Example(NamedTuple):
    """The arguments of one trace."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dims: list[dict[int, Any]]  # for each tensor among them, its dynamic axes
    path: int = 0  # numbers the way through the model's comparisons of sizes that it is meant to take

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in pytrees.tree_leaves((self.args, self.kwargs)) if isinstance(leaf, torch.Tensor)]

    @property
    def fixed_sizes(self) -> tuple[tuple[int | None, ...], ...]:
        pairs = zip(self.tensors, self.dims, strict=True)
        return tuple(tuple(None if axis in dims else n for axis, n in enumerate(x.shape)) for x, dims in pairs)

    def with_shapes(self, new_shapes: Iterable[Sequence[int]]) -> "_Example":
        """On dense, separate tensors. Tracing reads no values."""
        remaining = iter(new_shapes)
        args, kwargs = pytrees.tree_map_only(
            torch.Tensor, lambda tensor: tensor.new_zeros(next(remaining)), (self.args, self.kwargs)
        )
        return self._replace(args=args, kwargs=kwargs)

    def fixing(self, sizes: Sequence[Shape], values: Mapping[str, int]) -> "_Example":
        """`sizes` are the tensors' with some symbol replaced by a number, and `values` are for the others."""
        dims = [
            {axis: dim for axis, dim in dims.items() if not isinstance(shape[axis], int)}
            for shape, dims in zip(sizes, self.dims, strict=True)
        ]
        return self.with_shapes([evaluate(size, values) for size in shape] for shape in sizes)._replace(dims=dims)

    def dynamic_shapes(self, module: nn.Module) -> Any:
        collection = shapes.ShapesCollection()
        for tensor, dims in zip(self.tensors, self.dims, strict=True):
            collection[tensor] = dims
        return collection.dynamic_shapes(module, self.args, self.kwargs)


def exported_model(model: Callable[..., Any], inputs: Any, dynamic_shapes: Any) -> Model:
    """Its fallbacks are the graphs for sizes that the model treats apart, such as one and zero."""
    if not callable(model):
        raise TypeError(f"export takes a module or a function, not a {type(model).__name__}")
    module = model if isinstance(model, nn.Module) else _FunctionModule(model)
    args, kwargs = ((), dict(inputs)) if isinstance(inputs, Mapping) else (inputs, {})
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # a `ShapesCollection` or `AdditionalInputs`
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
    snapshots: Snapshots = {}
    general, pending = _traced(module, _example(module, args, kwargs, dynamic_shapes), dynamic_shapes, snapshots)
    fallbacks, tried, paths = list[Model](), set[object](), itertools.count(1)
    while pending and len(tried) < _MOST_FALLBACKS:
        if (example := pending.pop(0)).path == _NEW_PATH:
            sizes = [tuple(tensor.shape) for tensor in example.tensors] + [state.shape for state in general.states]
            is_served = any(takes_shapes(known, sizes) for known in (general, *fallbacks))
            if is_served or (example := example._replace(path=next(paths))).path > _MOST_PATHS:
                continue
        if (key := (example.fixed_sizes, example.path)) not in tried:
            tried.add(key)
            with specialization.tolerating_errors():  # The session then refuses these sizes.
                fallback, further = _traced(module, example, example.dynamic_shapes(module), snapshots)
                pending += further
                if _result_types(fallback) == _result_types(general):
                    fallbacks.append(fallback)
    return dataclasses.replace(general, fallbacks=functools.partial(tuple, fallbacks))


def traced_once(module: nn.Module, args: tuple[Any, ...], dynamic_shapes: Any, snapshots: Snapshots) -> Model:
    """With no graphs for other sizes. Traces that get the same `snapshots` share their weights."""
    return _traced(module, _example(module, args, {}, dynamic_shapes), dynamic_shapes, snapshots)[0]


def _result_types(model: Model) -> list[tuple[str, DType]]:
    return [(port.name, port.dtype) for port in model.interface.outputs]


def _example(module: nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> _Example:
    """One in which no dynamic size is below two: PyTorch would fix it."""
    example = _Example(args, kwargs, [])
    example = example.with_shapes(tensor.shape for tensor in example.tensors)
    dynamic: dict[int, dict[int, Any]] = {}

    def note(tensor: Any, dims: Any) -> None:
        if isinstance(tensor, torch.Tensor) and isinstance(dims, dict | tuple | list):
            axes = dims.items() if isinstance(dims, dict) else enumerate(dims)
            free = ((axis, dim) for axis, dim in axes if not isinstance(dim, int | None) and dim != shapes.Dim.STATIC)
            dynamic[id(tensor)] = dict(free)

    if dynamic_shapes:
        symbolic_shapes.visit_dynamic_shapes(note, module, example.args, example.kwargs, dynamic_shapes)
    example = example._replace(dims=[dynamic.get(id(tensor), {}) for tensor in example.tensors])
    return example.with_shapes(
        [max(size, 2) if axis in dims else size for axis, size in enumerate(tensor.shape)]
        for tensor, dims in zip(example.tensors, example.dims, strict=True)
    )


def _traced(
    module: nn.Module, example: _Example, dynamic_shapes: Any, snapshots: Snapshots
) -> tuple[Model, list[_Example]]:
    """The model, and examples of the sizes for which it needs other graphs."""
    # Choosing a library for a convolution would add guards on the batch size.
    no_libraries = torch.backends.nnpack.flags(False), torch.backends.mkldnn.flags(False, None, None, None)
    with torch.no_grad(), no_libraries[0], no_libraries[1]:
        program, comparisons = _program(module, example, dynamic_shapes)
        with collector_paused():
            fakes = _Fakes(examples_of(program.graph_module))
            model = _imported(program, fakes, snapshots)
            special = fakes.special_sizes(program.graph_module, comparisons, model.conditions)
    reason = "the model treats a size of one apart, and could not be exported for these sizes"
    conditions = (*model.conditions, *(Condition(of_atom(atom) - 2, reason) for atom, size in special if size == 1))
    examples, inputs = [], model.inputs[: len(example.dims)]  # without the state
    for atom, size in special:
        small = dict.fromkeys(tied_to(atom, model.conditions, fakes.example_sizes), size)
        sizes = [tuple(substitute(extent, small) for extent in node.shape) for node in inputs]
        if all(evaluate(extent, fakes.example_sizes) >= 0 for shape in sizes for extent in shape):
            examples.append(example.fixing(sizes, fakes.example_sizes))
    for slack, _ in fakes.outcomes(comparisons or ()):
        for values in breaking(slack, fakes.example_sizes):
            moved = example.with_shapes([evaluate(extent, values) for extent in node.shape] for node in inputs)
            examples.append(moved._replace(path=_NEW_PATH))
    return dataclasses.replace(model, conditions=conditions), examples


def _program(
    module: nn.Module, example: _Example, dynamic_shapes: Any
) -> tuple[ExportedProgram, list[specialization.Comparison] | None]:
    """Also gives the model's comparisons of sizes, or None if Dynamo ran some of its code and hid them."""
    export = functools.partial(torch.export.export, module, example.args, example.kwargs, dynamic_shapes=dynamic_shapes)
    truncations = []

    def truncate(stock: Callable[..., int], number: torch.SymFloat) -> int:
        truncations.append(number)
        return stock(number)

    with symbolic_shapes.patch_guard_production(_without_roundings), export_hooks_removed():
        try:
            with (
                specialization.watching_comparisons() as comparisons,
                symbolic_shapes.patch_float_truncation(truncate),
                _RecurrenceAsLoops(),
            ):
                outcome: ExportedProgram | Exception = export()
        except Exception as error:
            outcome = error
        if truncations:  # `int(n * 0.75)` must give a true int, which fixes n. Dynamo keeps it symbolic.
            with suppress(Exception):
                return export(strict=True), None
    if isinstance(outcome, Exception):
        if isinstance(outcome, RuntimeError) and "Cache" in str(outcome):
            outcome.add_note("A language model returns its cache of keys and values unless `use_cache=False`.")
        raise outcome
    has_bodies = any(node.target in CONTROL_OPS for node in all_nodes(outcome.graph_module))
    return outcome, None if has_bodies else comparisons


def _without_roundings(stock: Callable[..., Any], shape_env: ShapeEnv, *args: Any, **kwargs: Any) -> Any:
    """PyTorch can prove nothing of a size such as `int(n / 2)`, and would refuse its `Dim`. The session checks it."""
    guards = shape_env.guards if kwargs.get("guards") is None else kwargs["guards"]
    return stock(shape_env, *args, **kwargs | {"guards": [guard for guard in guards if not is_rounded(guard.expr)]})


class _Fakes(FakeInputs):
    """Fake tensors for an exported program's inputs, with a new symbol for each of the export's."""

    def __init__(self, examples: Sequence[Any]) -> None:
        if any(isinstance(example, torch.SymInt) for example in examples):
            raise Unsupported("an integer input cannot be dynamic; pass it as a tensor")
        self.shape_env = ShapeEnv(duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self.shape_env, allow_fallback_kernels=False)
        self.example_sizes: dict[str, int] = {}
        self.labels: dict[Size, str] = {}
        self._specialised = False
        self._exported = ShapeEnv()
        self._ours: dict[Any, Any] = {}
        self._sizes: dict[Any, Size] = {}
        self._limits: list[Any] = []
        with self.mode:
            self.values = [self._like(x) if isinstance(x, torch.Tensor) else x for x in examples]
        self.is_symbolic = bool(self._ours)
        self._translator = Translator(self._sizes)

    def _like(self, example: torch.Tensor) -> torch.Tensor:
        require_supported(example, takes_complex=True)
        shape = list(map(self._number, example.shape))
        if any(isinstance(size, torch.SymInt) for size in shape):
            return torch.empty(shape, dtype=example.dtype, device=example.device)
        return torch.empty_strided(shape, list(map(int, example.stride())), dtype=example.dtype, device=example.device)

    def _number(self, size: Any) -> Any:
        if not isinstance(size, torch.SymInt) or size.node.expr.is_Integer:
            return int(size)
        self._exported = size.node.shape_env
        for theirs in sorted(size.node.expr.free_symbols - self._ours.keys(), key=str):
            self._add_symbol(theirs)
        return self.shape_env.create_symintnode(size.node.expr.xreplace(self._ours), hint=size.node.hint)

    def _add_symbol(self, theirs: Any) -> None:
        exported, name = self._exported, f"s{len(self._ours)}"
        bounds, value = exported.var_to_range[theirs], int(exported.backed_var_to_val[theirs])
        ours = self._ours[theirs] = self.shape_env.create_symbol(value, ConstantSource(name), DimDynamic.DYNAMIC)
        self.shape_env.constrain_symbol_range(ours, bounds.lower, bounds.upper)
        self._limits += [theirs <= bounds.upper] if bounds.upper.is_Integer else []
        self.example_sizes[name], low = value, int(bounds.lower) if bounds.lower > 2 else 1
        self._sizes[ours] = symbol(name, low, value)
        labels = (exported.source_name_to_debug_name.get(source.name) for source in exported.var_to_sources[theirs])
        if label := next(filter(None, labels), None):
            self.labels[self._sizes[ours]] = label

    def translator(self) -> Translator:
        return self._translator

    def signature(self, translator: Translator) -> Signature:
        """A session checks its inputs by `conditions` instead."""
        return Signature((), (), (), (), ())

    def conditions(self) -> list[Condition]:
        guards = *(guard.expr for guard in self._exported.guards), *self._limits
        exported = self._conditions(sympy.S(self._exported.replace(guard).xreplace(self._ours)) for guard in guards)
        traced = self._conditions(guard.expr for guard in self.shape_env.guards)
        limits = [
            Condition(_slack(guard), "a size comes from a float or a division") for guard in self._translator.limits
        ]
        return exported + traced + limits

    def outcomes(self, comparisons: Iterable[specialization.Comparison]) -> list[Condition]:
        """That each of the model's own comparisons comes out as it did."""
        found = []
        for relation, difference, outcome in dict.fromkeys(comparisons):
            test = sympy.S(relation(self._exported.replace(difference).xreplace(self._ours), 0))
            with suppress(Unsupported):  # It compares floats.
                found += self._conditions([test if outcome else sympy.Not(test)])
        return found

    def special_sizes(
        self,
        module: fx.GraphModule,
        comparisons: Sequence[specialization.Comparison] | None,
        conditions: Sequence[Condition],
    ) -> list[tuple[Symbol, int]]:
        """Each symbol that needs another graph at one or at zero, with that size."""
        atoms = {theirs: atom for theirs, ours in self._ours.items() for atom in symbols_of(self._sizes[ours])}

        def may_branch(theirs: Any, size: int) -> bool:
            return comparisons is None or any(test.may_differ(theirs, size, self._exported) for test in comparisons)

        def holds(sizes: Mapping[str, int]) -> bool:
            return all(
                evaluate(slack, sizes) >= 0
                for slack, _ in conditions
                if {x.name for x in symbols_of(slack)} <= sizes.keys()
            )

        def least_sizes(ones: Collection[Any]) -> dict[Any, int]:
            sizes = self.example_sizes | {atoms[theirs].name: 1 for theirs in ones}
            for theirs, atom in atoms.items():
                if theirs not in ones and atom.low < 2 and holds(sizes | {atom.name: 2}):
                    sizes[atom.name] = 2
            return {theirs: sizes[atom.name] for theirs, atom in atoms.items()}

        at_one = {theirs for theirs in atoms if may_branch(theirs, 1)}
        accepted = [theirs for theirs, atom in atoms.items() if atom.low < 2 and holds({atom.name: 1})]
        at_one |= specialization.reshaping_symbols(module, set(accepted) - at_one, least_sizes)
        at_zero = at_one | {theirs for theirs in atoms if may_branch(theirs, 0)} | _appended_symbols(module)
        return [
            (atom, size)
            for size, found in ((1, at_one), (0, at_zero))
            for theirs, atom in atoms.items()
            if theirs in found
        ]

    def _conditions(self, guards: Iterable[Any]) -> list[Condition]:
        """Those on sizes from data are left out, since the graph checks them."""
        current = map(self.shape_env.replace, guards)
        slacks = (_slack(self.translator().guard(x)) for x in current if x.free_symbols <= self._sizes.keys())
        return [
            Condition(x, "the export holds only for such sizes") for x in dict.fromkeys(slacks) if not at_most(0, x)
        ]


def _appended_symbols(module: fx.GraphModule) -> set[Any]:
    """The dynamic lengths that `cat` appends to, as with a decoder's past, which starts empty."""
    found: set[Any] = set()
    for node in all_nodes(module):
        if node.target in _CONCATENATIONS:
            operands, axis = (*node.args, node.kwargs.get("dim", 0))[:2]
            parts: Any = pytrees.tree_map(example_of, operands)
            lengths = [part.shape[axis] for part in parts if part.ndim == example_of(node).ndim]
            found.update(length.node.expr for length in lengths[:-1] if isinstance(length, torch.SymInt))
    return found


def _slack(guard: Guard) -> Size:
    """Not negative where the guard holds."""
    if isinstance(guard, bool):
        return guard - 1
    name, *parts = guard
    if name in ("And", "Or", "Not"):
        slack = functools.reduce(maximum if name == "Or" else minimum, map(_slack, parts))
        return -1 - slack if name == "Not" else slack
    excess: Size = parts[0] - parts[1]
    distance = maximum(excess, -excess)
    return {"==": -distance, "!=": distance - 1, "<": -1 - excess, "<=": -excess, ">": excess - 1, ">=": excess}[name]


def _prepared(program: ExportedProgram) -> fx.GraphModule:
    """With attention in the form that `torch.compile` gives it."""
    stock = torch.ops.aten.scaled_dot_product_attention.default
    for node in program.graph.find_nodes(op="call_function", target=stock):
        node.target = functional.scaled_dot_product_attention
    return prepare(program.graph_module)


def _imported(program: ExportedProgram, fakes: _Fakes, snapshots: Snapshots) -> Model:
    signature, examples = program.graph_signature, fakes.values
    if any(spec.kind is not OutputKind.USER_OUTPUT for spec in signature.output_specs):
        raise Unsupported("the model has effects besides its results")
    names = [spec.target or spec.arg.name for spec in signature.input_specs]
    imported = import_recording(record(functools.partial(run_graph, _prepared(program)), fakes), fakes, names)
    tensors = [
        spec for spec, example in zip(signature.input_specs, examples, strict=True) if isinstance(example, torch.Tensor)
    ]
    *parameters, seed = imported.graph.parameters
    written = {signature.input_specs[at].target: imported.graph.outputs[number] for at, number in imported.mutations}
    written.pop(None, None)  # The caller's inputs stay as they are.
    if not (outputs := _outputs(program, imported)) and not written:
        raise Unsupported("the model returns no tensor")
    used = set(Graph([], [*outputs.values(), *written.values()], imported.graph.effects).nodes)
    own: dict[Any, Any] = {**program.state_dict, **program.constants}
    inputs, states, weights, needed = {}, {}, {}, {}
    for spec, node in zip(tensors, parameters, strict=True):
        if spec.kind is InputKind.USER_INPUT:
            require_supported(examples[signature.input_specs.index(spec)])
            inputs[spec.arg.name] = node
        elif spec.target in written:
            states[str(spec.target)], needed[spec.target] = node, own[spec.target]
        elif node in used:
            weights[node], needed[spec.target] = _snapshot(own[spec.target], node, snapshots), own[spec.target]
    _review_state(states.keys(), needed)
    following = {name: ops.reshape(written[name], node.shape) for name, node in states.items()}
    labels, sides = dict(fakes.labels), ([*inputs.items(), *states.items()], [*outputs.items(), *following.items()])
    ports = (tuple(_port(name, node, labels) for name, node in side) for side in sides)
    parameters = [*inputs.values(), *states.values(), *[seed] * (seed in used), *weights]
    graph = Graph(parameters, [*outputs.values(), *following.values()], imported.graph.effects)
    interface, conditions = Interface(next(ports), next(ports), {}), tuple(fakes.conditions())
    first = tuple(_first_state(own[name], node, snapshots) for name, node in states.items())
    return Model(graph, interface, tuple(weights.values()), conditions, host=run_host_op, states=first)


def _review_state(names: Collection[str], tensors: Mapping[Any, torch.Tensor]) -> None:
    """`tensors` are all that the graph needs of the model's own, and `names` those that it changes."""

    def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
        return a.device == b.device and max(a.data_ptr(), b.data_ptr()) < min(_end_of(a), _end_of(b))

    for name in names:
        if twin := next((x for x, other in tensors.items() if x != name and overlap(tensors[name], other)), None):
            raise Unsupported(f"the model changes its {name}, which shares memory with its {twin}")
        if not tensors[name].is_contiguous():
            raise Unsupported(f"the model changes its {name}, which is not contiguous. Register its contiguous()")
    if norm := next((name for name in names if name.endswith("running_mean")), None):
        warnings.warn(f"Each call will update {norm}, as in training. For inference, call eval() first.", stacklevel=2)


def _end_of(tensor: torch.Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize * bool(tensor.numel())


def _first_state(tensor: torch.Tensor, node: Node, snapshots: Snapshots) -> Array:
    is_zero = not tensor.detach().reshape(-1).view(torch.uint8).any()
    return blank_state(node) if is_zero else _snapshot(tensor, node, snapshots)


def _snapshot(tensor: Any, node: Node, snapshots: Snapshots) -> Array:
    """A copy of the memory that the tensor covers. All graphs of one export share it."""
    if (key := (tensor.device, tensor.data_ptr(), node.type)) not in snapshots:
        memory = as_pairs(tensor.detach().resolve_conj()).as_strided([hint_of(node.numel)], [1])
        snapshots[key] = tensor, to_array(memory).copy().reshape(list(map(hint_of, node.shape)))
    return snapshots[key][1]


def _outputs(program: ExportedProgram, imported: Imported) -> dict[str, Node]:
    """By their keys in what the model returns. None is left out, and a number becomes a tensor."""

    def node_of(result: Result) -> Node:
        if result.kind != "constant":
            node: Node = imported.graph.outputs[result.value]
            return node
        if isinstance(result.value, bool | float):
            return ops.constant(result.value, DType.BOOL if isinstance(result.value, bool) else DType.F64)
        return ops.size_value(result.value)

    outputs = {}
    layout = pytrees.tree_unflatten(range(len(imported.results)), program.call_spec.out_spec)
    for path, number in pytrees.tree_leaves_with_path(layout):
        keys = [re.sub(r"^\['?|'?\]$|^\.", "", str(key)) for key in path]
        name = "_".join(keys if keys and not keys[0].isdecimal() else ["output", *keys])
        if imported.results[number].value is not None:
            outputs[name if name not in outputs else f"{name}_{number}"] = node_of(imported.results[number])
    return outputs


def _port(name: str, node: Node, labels: dict[Size, str]) -> Port:
    shape = [n if isinstance(n, int) else labels.setdefault(n, f"{name}_{axis}") for axis, n in enumerate(node.shape)]
    return Port(name, node.dtype, list(shape))
