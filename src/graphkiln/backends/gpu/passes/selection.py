"""Kernel selection for a GPU: which layers become one generated kernel, and which go to a vendor's library."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from graphkiln.ir import DType, Graph, Node, Tensor, ops
from graphkiln.ir.library.attention import Options
from graphkiln.ir.library.sampling import dropout
from graphkiln.ir.library.spatial.convolution import Geometry
from graphkiln.ir.library.spatial.windows import channels_first, channels_last
from graphkiln.ir.ops.maps import ADD, CAST, COPY, RECOMPUTE
from graphkiln.ir.ops.reductions import BUCKET, CONTRACT, roles_of
from graphkiln.ir.ops.regions import COMPOSITE, ITEM, OPERAND
from graphkiln.ir.ops.target_ops import (
    ATTEND,
    ATTEND_KEY_GRADIENT,
    ATTEND_QUERY_GRADIENT,
    LIBRARY,
    narrowed,
    narrowest_type,
)
from graphkiln.ir.ops.views import BROADCAST, flatten, source_index, strides_of
from graphkiln.ir.symbolic import Shape, Size, Symbol, at_most, dot, of_atom, substitute, symbols_of

_WIDEST_HEAD_BYTES = 512
_BY_POSITION = 0, 2, 1, 3


def _attention_operands(tensors: Sequence[Any], seed: Node | None, options: Options) -> tuple[list[Node], Any] | None:
    query, key, value, mask, scale = tensors
    dtype = narrowest_type([query, key, value])
    fits = all(isinstance(x.shape[3], int) and x.shape[3] * dtype.itemsize <= _WIDEST_HEAD_BYTES for x in (key, value))
    if not fits or query.dtype is not DType.F32 or 0 in (query.numel, key.numel, value.numel):
        return None
    kept = ops.constant(1, DType.F32, (*query.shape[:3], key.shape[2]) if seed else ())
    kept = dropout(kept, seed, options.stream, options.dropout_rate) if seed else kept
    attrs = {"dtype": dtype, "causal": options.causal, "skips_later_keys": options.causal or options.mask_is_causal}
    return [query, key, value, mask or ops.constant(True, DType.BOOL), kept, scale], attrs


def _by_head(results: Node, position: int) -> Node:
    return ops.cast(ops.transpose(ops.item(results, position), _BY_POSITION), DType.F32)


def _attention(*arguments: Any) -> list[Node] | None:
    *tensors, seed, options = arguments
    if not (found := _attention_operands(tensors, seed, Options(*options))):
        return None
    results = ATTEND(*found[0], **found[1])
    return [_by_head(results, 0), ops.item(results, 1), ops.item(results, 2)]


def _attention_backward(grad: Node, *arguments: Any) -> list[Node] | None:
    query, key, value, output, shift, factor, mask, scale, seed, options = arguments
    seed = seed and ops.recompute(seed, grad)
    if not (found := _attention_operands([query, key, value, mask, scale], seed, Options(*options))):
        return None
    operands, attrs = found
    for_query = ATTEND_QUERY_GRADIENT(*operands, grad, shift, factor, output, **attrs)
    for_others = ATTEND_KEY_GRADIENT(*operands, grad, shift, factor, ops.item(for_query, 1), **attrs)
    return [_by_head(for_query, 0), _by_head(for_others, 0), _by_head(for_others, 1)]


def _windowed(routine: str, operands: Sequence[Node], shapes: Sequence[Shape], geometry: Geometry) -> list[Node] | None:
    """Calls a routine channels-last. `shapes` are the layer's input's, weight's and output's, and the result's."""
    sizes, taps, counts = (shape[2:] for shape in shapes[:3])
    axes = zip(sizes, taps, counts, *geometry[:3], strict=True)
    if any((size + 2 * low - gap * (tap - 1) - 1) // step + 1 != n for size, tap, n, step, low, gap in axes):
        return None  # The library pads both ends alike.
    dtype, (batch, channels, *space) = narrowest_type(operands), shapes[3]
    operands = [channels_last(narrowed(operand, dtype)) for operand in operands]
    result = LIBRARY(
        *operands, routine=routine, settings=tuple(geometry), result=Tensor(dtype, (batch, *space, channels))
    )
    return [ops.cast(channels_first(result), dtype.widened)]


def _convolution(x: Node, weight: Node, geometry: Any, counts: Shape) -> list[Node] | None:
    shape = (x.shape[0], weight.shape[0], *counts)
    return _windowed("convolution", [x, weight], [x.shape, weight.shape, shape, shape], Geometry(*geometry))


def _convolution_transposed(y: Node, weight: Node, geometry: Any, sizes: Shape) -> list[Node] | None:
    strides, padding, dilations, groups = geometry = Geometry(*geometry)
    shape = (y.shape[0], weight.shape[1] * groups, *sizes)
    rest = [gap * (taps - 1) - low for gap, taps, low in zip(dilations, weight.shape[2:], padding, strict=True)]
    if set(strides) == {1} == {groups} and all(isinstance(operand, int) and operand >= 0 for operand in rest):
        # Only the forward routine can write into the arena.
        flipped = ops.transpose(weight, [1, 0, *range(2, weight.rank)])
        for axis, taps in enumerate(weight.shape[2:], 2):
            flipped = ops.narrow(flipped, axis, taps - 1, taps, -1)
        return _convolution(y, flipped, (strides, tuple(rest), dilations, 1), sizes)
    return _windowed("convolution_input_gradient", [y, weight], [shape, weight.shape, y.shape, shape], geometry)


def _convolution_weight_gradient(x: Node, dy: Node, geometry: Any, shape: Shape) -> list[Node] | None:
    return _windowed("convolution_weight_gradient", [dy, x], [x.shape, shape, dy.shape, shape], Geometry(*geometry))


_LAYERS: dict[str, Callable[..., list[Node] | None]] = {
    "attention": _attention,
    "attention_backward": _attention_backward,
    "convolution": _convolution,
    "frozen_convolution": _convolution,
    "convolution_transposed": _convolution_transposed,
    "convolution_weight_gradient": _convolution_weight_gradient,
}


def select_layers(graph: Graph) -> Graph:
    """Runs before the expander, which opens whatever is left."""
    results: dict[Node, list[Node]] = {}

    def select(node: Node, inputs: list[Node]) -> Node | None:
        if node.op is COMPOSITE and (layer := _LAYERS.get(node.attrs["name"])):
            operands = iter(inputs)
            arguments = [next(operands) if setting == OPERAND else setting for setting in node.attrs["settings"]]
            if found := layer(*arguments):
                results[node] = found
        elif node.op is ITEM and node.inputs[0] in results:
            position: int = node.attrs["position"]
            return results[node.inputs[0]][position]
        return None

    return graph.rewritten(select)


def _matrix_product(contraction: Node, dtype: DType, bias: Node | None = None) -> Node:
    roles, result = roles_of(contraction), contraction.attrs["result"]
    sides = list(zip(contraction.inputs, (contraction.attrs["left"], contraction.attrs["right"]), strict=True))
    if not set(roles.rows) <= set(sides[0][1]) or not set(roles.columns) <= set(sides[1][1]):
        sides.reverse()
    wanted = (roles.batch, roles.rows, roles.summed), (roles.batch, roles.summed, roles.columns)
    operands = [
        ops.reshape(
            ops.transpose(narrowed(x, dtype), list(map(own.index, "".join(parts)))), [*map(roles.extent, parts)]
        )
        for (x, own), parts in zip(sides, wanted, strict=True)
    ]
    letters = roles.batch + roles.rows + roles.columns
    made = Tensor(dtype, tuple(map(roles.extent, roles[:3])))
    product = LIBRARY(*operands, *filter(None, [bias]), routine="matmul", settings=(), result=made)
    return ops.transpose(ops.reshape(product, [roles.sizes[x] for x in letters]), list(map(letters.index, result)))


def _bias_of(addend: Node, contraction: Node, dtype: DType) -> Node | None:
    roles = roles_of(contraction)
    is_matrix = contraction.rank == 2 and len(roles.rows) == len(roles.columns) == 1
    if is_matrix and addend.op is BROADCAST and addend.inputs[0].shape == (1, contraction.shape[1]):
        return narrowed(addend.inputs[0], dtype) if narrowest_type(addend.inputs) is dtype else None
    return None


def select_routines(graph: Graph, prefers_library: Callable[[Node, DType], bool]) -> Graph:
    """A half-precision product goes to the library only with the cast that rounds it."""
    outputs, new = set(graph.outputs), {node: node for node in graph.parameters}

    def is_private(node: Node) -> bool:
        return len(graph.users[node]) == 1 and node not in outputs

    def rounded_product(total: Node, dtype: DType) -> Node | None:
        product, bias = total, None
        if total.op is ADD and is_private(product := total.inputs[0]) and product.op is CONTRACT:
            if not (bias := _bias_of(new[total.inputs[1]], product, dtype)):
                return None
        elif total.op is not CONTRACT:
            return None
        is_wanted = narrowest_type(product.inputs) is dtype and prefers_library(product, dtype)
        return _matrix_product(new[product], dtype, bias) if is_wanted and new[product].op is CONTRACT else None

    def select(node: Node, inputs: list[Node]) -> Node:
        found = None
        if node.op is BUCKET:
            found = LIBRARY(*inputs, routine="bucket", settings=(), result=node.tensor)
        elif node.op is CAST and node.dtype.is_half and is_private(node.inputs[0]):
            found = rounded_product(node.inputs[0], node.dtype)
        elif node.op is CONTRACT and node.dtype.is_float and not narrowest_type(node.inputs).is_half:
            found = _matrix_product(node.with_inputs(inputs), node.dtype) if prefers_library(node, node.dtype) else None
        new[node] = found or node.with_inputs(inputs)
        return new[node]

    return graph.rewritten(select)


def strided_view(node: Node) -> tuple[Node, Shape, Size] | None:
    """What lies behind a node's views, with the strides and offset that give the node, if any do."""
    axes = [Symbol(f"axis{number}", limit=size) for number, size in enumerate(node.shape)]
    start = index = tuple(0 if axis.limit == 1 else of_atom(axis) for axis in axes)
    while node.op.source_index or node.op is RECOMPUTE:
        node, index = node.inputs[0], index if node.op is RECOMPUTE else source_index(node, index)
    position, origin = flatten(index, node.shape), dict.fromkeys(axes, 0)
    offset = substitute(position, origin)
    strides = tuple(substitute(position, origin | {axis: 1}) - offset for axis in axes)
    is_linear = position == offset + dot(start, strides) and symbols_of(offset).isdisjoint(axes)
    return (node, strides, offset) if is_linear and all(at_most(0, stride) for stride in strides) else None


def _suits_routine(routine: str, operand: Node, strides: Shape) -> bool:
    if routine == "matmul":
        return 1 in strides[-2:] or 1 in operand.shape[-2:]
    return all(n == 1 or a == b for n, a, b in zip(operand.shape, strides, strides_of(operand.shape), strict=True))


def put_operands_in_memory(graph: Graph, cloned: Collection[Node]) -> Graph:
    """The last pass. `cloned` holds the values that fusion would compute inside their users."""
    new = {node: node for node in graph.parameters}
    copies: dict[Node, Node] = {}

    def resolve(node: Node, inputs: list[Node]) -> Node:
        if node.op is not LIBRARY:
            new[node] = node.with_inputs(inputs)
            return new[node]
        bases, views = [], []
        for operand in node.inputs:
            view = strided_view(operand)
            if view and view[0] not in cloned and _suits_routine(node.attrs["routine"], operand, view[1]):
                bases.append(new[view[0]])
                views.append((operand.shape, *view[1:]))
            else:
                bases.append(copies.get(operand) or copies.setdefault(operand, COPY(new[operand])))
                views.append((operand.shape, strides_of(operand.shape), 0))
        new[node] = LIBRARY(*bases, **{**node.attrs, "views": tuple(views)})
        return new[node]

    return graph.rewritten(resolve) if any(node.op is LIBRARY for node in graph.nodes) else graph
