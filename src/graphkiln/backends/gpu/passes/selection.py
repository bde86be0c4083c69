"""Layer selection for a GPU: attention becomes one kernel, and a convolution a product or a call of cuDNN."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from graphkiln.backends.gpu.cost_model import prefers_library_attention
from graphkiln.backends.gpu.device import Gpu
from graphkiln.ir import DType, Graph, Node, Tensor, ops
from graphkiln.ir.library.attention import Options
from graphkiln.ir.library.sampling import dropout
from graphkiln.ir.library.spatial.convolution import Geometry
from graphkiln.ir.library.spatial.windows import channels_first, channels_last
from graphkiln.ir.ops.maps import COPY
from graphkiln.ir.ops.regions import OPERAND
from graphkiln.ir.ops.sources import CONSTANT
from graphkiln.ir.ops.target_ops import (
    ATTEND,
    ATTEND_KEY_GRADIENT,
    ATTEND_QUERY_GRADIENT,
    LIBRARY,
    narrowed,
    narrowest_type,
)
from graphkiln.ir.ops.views import BROADCAST, with_axis
from graphkiln.ir.symbolic import Shape, Size, at_most, hint_of, product
from graphkiln.passes.expand import replace_composites

_WIDEST_HEAD_BYTES = 512
_HEADS_IN_A_BLOCK = 192  # The smallest tiles take no more shared memory than this many positions' features.
_SHORTEST_SUMMARIZED = 384  # A shorter mask is cheaper to read whole than to summarize.
_BY_POSITION = 0, 2, 1, 3


def _clear_counts(mask: Node | None, axis: int) -> Node:
    """How many leading keys (axis 3) the mask allows each query, or trailing queries (axis 2) each key."""
    if not mask or mask.dtype is not DType.BOOL or hint_of(mask.shape[axis]) < _SHORTEST_SUMMARIZED:
        return ops.constant(0, DType.I32)
    source = mask
    while source.op is BROADCAST:
        source = source.inputs[0]
    distances = ops.iota(source.shape, axis)
    distances = distances if axis == 3 else ops.size_value(source.shape[axis] - 1) - distances
    distances = ops.select(source, DType.I32.highest, ops.cast(distances, DType.I32))
    return ops.broadcast(ops.reduce("min", distances, [axis], keep_axes=True), with_axis(mask.shape, axis, 1))


def _attention_operands(
    tensors: Sequence[Any], seed: Node | None, options: Options, gpu: Gpu
) -> tuple[list[Node], Any] | None:
    query, key, value, mask, scale = tensors
    dtype, widest = narrowest_type([query, key, value]), min(_WIDEST_HEAD_BYTES, gpu.shared_bytes // _HEADS_IN_A_BLOCK)
    fits = all(isinstance(x.shape[3], int) and x.shape[3] * dtype.itemsize <= widest for x in (key, value))
    if not fits or query.dtype is not DType.F32 or 0 in (query.numel, key.numel, value.numel):
        return None
    kept = ops.constant(1, DType.F32, (*query.shape[:3], key.shape[2]) if seed else ())
    kept = dropout(kept, seed, options.stream, options.dropout_rate) if seed else kept
    attrs = {"dtype": dtype, "causal": options.causal, "skips_later_keys": options.causal or options.mask_is_causal}
    return [query, key, value, mask or ops.constant(True, DType.BOOL), kept, scale], attrs


def _library_attention(gpu: Gpu, operands: Sequence[Node], attrs: Any) -> tuple[list[Node], tuple[bool, float]] | None:
    """The query, key and value, and the routine's settings. It takes no mask, and its dropout would not be ours."""
    query, key, value, mask, kept, scale = operands
    is_plain = not mask.rank and not kept.rank and scale.op is CONSTANT and value.shape == key.shape
    if not is_plain or not prefers_library_attention(query, key, attrs["dtype"], gpu):
        return None
    return [narrowed(x, attrs["dtype"]) for x in (query, key, value)], (attrs["causal"], float(scale.attrs["value"]))


