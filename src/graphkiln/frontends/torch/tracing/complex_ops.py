"""Ops on complex tensors, in terms of their real and imaginary parts.

A trace holds a complex tensor as `view_as_real` shows it, with a last axis of two. So views, writes and aliasing need
nothing of their own. Each rule here gives a real tensor, or the `Parts` of a complex one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from graphkiln.frontends.torch.aten.fallbacks import Unsupported
from graphkiln.frontends.torch.aten.schemas import Overload, leaves, map_leaves, positional_defaults, tensors_in
from graphkiln.frontends.torch.lowerings.registry import Lowering, overloads_named, register_in
from graphkiln.ir.library.linalg.fourier import LONGEST_STAGE

aten = torch.ops.aten
RULES: dict[Overload, Callable[..., Any]] = {}
SAME_PAIRS = aten.view_as_real.default, aten.view_as_complex.default, aten._conj.default
TRANSFORMS = frozenset(overloads_named("_fft_c2c _fft_r2c _fft_c2r"))
_MAKERS = {*SAME_PAIRS, *TRANSFORMS, aten.complex.default, aten.polar.default}
# The positions of the arguments that count axes. Other views follow from their results' shapes and strides.
_AXES = {
    **dict.fromkeys(overloads_named("slice.Tensor select.int unbind.int"), (1,)),
    **dict.fromkeys(overloads_named("split.Tensor split_with_sizes unsafe_split unsafe_split_with_sizes"), (2,)),
    aten.transpose.int: (1, 2),
}


class Parts(NamedTuple):
    real: Any
    imaginary: Any


def _is_complex(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_complex()
    return isinstance(value, complex) or (isinstance(value, torch.dtype) and value.is_complex)


def is_complex_call(op: Overload, args: Any, kwargs: Any) -> bool:
    return op in _MAKERS or any(map(_is_complex, leaves((args, kwargs))))


def view_of_pairs(op: Overload, args: Sequence[Any]) -> tuple[Overload, list[Any]]:
    """The same view of the real pairs, whose last axis must stay last."""
    args, rank, axes = [*args, *positional_defaults(op)[len(args) :]], args[0].ndim, _AXES.get(op, ())
    if op in SAME_PAIRS or (op in (aten.t.default, aten.transpose.int) and rank < 2):
        return aten.alias.default, [args[0]]
    if op is aten.view.dtype:
        raise Unsupported("a complex tensor is viewed as another dtype")
    if op is aten.t.default:
        return aten.transpose.int, [args[0], 0, 1]
    if op is aten.permute.default:
        return op, [args[0], [*(axis % rank for axis in args[1]), rank]]
    return op, [value % rank if position in axes else value for position, value in enumerate(args)]


def is_generated(op: Overload, args: Sequence[Any]) -> bool:
    """Whether a transform is left to generated code. A long symbolic length is PyTorch's, which can factorise it."""
    lengths = [args[0].shape[axis] for axis in args[1]] + ([args[3]] if op is aten._fft_c2r.default else [])
    return all(type(n) is int or n.node.expr.is_Integer or guard_or_false(n <= LONGEST_STAGE) for n in lengths)


def parts_of(value: Any, dtype: torch.dtype, device: torch.device) -> Parts:
    """As tensors of a real dtype. Those of a number have no axes."""
    if not isinstance(value, torch.Tensor):
        numbers = (value.real, value.imag) if isinstance(value, complex) else (value, 0)
        return Parts(*(torch.full((), number, dtype=dtype, device=device) for number in numbers))
    if not value.is_complex():
        return Parts(real := value.to(dtype), torch.zeros_like(real))
    pairs = aten.view_as_real(aten._conj(value) if value.is_conj() else value)
    real, imaginary = (pairs.select(-1, part).to(dtype) for part in (0, 1))
    return Parts(real, -imaginary if value.is_conj() else imaginary)


def paired(parts: Parts, shape: Sequence[Any]) -> torch.Tensor:
    return torch.stack([part.expand(shape) for part in parts], -1)


