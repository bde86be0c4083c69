"""Rewrites reductions and contractions into forms that vectorise and parallelise well, such as split-K.

Long reductions split into partial results by shape alone, so the order of summation never depends on threads.
"""

import functools
import itertools
from dataclasses import dataclass

from graphkiln.ir import Graph, Kind, Node, ops
from graphkiln.ir.ops.maps import COPY, RECOMPUTE
from graphkiln.ir.ops.packed import panels_of
from graphkiln.ir.ops.reductions import (
    BLOCK_REDUCE,
    BUCKET,
    CONTRACT,
    REDUCE,
    SCATTER_IN_ORDER,
    SEGMENT_REDUCE,
    Roles,
    identity_of,
    roles_of,
    row_length,
)
from graphkiln.ir.ops.views import REMAP, TRANSPOSE, transpose_by_letters, with_axis
from graphkiln.ir.symbolic import Size, ceil_divide, divides, hint_of, product
from graphkiln.passes import simplify
from graphkiln.passes.rewriter import Rule, Rules, rewrite
from graphkiln.passes.views import as_transpose

RULES = Rules()
_ROW_PIECE = 4096
_SIDE_BY_SIDE = 32
_DEEPEST_MAP = 6
NARROW_ROW = 8  # A row of fewer elements does not fill a vector.
THIN = 2  # A contraction with a side this short gains nothing from register tiles.


@dataclass(frozen=True)
class Cuts:
    """A target's heuristics for splitting long reductions, given typical sizes. These defaults suit a CPU."""

    def splits_rows(self, rows: int, length: int) -> bool:
        return length > 1 << 15 and rows < 16

    def turns_rows(self, rows: int, length: int) -> bool:
        """Whether lanes had better go across rows, which are too short to fill them."""
        return length <= 12 and rows >= 256

    def rows_side_by_side(self, rows: int, columns: int) -> int:
        """How many narrow rows make one, so that a sum of columns has whole vectors."""
        return _SIDE_BY_SIDE if columns < 16 and columns != 8 and rows >= 1024 else 1

    def scatters_in_order(self, width: int) -> bool:
        """Sorting the targets pays only if each moves a row that fills vectors."""
        return width < NARROW_ROW

    def column_block(self, rows: int, columns: int, node: Node) -> int | None:
        return None if rows <= 128 else 32 if rows <= 4096 else 128

    def depth_parts(self, batch: int, rows: int, columns: int, depth: int) -> list[int]:
        """Numbers of parts for a contraction, best first."""
        side = max(rows, columns)
        if rows * columns > 1 << 16 or depth < 4 * side:
            return []
        # Even where blocks are enough, a thread is spared the rows that another thread has just written.
        return [parts for parts in (8, 4, 2) if depth >= 4096 or (batch == 1 and depth >= parts * max(240, 4 * side))]


_FOR_CPU = Cuts()


def _runs(node: Node) -> list[tuple[bool, list[int]]]:
    """The operand's axes in runs of reduced and kept ones, less those of size one."""
    axes = [axis for axis, size in enumerate(node.inputs[0].shape) if size != 1]
    return [(reduced, list(run)) for reduced, run in itertools.groupby(axes, node.attrs["axes"].__contains__)]


def _extent(x: Node, axes: list[int]) -> Size:
    return product(x.shape[axis] for axis in axes)


def _in_two_steps(node: Node, first: list[int]) -> Node:
    combiner = node.attrs["combiner"]
    partial = ops.reduce(combiner, node.inputs[0], first, keep_axes=True)
    return ops.reduce(combiner, partial, node.attrs["axes"])


@RULES.on(REDUCE)
def reduce_without_singleton_axes(node: Node) -> Node | None:
    (x,) = node.inputs
    if 1 not in x.shape:
        return None
    kept = [axis for axis, size in enumerate(x.shape) if size != 1]
    axes = [position for position, axis in enumerate(kept) if axis in node.attrs["axes"]]
    result = ops.reduce(node.attrs["combiner"], ops.reshape(x, [x.shape[axis] for axis in kept]), axes)
    if not axes and node.attrs["combiner"] == "add":
        result += 0  # A sum starts from +0.0.
    return ops.reshape(result, node.shape)