def _by_position(x: Node) -> Tensor:
    return Tensor(x.dtype, tuple(x.shape[axis] for axis in _BY_POSITION))


def _by_head(results: Node, position: int) -> Node:
    return ops.cast(ops.transpose(ops.item(results, position), _BY_POSITION), DType.F32)


def _attention(gpu: Gpu, *arguments: Any) -> list[Node] | None:
    *tensors, seed, options = arguments
    if not (found := _attention_operands(tensors, seed, Options(*options), gpu)):
        return None
    if library := _library_attention(gpu, *found):
        (query, key, value), settings = library
        types = _by_position(query), Tensor(DType.F32, (*query.shape[:3], 1))
        results = LIBRARY(query, key, value, routine="attention", settings=settings, result=types)
        return [_by_head(results, 0), ops.item(results, 1), ops.constant(1, DType.F32, types[1].shape)]
    results = ATTEND(*found[0], _clear_counts(tensors[3], 3), **found[1])
    return [_by_head(results, 0), ops.item(results, 1), ops.item(results, 2)]


def _attention_backward(gpu: Gpu, grad: Node, *arguments: Any) -> list[Node] | None:
    query, key, value, output, shift, factor, mask, scale, seed, options = arguments
    seed = seed and ops.recompute(seed, grad)
    if not (found := _attention_operands([query, key, value, mask, scale], seed, Options(*options), gpu)):
        return None
    operands, attrs = found
    if (library := _library_attention(gpu, *found)) and narrowest_type([output, grad]) is attrs["dtype"]:
        halves, settings = library
        given = [narrowed(x, attrs["dtype"]) for x in (output, grad)]
        log_sum_exp, types = shift - ops.elementwise("log", factor), tuple(map(_by_position, halves))
        results = LIBRARY(*halves, *given, log_sum_exp, routine="attention_backward", settings=settings, result=types)
        return [_by_head(results, position) for position in range(3)]
    for_query = ATTEND_QUERY_GRADIENT(*operands, _clear_counts(mask, 3), grad, shift, factor, output, **attrs)
    saved = grad, shift, factor, ops.item(for_query, 1)
    for_others = ATTEND_KEY_GRADIENT(*operands, _clear_counts(mask, 2), *saved, **attrs)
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


def _is_one_product(sizes: Shape, taps: Shape, counts: Shape, geometry: Geometry) -> bool:
    """Whether the windows lie inside the image and never overlap, as in a pointwise layer or a patch embedding."""
    axes = zip(sizes, taps, counts, *geometry[:3], strict=True)
    return geometry.groups == 1 and all(
        low == 0 and (tap == 1 or (tap, gap) == (step, 1)) and at_most((count - 1) * step + tap, size)
        for size, tap, count, step, low, gap in axes
    )


def _patches(x: Node, taps: Shape, counts: Shape, strides: Sequence[int], dtype: DType) -> Node:
    """One row for each window, in the order of a weight's elements."""
    rank, shape = len(taps), (x.shape[0], *counts, x.shape[1], *taps)

    def index_map(image: Size, *at: Size) -> list[Size]:
        return [image, *(at[n] * strides[n] + at[rank + 1 + n] for n in range(rank)), at[rank]]

    if product(taps) == 1:
        windows = ops.remap(channels_last(x), shape, index_map)
    else:
        windows = ops.cast(COPY(ops.remap(channels_last(narrowed(x, dtype)), shape, index_map)), x.dtype)
    return ops.reshape(windows, (product(shape[: rank + 1]), product(shape[rank + 1 :])))


def _rounded_product(equation: str, left: Node, right: Node, dtype: DType, shape: Shape) -> Node:
    """Rounded at once, as the library's convolution is."""
    return ops.cast(ops.reshape(ops.cast(ops.contract(equation, left, right), dtype), shape), dtype.widened)


