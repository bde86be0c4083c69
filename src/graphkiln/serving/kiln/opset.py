"""The op sets of the `.kiln` format, and how each of their ops maps to today's IR.

The names, attributes and meanings here are frozen by docs/reference/kiln-format.md. When the IR or the library
changes, change the functions that build and describe. A new op or attribute needs a new op set.
"""

import functools
import string
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from graphkiln.frontends.limits import require_tame_windows
from graphkiln.ir import Node, ops
from graphkiln.ir.graph import OPS, require
from graphkiln.ir.library import activations, attention, normalization, quantized
from graphkiln.ir.library.masks import hides_later_keys
from graphkiln.ir.library.spatial import convolution
from graphkiln.ir.library.spatial.integer_convolution import integer_convolution
from graphkiln.ir.ops.quantized import NIBBLES
from graphkiln.ir.symbolic import Shape

OPSET = 3  # It adds no op, only state.
# The others are in op set 1.
FIRST_OPSETS = dict.fromkeys(("nibbles", "dequantize", "quantized_matmul", "decode", "integer_convolution"), 2)
_UNARY = "not neg abs floor ceil trunc round sqrt exp expm1 log log1p tanh erf sin cos tan"
_BINARY = "add sub mul div rem pow max min atan2 and or xor shl shr eq ne lt le"
COMBINERS = "add", "mul", "max", "min"


class Entry(NamedTuple):
    """One op of the format. `build` takes its operands, then its attributes, whose kinds the reader checks."""

    attributes: Mapping[str, str]
    build: Callable[..., Any]


def _axis_of(x: Node | Shape, axis: int) -> int:
    require(0 <= axis < (x.rank if isinstance(x, Node) else len(x)), f"axis {axis} is out of range")
    return axis


def _reduce(x: Node, combiner: str, axes: tuple[int, ...]) -> Node:
    return ops.reduce(combiner, x, [_axis_of(x, axis) for axis in axes])


def _contract(a: Node, b: Node, left: str, right: str, result: str) -> Node:
    require(set(left + right + result) <= set(string.ascii_letters), "axes are named by letters")
    return ops.contract(f"{left},{right}->{result}", a, b)


def _gather(x: Node, *indices: Node, axes: tuple[int | None, ...]) -> Node:
    given = iter(indices)
    require(axes.count(None) == len(indices), "each axis needs one source")
    picks = [next(given) if axis is None else _axis_of(indices[0], axis) for axis in axes]
    return ops.gather(x, picks, indices[0].shape)


def _geometry(
    x: Node, weight: Node, sizes: Shape, is_transposed: bool, given: Mapping[str, Any]
) -> convolution.Geometry:
    geometry = convolution.Geometry(given["strides"], given["padding"], given["dilations"], given["groups"])
    ranks = {x.rank - 2, weight.rank - 2, len(sizes), *map(len, geometry[:3])}
    require(len(ranks) == 1, "its operands and attributes disagree")
    require(geometry.groups > 0, "groups must be positive")
    require_tame_windows(weight.shape[2:], geometry.strides, geometry.dilations, is_transposed)
    return geometry


def _convolution(function: Callable[..., Node], x: Node, weight: Node, sizes: Shape, **given: Any) -> Node:
    require(x.dtype is weight.dtype and x.dtype.is_float, "its operands and attributes disagree")
    return function(x, weight, _geometry(x, weight, sizes, function is not convolution.convolution, given), sizes)


def _integer_convolution(
    x: Node, weight: Node, x_zero: Node, weight_zero: Node | None = None, *, sizes: Shape, **given: Any
) -> Node:
    require(
        not weight_zero or weight_zero.shape in ((), weight.shape[:1]),
        "the weights have one zero, or one for each output",
    )
    return integer_convolution(x, weight, x_zero, weight_zero, _geometry(x, weight, sizes, False, given), sizes)


def _attention(query: Node, key: Node, value: Node, scale: Node, mask: Node | None = None, *, causal: bool) -> Any:
    require(query.rank == key.rank == value.rank == 4 and scale.rank == 0, "it takes four axes and one scale")
    require(not mask or mask.shape == (*query.shape[:3], key.shape[2]), "the mask does not fit the scores")
    options = attention.Options(causal, mask_is_causal=bool(mask and hides_later_keys(mask)))
    return attention.attention(query, key, value, mask, scale, None, options)


def _integer_matmul(a: Node, b: Node, *zeros: Node, has_left_zero: bool) -> Node:
    left, right = (*[None] * (not has_left_zero), *zeros, None, None)[:2]
    for zero, x, summed in ((left, a, 1), (right, b, 2)):
        fits = not zero or (zero.dtype is x.dtype and (zero.rank < summed or zero.shape[-summed] == 1))
        require(fits and x.rank >= 2, "a zero point differs in dtype, or along the sum")
    return quantized.integer_matmul(a, b, left, right)


