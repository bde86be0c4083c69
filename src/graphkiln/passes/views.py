"""Composes views, and folds transposes into the reductions and contractions that read them."""

from graphkiln.ir import Node, ops
from graphkiln.ir.ops.maps import CAST
from graphkiln.ir.ops.reductions import CONTRACT, REDUCE, roles_of
from graphkiln.ir.ops.views import (
    BROADCAST,
    CONCAT,
    PLACE,
    REMAP,
    RESHAPE,
    TRANSPOSE,
    axis_symbol,
    flatten,
    source_index,
    with_axis,
)
from graphkiln.ir.symbolic import Shape, Symbol, at_most, atoms_of, of_atom, substitute, terms_of
from graphkiln.passes.rewriter import Rules

RULES = Rules()


@RULES.on(RESHAPE)
def merge_reshapes(node: Node) -> Node | None:
    (source,) = node.inputs
    return ops.reshape(source.inputs[0], node.shape) if source.op is RESHAPE else None


@RULES.on(RESHAPE)
def cast_between_reshapes(node: Node) -> Node | None:
    (cast,) = node.inputs
    if cast.op is not CAST or cast.inputs[0].op is not RESHAPE or cast.inputs[0].inputs[0].shape != node.shape:
        return None
    return ops.cast(cast.inputs[0].inputs[0], node.dtype)


@RULES.on(BROADCAST)
def merge_broadcasts(node: Node) -> Node | None:
    (source,) = node.inputs
    return ops.broadcast(source.inputs[0], node.shape) if source.op is BROADCAST else None


@RULES.on(TRANSPOSE)
def merge_transposes(node: Node) -> Node | None:
    (source,) = node.inputs
    order = node.attrs["order"]
    if source.op is TRANSPOSE:
        return ops.transpose(source.inputs[0], [source.attrs["order"][axis] for axis in order])
    if source.op is BROADCAST:
        return ops.broadcast(ops.transpose(source.inputs[0], order), node.shape)
    return None


@RULES.on(TRANSPOSE)
def transpose_of_singleton_axes(node: Node) -> Node | None:
    (source,) = node.inputs
    moved = [axis for axis in node.attrs["order"] if source.shape[axis] != 1]
    return ops.reshape(source, node.shape) if moved == sorted(moved) else None


@RULES.on(REMAP)
def merge_remaps(node: Node) -> Node | None:
    (source,) = node.inputs
    if source.op is not REMAP:
        return None
    return ops.remap(source.inputs[0], node.shape, lambda *at: source_index(source, source_index(node, at)))


def _bounded_index(shape: Shape) -> Shape:
    return tuple(0 if size == 1 else of_atom(Symbol(f"i{axis}", limit=size)) for axis, size in enumerate(shape))


@RULES.on(REMAP)
def remap_that_moves_nothing(node: Node) -> Node | None:
    (source,) = node.inputs
    if node.numel != source.numel:
        return None
    at = _bounded_index(node.shape)
    unmoved = flatten(source_index(node, at), source.shape) == flatten(at, node.shape)
    return ops.reshape(source, node.shape) if unmoved else None


def as_transpose(view: Node) -> Node | None:
    """The same values as a transpose of a reshape, if a remap of constant shape only permutes axes."""
    (source,), at = view.inputs, _bounded_index(view.shape)
    if not isinstance(view.numel, int) or view.numel != source.numel:
        return None
    position = flatten(source_index(view, at), source.shape)
    strides = dict(terms_of(position))
    order = sorted(range(view.rank), key=lambda axis: -strides.get(tuple(atoms_of(at[axis])), 0))
    shape = tuple(view.shape[axis] for axis in order)
    if position != flatten(tuple(at[axis] for axis in order), shape):
        return None
    return ops.transpose(ops.reshape(source, shape), ops.inverse_order(order))


@RULES.on(REMAP)
def slice_of_one_part(node: Node) -> Node | None:
    (whole,) = node.inputs
    if whole.op is not CONCAT:
        return None
    axis, index = whole.attrs["axis"], node.attrs["index"]
    bounded = {axis_symbol(number): at for number, at in enumerate(_bounded_index(node.shape))}
    start = 0 * whole.shape[axis]
    for part in whole.inputs:
        within = substitute(index[axis], bounded) - start
        if at_most(0, within) and at_most(within, part.shape[axis] - 1):
            return REMAP(part, shape=node.shape, index=with_axis(index, axis, index[axis] - start))
        start += part.shape[axis]
    return None


@RULES.on(CONCAT)
def concat_without_empty_parts(node: Node) -> Node | None:
    parts = [part for part in node.inputs if part.numel != 0]
    return ops.concat(parts, node.attrs["axis"]) if 0 < len(parts) < len(node.inputs) else None


@RULES.on(PLACE)
def place_all_or_nothing(node: Node) -> Node | None:
    base, x = node.inputs
    covers = x.shape == base.shape and set(node.attrs["starts"]) <= {0} and set(node.attrs["steps"]) <= {1}
    return x if covers else base if x.numel == 0 else None


@RULES.on(REDUCE)
def reduce_before_transpose(node: Node) -> Node | None:
    (source,) = node.inputs
    if source.op is not TRANSPOSE:
        return None
    order, axes = source.attrs["order"], node.attrs["axes"]
    kept = [axis for position, axis in enumerate(order) if position not in axes]
    reduced = ops.reduce(node.attrs["combiner"], source.inputs[0], [order[axis] for axis in axes])
    return ops.transpose(reduced, [sorted(kept).index(axis) for axis in kept])


@RULES.on(CONTRACT)
def contract_with_one_matrix(node: Node) -> Node | None:
    """A matrix that is only repeated for a batch, as `linear` gives a strided input, is read once for all its rows."""
    batch = roles_of(node).batch
    for position, side in enumerate(("left", "right")):
        operand, term = node.inputs[position], node.attrs[side]
        if batch and operand.op is BROADCAST and operand.rank == len(batch) + 2:
            kept = {letter: size for letter, size in zip(term, operand.shape, strict=True) if letter not in batch}
            if operand.inputs[0].shape == tuple(kept.get(letter, 1) for letter in term):
                operands = list(node.inputs)
                operands[position] = ops.reshape(operand.inputs[0], tuple(kept.values()))
                return CONTRACT(*operands, **{**node.attrs, side: "".join(kept)})
    return None


@RULES.on(CONTRACT)
def contract_through_transposes(node: Node) -> Node | None:
    if all(operand.op is not TRANSPOSE for operand in node.inputs):
        return None
    operands, attrs = list(node.inputs), dict(node.attrs)
    for position, side in enumerate(("left", "right")):
        if (operand := operands[position]).op is TRANSPOSE:
            attrs[side] = "".join(attrs[side][axis] for axis in ops.inverse_order(operand.attrs["order"]))
            operands[position] = operand.inputs[0]
    return CONTRACT(*operands, **attrs)
