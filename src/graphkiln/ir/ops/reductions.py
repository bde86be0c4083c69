"""Ops that combine many elements: reductions, contractions, scans and scatters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkiln.ir.dtypes import DType, Scalar
from graphkiln.ir.graph import Kind, Node, Op, require, reshape
from graphkiln.ir.symbolic import Size, ceil_divide, product
from graphkiln.ir.types import Tensor

ALL_ROWS = 0  # as the block of a `block_reduce`: workers add their shares into one zeroed row, in any order
_COMBINERS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def identity_of(combiner: str, dtype: DType) -> Scalar:
    return dtype.scalar({"add": 0, "mul": 1, "max": dtype.lowest, "min": dtype.highest}[combiner])


def _exact(x: Any) -> Any:
    """The reference accumulates floats in float64, so that it is the yardstick for any order of summation."""
    return x.astype(np.float64) if DType(x.dtype.name).is_float else x


def _infer_reduce(x: Tensor, combiner: str, axes: tuple[int, ...]) -> Tensor:
    require(combiner in _COMBINERS, f"cannot combine with {combiner}")
    require(list(axes) == [axis for axis in range(len(x.shape)) if axis in axes], f"bad axes {axes}")
    return Tensor(x.dtype, tuple(size for axis, size in enumerate(x.shape) if axis not in axes))


def _reduce_reference(x: Any, combiner: str, axes: tuple[int, ...]) -> Any:
    wide, initial = _exact(x), identity_of(combiner, DType(x.dtype.name))
    return np.asarray(_COMBINERS[combiner].reduce(wide, axes, wide.dtype, initial=initial)).astype(x.dtype)


def _infer_block_reduce(x: Tensor, combiner: str, block: int, dtype: DType | None = None) -> Tensor:
    require(len(x.shape) == 2, "takes a matrix")
    return Tensor(dtype or x.dtype, (1 if block == ALL_ROWS else ceil_divide(x.shape[0], block), x.shape[1]))


def _block_reduce_reference(x: Any, combiner: str, block: int, dtype: DType | None = None) -> Any:
    if block == ALL_ROWS:
        return _reduce_reference(x.astype(dtype.numpy) if dtype else x, combiner, (0,))[None]
    rows = [_reduce_reference(x[start : start + block], combiner, (0,)) for start in range(0, len(x), block)]
    return np.array(rows, x.dtype).reshape(len(rows), x.shape[1])


def _infer_contract(
    a: Tensor,
    b: Tensor,
    *scaling: Tensor,
    left: str,
    right: str,
    result: str,
    dtype: DType | None = None,
    block: int = 0,
) -> Tensor:
    require(bool(dtype) or a.dtype is b.dtype, "operands differ in dtype")
    require(len(scaling) in ((2, 3) if block else (0,)), "blocks need the scales of both operands")
    require((len(left), len(right)) == (len(a.shape), len(b.shape)), "each axis needs one letter")
    sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
    require(tuple(sizes[letter] for letter in left) == a.shape, "a letter has two sizes")
    places = [[term.count(letter) for term in (left, right, result)] for letter in left + right + result]
    require(
        all(max(counts) == 1 and sum(counts) > 1 for counts in places),
        "each letter stands in two or three terms",
    )
    return Tensor(dtype or a.dtype, tuple(sizes[letter] for letter in result))


def _scaled_reference(a: Any, b: Any, block: int, a_scales: Any, b_scales: Any, offsets: Any = 0) -> Any:
    (rows, blocks), columns = a_scales.shape, b.shape[1]
    a, b = a.reshape(rows, blocks, block).astype(np.float64), b.reshape(blocks, block, columns).astype(np.float64)
    sums = np.einsum("mgk,gkn->mgn", a, b) + np.expand_dims(offsets, -1)
    return np.einsum("mgn,mg,gn->mn", sums, _exact(a_scales), _exact(b_scales)).astype(np.float32)


def _contract_reference(
    a: Any, b: Any, *scaling: Any, left: str, right: str, result: str, dtype: DType | None = None, block: int = 0
) -> Any:
    if block:
        return _scaled_reference(a, b, block, *scaling)
    if dtype:
        a, b = a.astype(dtype.numpy), b.astype(dtype.numpy)
    return np.asarray(np.einsum(f"{left},{right}->{result}", _exact(a), _exact(b), optimize=True)).astype(a.dtype)


def _infer_repair(quick: Tensor, a: Tensor, b: Tensor, **terms: Any) -> Tensor:
    require(quick == _infer_contract(a, b, **terms), "the quick result differs in type")
    return quick


def _repair_reference(quick: Any, a: Any, b: Any, **terms: Any) -> Any:
    return (
        quick if np.isfinite(quick).all() else np.where(np.isfinite(quick), quick, _contract_reference(a, b, **terms))
    )


def _scan_reference(x: Any, combiner: str, axis: int) -> Any:
    wide = _exact(x)
    return _COMBINERS[combiner].accumulate(wide, axis, wide.dtype).astype(x.dtype)


def _infer_bucket(targets: Tensor, count: Size) -> Tensor:
    require(targets.dtype is DType.I64 and len(targets.shape) == 1, "targets are an int64 vector")
    return Tensor(DType.I64, (count + 1 + targets.shape[0],))


def _bucket_reference(targets: Any, count: int) -> Any:
    targets = np.where((targets >= 0) & (targets < count), targets, count)
    order = np.argsort(targets, kind="stable")
    return np.concatenate([np.searchsorted(targets[order], np.arange(count + 1)), order])


def _infer_segment_reduce(values: Tensor, buckets: Tensor, combiner: str, count: Size) -> Tensor:
    require(buckets == Tensor(DType.I64, (count + 1 + values.shape[0],)), "the buckets are for other values")
    return Tensor(values.dtype, (count, *values.shape[1:]))


def _segment_reduce_reference(values: Any, buckets: Any, combiner: str, count: int) -> Any:
    starts, order = buckets[: count + 1], buckets[count + 1 :]
    wide = _exact(values)
    result = np.full((count, *values.shape[1:]), identity_of(combiner, DType(values.dtype.name)), wide.dtype)
    _COMBINERS[combiner].at(result, np.repeat(np.arange(count), np.diff(starts)), wide[order[: starts[-1]]])
    return result.astype(values.dtype)


def _infer_scatter_in_order(values: Tensor, targets: Tensor, combiner: str, count: Size) -> Tensor:
    return _infer_segment_reduce(values, _infer_bucket(targets, count), combiner, count)


def _scatter_in_order_reference(values: Any, targets: Any, combiner: str, count: int) -> Any:
    return _segment_reduce_reference(values, _bucket_reference(targets, count), combiner, count)


REDUCE = Op("reduce", Kind.REDUCE, _infer_reduce, _reduce_reference, cost=1)
# One partial result for each block of rows. Any kernel that walks those rows can carry it.
# With `ALL_ROWS`, a `dtype` is that of the row to which the workers add their shares.
BLOCK_REDUCE = Op("block_reduce", Kind.REDUCE, _infer_block_reduce, _block_reduce_reference, cost=2)
# With a `dtype`, the operands may be narrower: they are widened to it exactly, and it is the result's.
# With a `block`, it is "mk,kn->mn" on integers, and each block of the sum is scaled. Further operands are the left's
# scales, `[m, blocks]`, the right's, `[blocks, n]`, and maybe offsets, `[m, blocks]`, from which blocks start.
CONTRACT = Op("contract", Kind.CONTRACT, _infer_contract, _contract_reference, cost=1)
# A quick formula's result where that is finite, and elsewhere the contraction that it stands for, summed on demand.
REPAIR = Op("repair", Kind.VIEW, _infer_repair, _repair_reference, cost=3)
SCAN = Op("scan", Kind.SCAN, lambda x, combiner, axis: x, _scan_reference, cost=8)
BUCKET = Op("bucket", Kind.SCAN, _infer_bucket, _bucket_reference, cost=16)
SEGMENT_REDUCE = Op("segment_reduce", Kind.SCATTER, _infer_segment_reduce, _segment_reduce_reference, cost=4)
# The two above in one, for a matrix of narrow rows: each row in turn is combined into its target's.
SCATTER_IN_ORDER = Op("scatter_in_order", Kind.SCAN, _infer_scatter_in_order, _scatter_in_order_reference, cost=1)


def reduce(combiner: str, x: Node, axes: Sequence[int], keep_axes: bool = False) -> Node:
    """`combiner` is "add", "mul", "max" or "min". On bool, "max" is any and "min" is all."""
    axes = tuple(sorted(axis % x.rank for axis in axes))
    result = REDUCE(x, combiner=combiner, axes=axes) if axes else x
    return reshape(result, [1 if axis in axes else n for axis, n in enumerate(x.shape)]) if keep_axes else result


def contract(equation: str, a: Node, b: Node) -> Node:
    """A two-operand `einsum`, such as "bmk,bkn->bmn"."""
    left, right, result = equation.replace("->", ",").split(",")
    return CONTRACT(a, b, left=left, right=right, result=result)


def repaired(quick: Node, contraction: Node) -> Node:
    return REPAIR(reshape(quick, contraction.shape), *contraction.inputs, **contraction.attrs)


def scan(combiner: str, x: Node, axis: int) -> Node:
    return SCAN(x, combiner=combiner, axis=axis % x.rank) if x.rank else x


def bucket(targets: Node, count: Size) -> Node:
    """Sorts positions by target, stably: `count + 1` bucket starts, then the positions.

    Targets outside `range(count)` come after the last bucket.
    """
    return BUCKET(targets, count=count)


def scatter_reduce(combiner: str, values: Node, targets: Node, count: Size) -> Node:
    """Row `r` of the result combines the rows of `values` whose target is `r`. Other targets are dropped."""
    return SEGMENT_REDUCE(values, bucket(targets, count), combiner=combiner, count=count)


def row_length(node: Node) -> Size | None:
    """For a reduction over trailing axes, how many elements make each result."""
    if node.op is not REDUCE or node.attrs["axes"][0] != node.rank:
        return None
    return product(node.inputs[0].shape[node.rank :])


class Roles(NamedTuple):
    """A contraction's einsum letters, grouped as GEMM dimensions: batch, rows (M), columns (N) and summed (K).

    The columns hold the result's innermost axis.
    """

    batch: str
    rows: str
    columns: str
    summed: str
    sizes: dict[str, Size]

    def extent(self, letters: str) -> Size:
        return product(self.sizes[letter] for letter in letters)


def roles_of(contraction: Node) -> Roles:
    left, right, result = (contraction.attrs[side] for side in ("left", "right", "result"))
    a, b, *_ = contraction.inputs
    sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
    fastest = next((letter for letter in reversed(result) if sizes[letter] != 1), "")
    if fastest not in right:
        left, right = right, left
    return Roles(
        batch="".join(letter for letter in result if letter in left and letter in right),
        rows="".join(letter for letter in result if letter not in right),
        columns="".join(letter for letter in result if letter not in left),
        summed="".join(letter for letter in contraction.attrs["left"] if letter not in result),
        sizes=sizes,
    )