def _normalize(x: Node, axes: tuple[int, ...], epsilon: float) -> Any:
    return normalization.normalize(x, tuple(_axis_of(x, axis) for axis in axes), epsilon)


def _primitive(name: str, **attributes: str) -> Entry:
    return Entry(attributes, OPS[name])


_WINDOWS = {"sizes": "sizes", "strides": "integers", "padding": "sizes", "dilations": "integers", "groups": "integer"}
# For these, the IR's attributes are still the file's.
PRIMITIVES: dict[str, Entry] = {
    **{name: _primitive(name) for name in f"{_UNARY} {_BINARY} select copy".split()},
    "cast": _primitive("cast", dtype="dtype"),
    "bitcast": _primitive("bitcast", dtype="dtype"),
    "size": Entry({"size": "size"}, ops.size_value),
    "constant": Entry({"value": "number", "dtype": "dtype", "shape": "sizes"}, ops.constant),
    "iota": Entry({"shape": "sizes", "axis": "integer"}, lambda shape, axis: ops.iota(shape, _axis_of(shape, axis))),
    "random": Entry({"shape": "sizes", "stream": "integer"}, ops.random_bits),
    "reshape": Entry({"shape": "sizes"}, ops.reshape),
    "broadcast": Entry({"shape": "sizes"}, ops.broadcast),
    "transpose": Entry({"order": "integers"}, ops.transpose),
    "remap": _primitive("remap", shape="sizes", index="index"),
    "place": Entry({"starts": "sizes", "steps": "integers"}, ops.place),
    "concat": Entry({"axis": "integer"}, lambda *parts, axis: ops.concat(parts, _axis_of(parts[0], axis))),
    "gather": Entry({"axes": "sources"}, _gather),
    "reduce": Entry({"combiner": "combiner", "axes": "integers"}, _reduce),
    "contract": Entry({"left": "text", "right": "text", "result": "text"}, _contract),
    "scan": Entry(
        {"combiner": "combiner", "axis": "integer"}, lambda x, combiner, axis: ops.scan(combiner, x, _axis_of(x, axis))
    ),
    "nibbles": Entry({"axis": "integer"}, lambda x, axis: NIBBLES(x, axis=_axis_of(x, axis))),
    "dequantize": _primitive("dequantize", block="integer", zero="integer"),
    "decode": _primitive("decode", bits="integer", levels="numbers"),
    "bucket": Entry({"count": "size"}, ops.bucket),
}
OTHERS: dict[str, Entry] = {
    "scatter_reduce": Entry(
        {"combiner": "combiner", "count": "size"},
        lambda x, targets, combiner, count: ops.scatter_reduce(combiner, x, targets, count),
    ),
    "softmax": Entry({"axis": "integer"}, lambda x, axis: activations.softmax(x, _axis_of(x, axis))),
    "gelu": Entry({"approximate": "flag"}, lambda x, approximate: activations.gelu(x, approximate)),
    "normalize": Entry({"axes": "integers", "epsilon": "number"}, _normalize),
    "convolution": Entry(_WINDOWS, functools.partial(_convolution, convolution.convolution)),
    "convolution_transposed": Entry(_WINDOWS, functools.partial(_convolution, convolution.convolution_transposed)),
    "attention": Entry({"causal": "flag"}, _attention),
    "integer_matmul": Entry({"has_left_zero": "flag"}, _integer_matmul),
    "integer_convolution": Entry(_WINDOWS, _integer_convolution),
    "quantized_matmul": Entry(
        {"block": "integer"}, lambda x, codes, scales, block: quantized.quantized_matmul(x, codes, scales, block)
    ),
}


def described_layer(node: Node) -> tuple[list[Node], dict[str, Any]] | None:
    """A composite's operands and attributes in the file, or None if it is saved as its primitives.

    A layer is saved whole so that a later release, or another target, picks its own algorithm.
    """
    operands = list(node.inputs)
    match node.attrs["name"], node.attrs["settings"]:
        case "softmax", (_, axis):
            return operands, {"axis": axis % operands[0].rank}
        case "gelu", (_, approximate):
            return operands, {"approximate": approximate}
        case "normalize", (_, axes, epsilon):
            return operands, {"axes": axes, "epsilon": epsilon}
        case "convolution" | "convolution_transposed" | "integer_convolution", (*_, geometry, sizes):
            return operands, dict(zip(_WINDOWS, (sizes, *geometry), strict=True))
        case "attention", (_, _, _, _, _, None, (causal, *_)):
            return [*operands[:3], operands[-1], *operands[3:-1]], {"causal": causal}
        case "quantized_matmul", (*_, block):
            return operands, {"block": block}
        case "integer_matmul", (_, _, left_zero, _):
            return operands, {"has_left_zero": left_zero is not None}
    return None