def _tensors_below(x: Node, depth: int) -> set[Node]:
    if x.op.kind is not Kind.MAP or x.op in (COPY, RECOMPUTE) or not depth:
        return {x}
    return {leaf for operand in x.inputs if operand.rank for leaf in _tensors_below(operand, depth - 1)}


@RULES.on(REDUCE)
def reduce_in_stored_order(node: Node) -> Node | None:
    """A norm of a permuted view, such as that of a convolution's weight gradient, needs no gather."""
    leaves = _tensors_below(node.inputs[0], _DEEPEST_MAP)
    if len(leaves) != 1 or (view := leaves.pop()).op is not REMAP:
        return None
    if not (turned := as_transpose(view)) or turned.op is not TRANSPOSE:
        return None
    if not {view.rank - 1, turned.attrs["order"].index(view.rank - 1)} <= set(node.attrs["axes"]):
        return None  # Short rows are turned on purpose.

    def stored(x: Node) -> Node:
        if x is view or not x.rank:
            return turned.inputs[0] if x.rank else x
        return x.op(*map(stored, x.inputs), **x.attrs)

    return node.with_inputs([ops.transpose(stored(node.inputs[0]), turned.attrs["order"])])


@RULES.on(REDUCE)
def reduce_one_run_at_a_time(node: Node) -> Node | None:
    reduced = [axes for is_reduced, axes in _runs(node) if is_reduced]
    return _in_two_steps(node, reduced[-1]) if len(reduced) > 1 else None


def split_long_rows(node: Node, cuts: Cuts) -> Node | None:
    (x,) = node.inputs
    is_reduced, axes = _runs(node)[-1]
    length = _extent(x, axes)
    if not is_reduced or not cuts.splits_rows(hint_of(node.numel), hint_of(length)):
        return None
    if len(axes) > 1 and hint_of(_extent(x, axes[1:])) >= 64:
        return _in_two_steps(node, axes[1:])
    combiner, pieces = node.attrs["combiner"], ceil_divide(length, _ROW_PIECE)
    rows = ops.reshape(x, (node.numel, length))
    padded = ops.pad(rows, (0, 0), (0, pieces * _ROW_PIECE - length), identity_of(combiner, x.dtype))
    partial = ops.reduce(combiner, ops.reshape(padded, (node.numel, pieces, _ROW_PIECE)), [2])
    return ops.reshape(ops.reduce(combiner, partial, [1]), node.shape)


def turn_short_rows(node: Node, cuts: Cuts) -> Node | None:
    length = row_length(node)
    if not isinstance(length, int) or not length or not cuts.turns_rows(hint_of(node.numel), length):
        return None
    rows = ops.reshape(node.inputs[0], (node.numel, length))
    columns = ops.remap(rows, (length, node.numel), lambda term, row: (row, term))
    return ops.reshape(ops.reduce(node.attrs["combiner"], columns, [0]), node.shape)


def split_long_columns(node: Node, cuts: Cuts) -> Node | None:
    (x,), runs, combiner = node.inputs, _runs(node), node.attrs["combiner"]
    if [is_reduced for is_reduced, _ in runs] != [True, False]:
        return None
    rows = _extent(x, runs[0][1])
    if (together := cuts.rows_side_by_side(hint_of(rows), hint_of(node.numel))) > 1:
        count, flat = ceil_divide(rows, together), ops.reshape(x, [x.numel])
        flat = ops.pad(flat, [0], [count * together * node.numel - x.numel], identity_of(combiner, x.dtype))
        wide = ops.reduce(combiner, ops.reshape(flat, (count, together * node.numel)), [0])
        return ops.reshape(ops.reduce(combiner, ops.reshape(wide, (together, node.numel)), [0]), node.shape)
    if (block := cuts.column_block(hint_of(rows), hint_of(node.numel), node)) is None:
        return None
    partial = BLOCK_REDUCE(ops.reshape(x, (rows, node.numel)), combiner=combiner, block=block)
    # For one row this adds zero, which also keeps the accumulator from being anyone's output.
    return ops.reshape(ops.reduce(combiner, partial, [0]), node.shape)