def copy(target: torch.Tensor, source: Any, *_: Any) -> torch.Tensor:
    if not target.is_complex():
        return target.copy_(_converted(target, source))
    if target.is_conj():
        raise Unsupported("a conjugate view is written to")
    aten.view_as_real(target).copy_(paired(_converted(target, source), target.shape))
    return target


Split = Callable[[Any], Parts]


def _splitter(result: torch.Tensor, operands: Any = ()) -> Split:
    """Computes in the result's precision, or in the operands' if the result is bool."""
    dtype = result.dtype if result.dtype is not torch.bool else torch.result_type(*operands[:2])
    return functools.partial(parts_of, dtype=dtype.to_real(), device=result.device)


def _rule(names: str) -> Callable[[Callable[..., Any]], Any]:
    """A rule takes the op and its fake result, then its arguments."""
    return register_in(RULES, overloads_named(names))


def _on_parts(names: str) -> Callable[[Lowering], Lowering]:
    """For a function that takes each argument as `Parts`."""

    def register(function: Lowering) -> Lowering:
        def rule(op: Overload, result: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            split = _splitter(result, args)
            return function(*map(split, args), **{name: split(value) for name, value in kwargs.items()})

        _rule(names)(rule)
        return function

    return register


def _converted(like: torch.Tensor, x: Any) -> Any:
    if like.is_complex():
        return _splitter(like)(x)
    parts = parts_of(x, x.dtype.to_real(), x.device)
    return (parts.real != 0) | (parts.imaginary != 0) if like.dtype is torch.bool else parts.real.to(like.dtype)


@_rule("clone _to_copy")
def _convert(op: Overload, result: torch.Tensor, x: torch.Tensor, **_: Any) -> Any:
    return _converted(result, x) if result.device == x.device else NotImplemented


@_rule("copy.default fill.Scalar fill.Tensor full.default full_like.default")
def _fill(op: Overload, result: torch.Tensor, _: Any, value: Any, *_rest: Any, **_options: Any) -> Any:
    return _converted(result, value) if result.is_complex() else NotImplemented


@_rule(
    "zero zeros.default zeros_like new_zeros empty.memory_format empty_like empty_strided empty_permuted new_empty "
    "new_empty_strided ones.default ones_like new_ones scalar_tensor"
)
def _constant(op: Overload, result: torch.Tensor, *args: Any, **_: Any) -> Any:
    value = args[0] if op is aten.scalar_tensor.default else int("ones" in op.name())
    if result.is_complex():
        return _splitter(result)(value)
    return torch.full(result.shape, value, dtype=result.dtype, device=result.device)


@_rule(
    "sum mean cumsum.default flip roll repeat tril triu index.Tensor index_select gather.default cat.default stack "
    "slice_backward select_backward diagonal_backward unfold_backward slice_scatter select_scatter diagonal_scatter "
    "index_put.default scatter.src scatter_add.default where.self"
)
def _linear(op: Overload, result: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Each part goes its own way. Tensors of integers and bools are indices and masks."""
    is_mixed = op in (aten.cat.default, aten.stack.default, aten.where.self) and not all(
        x.is_complex() or x.is_floating_point() for x in tensors_in(args[op is aten.where.self :])
    )
    if not result.is_complex() or not any(map(_is_complex, leaves(args))) or is_mixed:
        return NotImplemented
    split, options = _splitter(result), {name: value for name, value in kwargs.items() if name != "dtype"}
    values = {id(x): split(x) for x in tensors_in(args) if x.is_complex() or x.is_floating_point()}

    def part(number: int) -> Any:
        return op(*map_leaves(lambda x: values[id(x)][number] if id(x) in values else x, args), **options)

    return Parts(part(0), part(1))


@_rule("constant_pad_nd")
def _pad(op: Overload, result: torch.Tensor, x: torch.Tensor, padding: Any, value: complex = 0) -> Parts:
    fills = complex(value).real, complex(value).imag
    return Parts(*(op(part, padding, fill) for part, fill in zip(_splitter(result)(x), fills, strict=True)))


@_rule("masked_fill")
def _masked_fill(op: Overload, result: torch.Tensor, x: torch.Tensor, mask: torch.Tensor, value: Any) -> Parts:
    return Parts(*map(functools.partial(torch.where, mask), *map(_splitter(result), (value, x))))


@_on_parts("mul.Tensor mul.Scalar")
def _multiply(x: Parts, y: Parts, by: Callable[..., Any] = torch.mul) -> Parts:
    return Parts(by(x.real, y.real) - by(x.imaginary, y.imaginary), by(x.real, y.imaginary) + by(x.imaginary, y.real))


@_rule("mm.default bmm.default mv dot")
def _contract(op: Overload, result: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> Any:
    split = _splitter(result)
    return _multiply(split(x), split(y), op) if x.dtype is y.dtype else NotImplemented


@_on_parts("add.Tensor add.Scalar")
def _add(x: Parts, y: Parts, alpha: Parts | None = None) -> Parts:
    return Parts(*map(torch.add, x, _multiply(alpha, y) if alpha else y))


@_on_parts("neg")
def _negate(x: Parts) -> Parts:
    return Parts(-x.real, -x.imaginary)


@_on_parts("sub.Tensor sub.Scalar")
def _subtract(x: Parts, y: Parts, alpha: Parts | None = None) -> Parts:
    return _add(x, _negate(y), alpha)


@_on_parts("div.Tensor div.Scalar")
def _divide(x: Parts, y: Parts) -> Parts:
    """By Smith's method, which squares nothing and so does not overflow early."""
    is_flat = y.real.abs() >= y.imaginary.abs()
    (large, small), (first, second) = ((torch.where(is_flat, a, b), torch.where(is_flat, b, a)) for a, b in (y, x))
    ratio = torch.where(large == 0, 0, small / large)
    divisor, imaginary = torch.where(large == 0, 0, large + small * ratio), second - first * ratio
    return Parts((first + second * ratio) / divisor, torch.where(is_flat, imaginary, -imaginary) / divisor)


@_on_parts("exp")
def _exponential(x: Parts) -> Parts:
    size = x.real.exp()
    return Parts(size * x.imaginary.cos(), torch.where(x.imaginary == 0, x.imaginary, size * x.imaginary.sin()))


@_on_parts("sgn")
def _direction(x: Parts) -> Parts:
    size = torch.hypot(*x)
    return Parts(*(torch.where(size == 0, 0, part / size) for part in x))


@_rule("pow.Tensor_Scalar")
def _power(op: Overload, result: torch.Tensor, x: torch.Tensor, exponent: Any) -> Any:
    if not isinstance(exponent, int | float) or exponent not in (1, 2, 3):
        return NotImplemented
    return functools.reduce(_multiply, [_splitter(result)(x)] * int(exponent))


_FORMULAS: dict[str, Callable[..., Any]] = {
    "complex.default": lambda x, y: Parts(x.real, y.real),
    "polar.default": lambda size, angle: Parts(size.real * angle.real.cos(), size.real * angle.real.sin()),
    "_conj_physical": lambda x: Parts(x.real, -x.imaginary),
    "rsub": lambda x, y, alpha=None: _subtract(y, x, alpha),
    "reciprocal": lambda x: _divide(Parts(torch.ones_like(x.real), torch.zeros_like(x.real)), x),
    "log": lambda x: Parts(torch.hypot(*x).log(), torch.atan2(x.imaginary, x.real)),
    "abs": lambda x: torch.hypot(*x),
    "angle": lambda x: torch.atan2(x.imaginary, x.real),
    "eq.Tensor eq.Scalar": lambda x, y: (x.real == y.real) & (x.imaginary == y.imaginary),
    "ne.Tensor ne.Scalar": lambda x, y: (x.real != y.real) | (x.imaginary != y.imaginary),
}
for _names, _function in _FORMULAS.items():
    _on_parts(_names)(_function)
