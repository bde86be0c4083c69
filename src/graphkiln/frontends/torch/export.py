"""Turns a module into a model with fixed weights, through `torch.export`."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx, nn
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.export import dynamic_shapes as shapes
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.nn import functional
from torch.utils import _pytree as pytree

from graphkiln.driver import collector_paused
from graphkiln.frontends.torch import size_one
from graphkiln.frontends.torch.arrays import to_array
from graphkiln.frontends.torch.expressions import Guard, Translator
from graphkiln.frontends.torch.fake_inputs import FakeInputs
from graphkiln.frontends.torch.fallbacks import Unsupported
from graphkiln.frontends.torch.fx_graphs import examples_of, run_graph
from graphkiln.frontends.torch.host import run_host_op
from graphkiln.frontends.torch.importer import Imported, Result, import_recording
from graphkiln.frontends.torch.layouts import require_supported
from graphkiln.frontends.torch.prepare import prepare
from graphkiln.frontends.torch.recording import record
from graphkiln.frontends.torch.signature import Signature
from graphkiln.ir import DType, Graph, Node, ops
from graphkiln.ir.interpreter import Array
from graphkiln.ir.symbolic import Size, at_most, hint_of, maximum, minimum, symbol
from graphkiln.saved.model import Condition, Interface, Model, Port


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def exported_model(model: Callable[..., Any], inputs: Any, dynamic_shapes: Any) -> tuple[Model, size_one.Doubts]:
    if not callable(model):
        raise TypeError(f"export takes a module or a function, not a {type(model).__name__}")
    module = model if isinstance(model, nn.Module) else _Function(model)
    args, kwargs = ((), dict(inputs)) if isinstance(inputs, Mapping) else (inputs, {})
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    if hasattr(dynamic_shapes, "dynamic_shapes"):  # a `ShapesCollection` or `AdditionalInputs`
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
    args, kwargs = _examples(module, args, kwargs, dynamic_shapes)
    # Choosing a library for a convolution would add guards on the batch size.
    no_libraries = torch.backends.nnpack.flags(False), torch.backends.mkldnn.flags(False, None, None, None)
    with torch.no_grad(), no_libraries[0], no_libraries[1]:
        try:
            with size_one.watching_branches() as branches:
                program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
        except RuntimeError as error:
            if "Cache" in str(error):
                error.add_note("A language model returns its cache of keys and values unless `use_cache=False`.")
            raise
        with collector_paused():
            fakes = _Fakes(examples_of(program.graph_module))
            result = _imported(program, fakes)
    doubts = fakes.conditions_for([*branches, *size_one.unsqueezed(program)])
    return result, size_one.Doubts(doubts, fakes.example_sizes, module, (args, kwargs))


def _examples(module: nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> Any:
    """Dense, separate tensors, in which no dynamic size is one: PyTorch would fix it."""
    doubled: dict[int, set[int]] = {}

    def note(_: Any, example: Any, dims: Any) -> None:
        if isinstance(example, torch.Tensor) and isinstance(dims, dict | tuple | list):
            axes = dims.items() if isinstance(dims, dict) else enumerate(dims)
            free = (axis for axis, dim in axes if not isinstance(dim, int | None) and dim != shapes.Dim.STATIC)
            doubled[id(example)] = {axis for axis in free if 0 <= axis < example.ndim and example.shape[axis] == 1}

    def prepared(example: torch.Tensor) -> torch.Tensor:
        shape = [2 if axis in doubled.get(id(example), ()) else size for axis, size in enumerate(example.shape)]
        return example.detach().expand(shape).clone(memory_format=torch.contiguous_format)

    if dynamic_shapes:
        named = shapes._combine_args(module, args, kwargs)
        given = named if isinstance(dynamic_shapes, dict) else type(dynamic_shapes)(named.values())
        shapes._tree_map_with_path(note, given, dynamic_shapes, tree_name="inputs")
    return pytree.tree_map_only(torch.Tensor, prepared, (args, kwargs))


class _Fakes(FakeInputs):
    """Stand-ins for an exported program's inputs, with a symbol of our own for each of the export's."""

    def __init__(self, examples: Sequence[Any]) -> None:
        if any(isinstance(each, torch.SymInt) for each in examples):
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
            self.values = [self._like(each) if isinstance(each, torch.Tensor) else each for each in examples]
        self.is_symbolic = bool(self._ours)
        self._translator = Translator(self._sizes)

    def _like(self, example: torch.Tensor) -> torch.Tensor:
        require_supported(example)
        shape = list(map(self._number, example.shape))
        if any(isinstance(size, torch.SymInt) for size in shape):
            return torch.empty(shape, dtype=example.dtype, device=example.device)
        return torch.empty_strided(shape, list(map(int, example.stride())), dtype=example.dtype, device=example.device)

    def _number(self, size: Any) -> Any:
        if not isinstance(size, torch.SymInt) or size.node.expr.is_Integer:
            return int(size)
        self._exported = size.node.shape_env
        for each in sorted(size.node.expr.free_symbols - self._ours.keys(), key=str):
            self._add_symbol(each)
        return self.shape_env.create_symintnode(size.node.expr.xreplace(self._ours), hint=size.node.hint)

    def _add_symbol(self, theirs: Any) -> None:
        exported, name = self._exported, f"s{len(self._ours)}"
        bounds, value = exported.var_to_range[theirs], int(exported.backed_var_to_val[theirs])
        ours = self._ours[theirs] = self.shape_env.create_symbol(value, ConstantSource(name), DimDynamic.DYNAMIC)
        self.shape_env.constrain_symbol_range(ours, bounds.lower, bounds.upper)
        self._limits += [theirs <= bounds.upper] if bounds.upper.is_Integer else []
        self.example_sizes[name], low = value, int(bounds.lower) if bounds.lower > 2 else 1
        self._sizes[ours] = symbol(name, low, value)
        labels = (exported.source_name_to_debug_name.get(each.name) for each in exported.var_to_sources[theirs])
        if label := next(filter(None, labels), None):
            self.labels[self._sizes[ours]] = label

    def translator(self) -> Translator:
        return self._translator

    def signature(self, translator: Translator) -> Signature:
        """A session checks its inputs by `conditions` instead."""
        return Signature((), (), (), (), ())

    def conditions(self) -> list[Condition]:
        exported = self.conditions_for([*(each.expr for each in self._exported.guards), *self._limits])
        traced = self._conditions(each.expr for each in self.shape_env.guards)
        limits = [Condition(_slack(guard), "a size comes from a float") for guard in self._translator.limits]
        return exported + traced + limits

    def conditions_for(self, guards: Sequence[Any]) -> list[Condition]:
        """From guards in the export's symbols."""
        return self._conditions(sympy.S(self._exported.replace(each).xreplace(self._ours)) for each in guards)

    def _conditions(self, guards: Iterable[Any]) -> list[Condition]:
        """Those on sizes from data are left out, since the graph checks them."""
        current = map(self.shape_env.replace, guards)
        slacks = (_slack(self.translator().guard(x)) for x in current if x.free_symbols <= self._sizes.keys())
        return [
            Condition(x, "the export holds only for such sizes") for x in dict.fromkeys(slacks) if not at_most(0, x)
        ]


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