def scatter_without_sorting(node: Node, cuts: Cuts) -> Node | None:
    values, buckets = node.inputs
    width = product(node.shape[1:])
    if buckets.op is not BUCKET or not cuts.scatters_in_order(hint_of(width)):
        return None
    rows = ops.reshape(values, (values.shape[0], width))
    return ops.reshape(SCATTER_IN_ORDER(rows, buckets.inputs[0], **node.attrs), node.shape)


def is_thin(roles: Roles) -> bool:
    extents = map(roles.extent, (roles.rows, roles.columns, roles.summed))
    return any(isinstance(extent, int) and extent <= THIN for extent in extents)


@RULES.on(CONTRACT)
def thin_contraction_to_reduction(node: Node) -> Node | None:
    a, b, *_ = node.inputs
    left, right, result = (node.attrs[side] for side in ("left", "right", "result"))
    roles = roles_of(node)
    sizes = roles.sizes
    fastest = next((letter for letter in reversed(result) if sizes[letter] != 1), "")
    has_microkernel = node.dtype.is_float or "dtype" in node.attrs
    if panels_of(node) or (has_microkernel and not is_thin(roles) and fastest not in roles.batch):
        return None
    # The larger operand is read in its own order.
    larger, smaller = (left, right) if hint_of(a.numel) >= hint_of(b.numel) else (right, left)
    extra = [letter for letter in smaller if letter not in larger]
    at_end = fastest in extra and hint_of(sizes[fastest]) > 4 * THIN
    letters = [*larger, *extra] if at_end else [*extra, *larger]

    def spread(x: Node, own: str) -> Node:
        ordered = transpose_by_letters(ops.cast(x, node.dtype), own, letters)
        return ops.reshape(ordered, [sizes[letter] if letter in own else 1 for letter in letters])

    summed = [axis for axis, letter in enumerate(letters) if letter not in result]
    total = ops.reduce("add", spread(a, left) * spread(b, right), summed)
    return transpose_by_letters(total, [letter for letter in letters if letter in result], result)


def split_deep_contraction(node: Node, cuts: Cuts) -> Node | None:
    """A small result from a long sum, such as a convolution's weight gradient, has too few blocks for all threads."""
    roles = roles_of(node)
    choices = cuts.depth_parts(*(hint_of(roles.extent(letters)) for letters in roles[:4]))
    if "+" in roles.sizes or not choices or panels_of(node):
        return None
    leading = [summed for summed in roles.summed if roles.sizes[summed] != 1][:2]  # A batch may not divide.
    if not (splits := [(x, count) for x in leading for count in choices if divides(count, roles.sizes[x])]):
        return None
    letter, parts = splits[0]
    operands, attrs = [], {**node.attrs, "result": "+" + node.attrs["result"]}
    for x, side in zip(node.inputs, ("left", "right"), strict=True):
        axis = node.attrs[side].index(letter)
        operands.append(ops.reshape(x, with_axis(x.shape, axis, parts, x.shape[axis] // parts)))
        attrs[side] = node.attrs[side].replace(letter, "+" + letter)
    return ops.reduce("add", CONTRACT(*operands, **attrs), [0])


def shape_reductions(graph: Graph, cuts: Cuts = _FOR_CPU) -> Graph:
    splits = (
        (CONTRACT, split_deep_contraction),
        (REDUCE, split_long_rows),
        (REDUCE, turn_short_rows),
        (REDUCE, split_long_columns),
        (SEGMENT_REDUCE, scatter_without_sorting),
    )
    deep, *long = (Rule((op,), functools.wraps(split)(functools.partial(split, cuts=cuts))) for op, split in splits)
    return rewrite(graph, [*simplify.RULES, deep, *RULES, *long])  # A thin contraction splits before it is a sum.