def _as_matrix(weight: Node) -> Node:
    return ops.reshape(weight, (weight.shape[0], product(weight.shape[1:])))


def _by_pixel(x: Node) -> Node:
    return ops.reshape(channels_last(x), (product((x.shape[0], *x.shape[2:])), x.shape[1]))


def _convolution(x: Node, weight: Node, geometry: Any, counts: Shape) -> list[Node] | None:
    shape, dtype = (x.shape[0], weight.shape[0], *counts), narrowest_type([x, weight])
    if _is_one_product(x.shape[2:], weight.shape[2:], counts, Geometry(*geometry)):
        patches = _patches(x, weight.shape[2:], counts, geometry[0], dtype)
        result = _rounded_product("mk,nk->mn", patches, _as_matrix(weight), dtype, (shape[0], *counts, shape[1]))
        return [channels_first(result)]
    return _windowed("convolution", [x, weight], [x.shape, weight.shape, shape, shape], Geometry(*geometry))


def _convolution_transposed(y: Node, weight: Node, geometry: Any, sizes: Shape) -> list[Node] | None:
    strides, padding, dilations, groups = geometry = Geometry(*geometry)
    shape = (y.shape[0], weight.shape[1] * groups, *sizes)
    if product(weight.shape[2:]) == 1 and _is_one_product(sizes, weight.shape[2:], y.shape[2:], geometry):
        dtype, used = narrowest_type([y, weight]), (y.shape[0], *y.shape[2:], shape[1])
        result = _rounded_product("mk,kn->mn", _by_pixel(y), _as_matrix(weight), dtype, used)
        nothing = ops.constant(0, result.dtype, (y.shape[0], *sizes, shape[1]))
        return [channels_first(ops.place(nothing, result, (0,) * y.rank, (1, *strides, 1)))]
    rest = [gap * (taps - 1) - low for gap, taps, low in zip(dilations, weight.shape[2:], padding, strict=True)]
    if set(strides) == {1} == {groups} and all(isinstance(operand, int) and operand >= 0 for operand in rest):
        # Only the forward routine can write into the arena.
        flipped = ops.transpose(weight, [1, 0, *range(2, weight.rank)])
        for axis, taps in enumerate(weight.shape[2:], 2):
            flipped = ops.narrow(flipped, axis, taps - 1, taps, -1)
        return _convolution(y, flipped, (strides, tuple(rest), dilations, 1), sizes)
    return _windowed("convolution_input_gradient", [y, weight], [shape, weight.shape, y.shape, shape], geometry)


def _convolution_weight_gradient(x: Node, dy: Node, geometry: Any, shape: Shape) -> list[Node] | None:
    if _is_one_product(x.shape[2:], shape[2:], dy.shape[2:], Geometry(*geometry)):
        patches = _patches(x, shape[2:], dy.shape[2:], geometry[0], dtype := narrowest_type([x, dy]))
        return [_rounded_product("km,kn->mn", _by_pixel(dy), patches, dtype, shape)]
    return _windowed("convolution_weight_gradient", [dy, x], [x.shape, shape, dy.shape, shape], Geometry(*geometry))


_CONVOLUTIONS: dict[str, Callable[..., list[Node] | None]] = {
    "convolution": _convolution,
    "frozen_convolution": _convolution,
    "convolution_transposed": _convolution_transposed,
    "convolution_weight_gradient": _convolution_weight_gradient,
}


def select_layers(graph: Graph, gpu: Gpu) -> Graph:
    """Runs before the expander, which opens whatever is left."""
    layers = _CONVOLUTIONS | {
        "attention": partial(_attention, gpu),
        "attention_backward": partial(_attention_backward, gpu),
    }

    def select(node: Node, inputs: list[Node]) -> list[Node] | None:
        if not (layer := layers.get(node.attrs["name"])):
            return None
        operands = iter(inputs)
        return layer(*(next(operands) if setting == OPERAND else setting for setting in node.attrs["settings"]))

    return replace_composites(graph, select)