def _imported(program: ExportedProgram, fakes: _Fakes) -> Model:
    signature, examples = program.graph_signature, fakes.values
    if any(each.kind is not OutputKind.USER_OUTPUT for each in signature.output_specs):
        raise Unsupported("the model has effects besides its results")
    names = [each.target or each.arg.name for each in signature.input_specs]
    imported = import_recording(record(functools.partial(run_graph, _prepared(program)), fakes), fakes, names)
    tensors = [
        spec for spec, each in zip(signature.input_specs, examples, strict=True) if isinstance(each, torch.Tensor)
    ]
    *parameters, seed = imported.graph.parameters
    for position, _ in imported.mutations:
        if (spec := signature.input_specs[position]).kind is not InputKind.USER_INPUT:
            raise Unsupported(f"the model changes its {spec.target}, but a session's weights are fixed. Call eval()")
    outputs = _outputs(program, imported)
    used = set(Graph([], list(outputs.values()), imported.graph.effects).nodes)
    state = {**program.state_dict, **program.constants}
    inputs, weights = {}, {}
    for spec, node in zip(tensors, parameters, strict=True):
        if spec.kind is InputKind.USER_INPUT:
            inputs[spec.arg.name] = node
        elif node in used:
            weights[node] = _snapshot(state[spec.target], node)
    labels = dict(fakes.labels)
    ports = (tuple(_port(name, node, labels) for name, node in nodes.items()) for nodes in (inputs, outputs))
    graph = Graph(
        [*inputs.values(), *[seed] * (seed in used), *weights], list(outputs.values()), imported.graph.effects
    )
    interface = Interface(next(ports), next(ports), {})
    return Model(graph, interface, tuple(weights.values()), tuple(fakes.conditions()), host=run_host_op)


def _snapshot(tensor: Any, node: Node) -> Array:
    """A copy of the memory that the tensor covers."""
    memory = tensor.detach().as_strided([hint_of(node.numel)], [1])
    return to_array(memory).copy().reshape(list(map(hint_of, node.shape)))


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
    layout = pytree.tree_unflatten(range(len(imported.results)), program.call_spec.out_spec)
    for path, number in pytree.tree_leaves_with_path(layout):
        keys = [re.sub(r"^\['?|'?\]$|^\.", "", str(each)) for each in path]
        name = "_".join(keys if keys and not keys[0].isdecimal() else ["output", *keys])
        if imported.results[number].value is not None:
            outputs[name if name not in outputs else f"{name}_{number}"] = node_of(imported.results[number])
    if not outputs:
        raise Unsupported("the model returns no tensor")
    return outputs


def _port(name: str, node: Node, labels: dict[Size, str]) -> Port:
    shape = [n if isinstance(n, int) else labels.setdefault(n, f"{name}_{axis}") for axis, n in enumerate(node.shape)]
    return Port(name, node.dtype, list(shape))
