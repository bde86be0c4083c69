"""Tells rounding from a fault, by running eager again with errors of the size that another implementation may make.

An element that those errors move may differ by about as much. One that they leave alone must be exact, to its sign.
"""

import math

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

# IEEE 754 fixes these results, or the op only moves elements.
_EXACT = frozenset(
    """add sub rsub mul neg abs sign sgn floor ceil trunc round copysign nan_to_num where masked_fill clone copy
    _to_copy cat stack flip roll repeat constant_pad_nd tril triu index index_select gather take embedding index_copy
    index_fill masked_select masked_scatter fill zero zeros zeros_like ones ones_like full full_like new_zeros new_ones
    new_full new_empty new_empty_strided empty empty_like scalar_tensor arange eye lift_fresh diag_embed slice_scatter
    select_scatter slice_backward select_backward diagonal_backward threshold_backward hardtanh_backward frac
    reflection_pad1d replication_pad1d _unsafe_view unsqueeze squeeze transpose t set""".split()  # noqa: SIM905
)
# Which of two zeros these give depends on eager's vector width.
_CHOICES = frozenset(
    """maximum minimum fmax fmin max min amax amin clamp clamp_min clamp_max hardtanh relu fmod remainder sort
    topk cummax cummin max_pool2d_with_indices _unique2""".split()  # noqa: SIM905
)
# These have a small relative error. Any other op may cancel inside, so its operands are moved too.
_ELEMENTARY = frozenset(
    "div reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p pow sin cos tan tanh atan atan2 erf sigmoid".split()  # noqa: SIM905
)
_SUMS = frozenset("sum mean cumsum mm bmm addmm mv dot index_add scatter_add index_put scatter convolution".split())  # noqa: SIM905
_ULPS = 2
_SLACK = 4
_LARGEST_FLOOR = 1e4


class Noise(TorchDispatchMode):
    def __init__(self, seed):
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)
        self._is_precise = seed == 1  # Eager's own error may be what differs, and no noise would cancel it exactly.
        self._cancels = seed == 2
        self._least_draw = (-_ULPS, 0, 1)[seed % 3]

    def _draws(self, x):
        return torch.randint(-_ULPS, _ULPS + 1, x.shape, generator=self._generator).double()

    def _moved(self, x, floor=0.0, terms=1):
        limits, wide = torch.finfo(x.dtype), x.double()
        error = (wide.abs() + floor + limits.tiny * (wide != 0)) * limits.eps * self._draws(x)
        error *= max(1, math.sqrt(terms) / 4 * (x.itemsize > 2))  # Half precision accumulates in float32.
        return torch.where(wide.isfinite() & (error != 0), wide + error, wide).to(x.dtype)

    def _with_either_zero(self, x):
        return torch.where((x == 0) & (self._draws(x) > 0), -x, x)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__.removesuffix("_")
        overwrites = (name == "index_put" and not any(args[3:4])) or (name == "scatter" and "reduce" not in kwargs)
        if name == "arange" and self._is_precise and kwargs.get("dtype") in (torch.float16, torch.bfloat16):
            # Eager rounds the first number of each vector, and then the others again.
            return op(*args, **kwargs | {"dtype": torch.float32}).to(kwargs["dtype"])
        if op.is_view or overwrites or (name in _EXACT and "alpha" not in kwargs):
            return op(*args, **kwargs)
        if self._is_precise:
            return _precisely(op, args, kwargs)
        if self._cancels:
            return _with_exact_zeros(name, op, args, kwargs)
        is_compound = name not in _CHOICES and name not in _ELEMENTARY
        floor, longest = 0.0, 1
        if is_compound:
            floor, longest = _largest(args) * (name not in _SUMS), max((x.numel() for x in _floats(args)), default=1)
            # With an infinite operand, how a normalisation's terms are grouped decides between infinity and NaN.
            self._moves_infinity = name.startswith("native_")
            kept = int(op._schema.is_mutable)
            args = (*args[:kept], *tree_map_only(torch.Tensor, self._moved_operand, args[kept:]))
        remainders = _exact_remainders(name, *args) if name in ("fmod", "remainder") else None
        results = op(*args, **kwargs)
        if remainders is not None and results.is_floating_point():
            results.data.copy_(torch.where(results.isnan(), remainders, results))
        for x in (made := _floats(results)):
            terms = longest / min(tensor.numel() for tensor in made)  # A normalisation also gives its statistics.
            moved = x if name in _CHOICES else self._moved(x, floor, terms)
            x.data.copy_(self._with_either_zero(moved))
        return results

    def _moved_operand(self, x):
        if not x.is_floating_point():
            return x
        # The order of a sum decides whether huge terms overflow, so they may also be zero or NaN.
        is_huge = (x.isfinite() | self._moves_infinity) & _is_huge(x)
        draws = self._draws(x).clamp(min=self._least_draw) * is_huge
        return torch.empty_like(x).copy_(self._moved(x).masked_fill(draws > 0, 0).masked_fill(draws < -1, math.nan))


def _floats(values):
    return [x for x in tree_leaves(values) if torch.is_tensor(x) and x.is_floating_point() and x.numel()]


def _largest(values):
    sizes = (float(x.double().nan_to_num(0, 0, 0).abs().max()) for x in _floats(values))
    return min(max(sizes, default=0.0), _LARGEST_FLOOR)


def _with_exact_zeros(name, op, args, kwargs):
    """A sum may cancel exactly. A variance that overflows gives zero or NaN, by how it was summed."""
    results = tame = op(*args, **kwargs)
    if is_normalisation := name.startswith("native_"):
        tame = op(*tree_map_only(torch.Tensor, lambda x: x.masked_fill(x.isfinite() & _is_huge(x), 1), args), **kwargs)
    for x, tamed in zip(_floats(results), _floats(tame), strict=True) if is_normalisation or name in _SUMS else ():
        is_noise = x.abs() <= _largest(args) * _SLACK * _ULPS * _sum_limits(x).eps
        x.data.masked_fill_(is_noise | (x.isnan() & ~tamed.isnan()), 0)
    return results


def _exact_remainders(name, *operands):
    """Where a quotient overflows, eager's vector code gives NaN, and its scalar code the remainder."""
    with np.errstate(all="ignore"):
        return torch.as_tensor(getattr(np, name)(*(torch.as_tensor(x).detach().double().numpy() for x in operands)))


def _is_huge(x):
    return x.double().abs() > math.sqrt(_sum_limits(x).max)


def _sum_limits(x):
    return torch.finfo(torch.promote_types(x.dtype, torch.float32))


def _precisely(op, args, kwargs):
    """Computes in float64, and rounds once."""
    wide = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, args)
    if op._schema.is_mutable or "dtype" in kwargs:
        return op(*args, **kwargs)
    return tree_map(lambda x, y: x if x is None else x.copy_(y), op(*args, **kwargs), op(*wide, **kwargs))


def differs(a, b):
    if not a.is_floating_point():
        return a.view(torch.uint8) != b.view(torch.uint8) if a.dtype is torch.bool else a != b
    return ((a != b) | (a.signbit() != b.signbit())) & ~(a.isnan() & b.isnan())


def is_within(actual, expected, other):
    """Where `actual` is about as near to `expected` as `other` is, which is a noisy result."""
    moved = differs(other, expected)
    if not actual.is_floating_point():
        return moved
    actual, expected, other = actual.double(), expected.double(), other.double()
    spread = (other - expected).abs()
    has_no_digits = ~spread.isfinite() | ((spread > expected.abs() / 2) & actual.isinf())
    return moved & (has_no_digits | ((actual - expected).abs() <= _SLACK * spread))
