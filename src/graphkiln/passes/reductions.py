"""Reshapes reductions and contractions into the forms that kernels run well.

Long reductions split into partial results by shape alone, so the order of summation never depends on threads.
"""

import itertools

from graphkiln.ir import Graph, Node, ops
from graphkiln.ir.ops.reductions import BLOCK_REDUCE, CONTRACT, REDUCE, identity_of, roles_of
from graphkiln.ir.symbolic import Size, ceil_divide, divides, hint_of, product
from graphkiln.passes import simplify
from graphkiln.passes.rewriter import Rules, rewrite

RULES = Rules()
_LONGEST_ROW = 1 << 15  # A longer row is cut up, unless there are enough rows to share among threads.
_ENOUGH_ROWS = 16
_ROW_PIECE = 4096
_LONGEST_COLUMN = 128
_DEEP = 4096
_SMALL_RESULT = 1 << 16
_THIN = 2  # A contraction with a side this short gains nothing from register tiles.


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
def reduce_without_unit_axes(node: Node) -> Node | None:
    (x,) = node.inputs
    if 1 not in x.shape:
        return None
    kept = [axis for axis, size in enumerate(x.shape) if size != 1]
    axes = [position for position, axis in enumerate(kept) if axis in node.attrs["axes"]]
    result = ops.reduce(node.attrs["combiner"], ops.reshape(x, [x.shape[axis] for axis in kept]), axes)
    if not axes and node.attrs["combiner"] == "add":
        result += 0  # A sum starts from +0.0.
    return ops.reshape(result, node.shape)


@RULES.on(REDUCE)
def reduce_one_run_at_a_time(node: Node) -> Node | None:
    reduced = [axes for is_reduced, axes in _runs(node) if is_reduced]
    return _in_two_steps(node, reduced[-1]) if len(reduced) > 1 else None


@RULES.on(REDUCE)
def split_long_rows(node: Node) -> Node | None:
    (x,) = node.inputs
    is_reduced, axes = _runs(node)[-1]
    length = _extent(x, axes)
    if not is_reduced or hint_of(length) <= _LONGEST_ROW or hint_of(node.numel) >= _ENOUGH_ROWS:
        return None
    if len(axes) > 1 and hint_of(_extent(x, axes[1:])) >= 64:
        return _in_two_steps(node, axes[1:])
    combiner, pieces = node.attrs["combiner"], ceil_divide(length, _ROW_PIECE)
    rows = ops.reshape(x, (node.numel, length))
    padded = ops.pad(rows, (0, 0), (0, pieces * _ROW_PIECE - length), identity_of(combiner, x.dtype))
    partial = ops.reduce(combiner, ops.reshape(padded, (node.numel, pieces, _ROW_PIECE)), [2])
    return ops.reshape(ops.reduce(combiner, partial, [1]), node.shape)


@RULES.on(REDUCE)
def split_long_columns(node: Node) -> Node | None:
    (x,) = node.inputs
    match _runs(node):
        case [(True, axes), (False, _)] if hint_of(rows := _extent(x, axes)) > _LONGEST_COLUMN:
            combiner, block = node.attrs["combiner"], 32 if hint_of(rows) <= 32 * _LONGEST_COLUMN else 128
            partial = BLOCK_REDUCE(ops.reshape(x, (rows, node.numel)), combiner=combiner, block=block)
            return ops.reshape(ops.reduce(combiner, partial, [0]), node.shape)
    return None


@RULES.on(CONTRACT)
def thin_contraction_to_reduction(node: Node) -> Node | None:
    a, b = node.inputs
    left, right, result = (node.attrs[side] for side in ("left", "right", "result"))
    roles = roles_of(node)
    sizes, extents = roles.sizes, map(roles.extent, (roles.rows, roles.columns, roles.summed))
    is_thin = any(isinstance(extent, int) and extent <= _THIN for extent in extents)
    fastest = next((letter for letter in reversed(result) if sizes[letter] != 1), "")
    if node.dtype.is_float and not is_thin and fastest not in roles.batch:
        return None
    # The larger operand is read in its own order.
    larger, smaller = (left, right) if hint_of(a.numel) >= hint_of(b.numel) else (right, left)
    extra = [letter for letter in smaller if letter not in larger]
    at_end = fastest in extra and hint_of(sizes[fastest]) > 4 * _THIN
    letters = [*larger, *extra] if at_end else [*extra, *larger]

    def spread(x: Node, own: str) -> Node:
        ordered = ops.transpose(x, [own.index(letter) for letter in letters if letter in own])
        return ops.reshape(ordered, [sizes[letter] if letter in own else 1 for letter in letters])

    summed = [axis for axis, letter in enumerate(letters) if letter not in result]
    total = ops.reduce("add", spread(a, left) * spread(b, right), summed)
    kept = [letter for letter in letters if letter in result]
    return ops.transpose(total, [kept.index(letter) for letter in result])


@RULES.on(CONTRACT)
def split_deep_contraction(node: Node) -> Node | None:
    """A small result from a long sum, such as a convolution's weight gradient, has too few blocks for all threads."""
    roles = roles_of(node)
    rows, columns, depth = (hint_of(roles.extent(each)) for each in (roles.rows, roles.columns, roles.summed))
    if "+" in roles.sizes or depth < _DEEP or rows * columns > _SMALL_RESULT or depth < 4 * max(rows, columns):
        return None
    letter = next(each for each in roles.summed if roles.sizes[each] != 1)
    if not (parts := next((each for each in (8, 4, 2) if divides(each, roles.sizes[letter])), 0)):
        return None
    operands, attrs = [], {"result": "+" + node.attrs["result"]}
    for x, side in zip(node.inputs, ("left", "right"), strict=True):
        axis = node.attrs[side].index(letter)
        operands.append(ops.reshape(x, (*x.shape[:axis], parts, x.shape[axis] // parts, *x.shape[axis + 1 :])))
        attrs[side] = node.attrs[side].replace(letter, "+" + letter)
    return ops.reduce("add", CONTRACT(*operands, **attrs), [0])


def shape_reductions(graph: Graph) -> Graph:
    return rewrite(graph, [*simplify.RULES, *RULES])
