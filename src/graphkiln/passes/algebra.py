"""Algebraic simplification of elementwise ops. Each rule is exact, also for NaN, infinity and signed zero."""

import math

import numpy as np

from graphkiln.ir import DType, Kind, Node, ops
from graphkiln.ir.ops.effects import CHECK
from graphkiln.ir.ops.maps import ADD, AND, CAST, DIV, MUL, NEG, NOT, OR, SELECT, SUB
from graphkiln.ir.ops.sources import CONSTANT, RANDOM
from graphkiln.ir.ops.views import BROADCAST, RESHAPE
from graphkiln.passes.folding import constant_of
from graphkiln.passes.rewriter import Rules

RULES = Rules()


def _is(node: Node, number: float) -> bool:
    value = constant_of(node)
    if value is None or value != number:
        return False
    return not node.dtype.is_float or math.copysign(1, value) == math.copysign(1, number)


def _smallest_source(operand: Node) -> Node:
    """The smallest tensor that broadcasts to this one."""
    if operand.op is CONSTANT and operand.shape:
        return ops.constant(operand.attrs["value"], operand.dtype)
    if operand.op is not BROADCAST:
        return operand
    (source,) = operand.inputs
    if source.numel == 1:
        return ops.reshape(source.inputs[0] if source.op is RESHAPE else source, ())
    return source


@RULES.on(Kind.MAP)
def compute_before_broadcast(node: Node) -> Node | None:
    if node.op is RANDOM or not any(operand.op in (CONSTANT, BROADCAST) and operand.shape for operand in node.inputs):
        return None
    operands = [_smallest_source(operand) for operand in node.inputs]
    shape = ops.broadcast_shapes(*(operand.shape for operand in operands))
    if node.op is CHECK:
        # A symbolic size may be zero, and then nothing is checked.
        known = isinstance(node.inputs[0].numel, int)
        return CHECK(*operands, **node.attrs) if known else None
    if shape == node.shape and all(new.rank == old.rank for new, old in zip(operands, node.inputs, strict=True)):
        return None
    smaller = node.op(*(ops.broadcast(x, shape) if x.rank else x for x in operands), **node.attrs)
    return ops.broadcast(smaller, node.shape)


@RULES.on(ADD, SUB, MUL, DIV, AND, OR)
def neutral_operand(node: Node) -> Node | None:
    left, right = node.inputs
    neutral = {ADD: -0.0, SUB: 0.0, MUL: 1, DIV: 1, OR: 0, AND: node.dtype.scalar(-1)}[node.op]
    if _is(right, neutral):
        return ops.broadcast(left, node.shape)
    if node.op not in (SUB, DIV) and _is(left, neutral):
        return ops.broadcast(right, node.shape)
    return None


@RULES.on(MUL, AND)
def integer_times_zero(node: Node) -> Node | None:
    if not node.dtype.is_float and any(_is(operand, 0) for operand in node.inputs):
        return ops.constant(0, node.dtype, node.shape)
    return None


@RULES.on(DIV)
def divide_by_power_of_two(node: Node) -> Node | None:
    divisor = constant_of(node.inputs[1])
    if divisor is None or not node.dtype.is_float or node.inputs[1].rank:
        return None
    exact = abs(math.frexp(divisor)[0]) == 0.5 and node.dtype.scalar(1 / divisor) * divisor == 1
    return node.inputs[0] * (1 / divisor) if exact else None


@RULES.on(NEG, NOT)
def double_negation(node: Node) -> Node | None:
    (operand,) = node.inputs
    return operand.inputs[0] if operand.op is node.op else None


@RULES.on(SELECT)
def decided_select(node: Node) -> Node | None:
    condition, if_true, if_false = node.inputs
    if condition.op is CONSTANT or if_true is if_false:
        return ops.broadcast(if_true if constant_of(condition) else if_false, node.shape)
    return SELECT(condition.inputs[0], if_false, if_true) if condition.op is NOT else None


def _holds_exactly(narrow: DType, wide: DType) -> bool:
    if narrow.is_half or wide.is_half:
        return narrow is DType.BOOL or wide in (DType.F32, DType.F64)
    return np.can_cast(narrow.numpy, wide.numpy) and (narrow.bits < 64 or narrow is wide)


@RULES.on(CAST)
def cast_through_exact_type(node: Node) -> Node | None:
    (middle,) = node.inputs
    if middle.op is not CAST:
        return None
    (source,) = middle.inputs
    # An integer that passes through a float no longer wraps on its way to a narrower integer.
    same_family = source.dtype.is_float == middle.dtype.is_float or source.dtype is DType.BOOL
    return ops.cast(source, node.dtype) if same_family and _holds_exactly(source.dtype, middle.dtype) else None
