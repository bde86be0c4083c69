"""A matrix that is stored in the order in which a CPU's contraction reads it."""

from typing import Any

from graphkiln.ir.dtypes import DType
from graphkiln.ir.graph import Kind, Node, Op, require, reshape
from graphkiln.ir.ops.maps import CAST, COPY, cast
from graphkiln.ir.ops.reductions import roles_of
from graphkiln.ir.ops.views import pad, transpose, without_reshapes
from graphkiln.ir.symbolic import Shape, Size, ceil_divide
from graphkiln.ir.types import Tensor


def _infer_panels(x: Tensor, columns: Size) -> Tensor:
    require(len(x.shape) == 5, "takes [batch, panels, words, width, group]")
    batch, _, words, _, group = x.shape
    return Tensor(x.dtype, (batch, words * group, columns))


def _panels_reference(x: Any, columns: int) -> Any:
    batch, panels, words, width, group = x.shape
    return x.transpose(0, 2, 4, 1, 3).reshape(batch, words * group, panels * width)[..., :columns]


def _panels_index(at: Shape, source: Shape, columns: Size) -> Shape:
    (batch, k, column), (width, group) = at, source[3:]
    return batch, column // width, k // group, column % width, k % group


PANELS = Op("panels", Kind.VIEW, _infer_panels, _panels_reference, source_index=_panels_index)


def packed(matrices: Node, width: int, group: int = 1) -> Node:
    """`[batch, depth, columns]`, from a copy in panels of `width` columns.

    Bytes come out as int32. A `group` of their rows, which divides the depth, is stored side by side.
    """
    batch, depth, columns = matrices.shape
    panels = ceil_divide(columns, width)
    padded = pad(matrices, (0, 0, 0), (0, 0, panels * width - columns))
    stored = COPY(transpose(reshape(padded, (batch, depth // group, group, panels, width)), [0, 3, 1, 4, 2]))
    return PANELS(cast(stored, DType.I32) if stored.dtype.is_integer else stored, columns=columns)


def stored_behind(operand: Node) -> Node | None:
    """The memory that an operand reads in order, and widens if it is integer."""
    source = without_reshapes(operand)
    if source.dtype.is_integer:
        if source.op is not CAST:
            return None
        source = without_reshapes(source.inputs[0])
    return source if source.op is COPY or source.op.kind is Kind.SOURCE else None


def panels_of(contraction: Node) -> Node | None:
    """The `PANELS` that is its second operand, unless later passes have taken the arrangement apart."""
    left, right = contraction.inputs[0], without_reshapes(contraction.inputs[1])
    if right.op is not PANELS or not stored_behind(right.inputs[0]) or not (left.dtype.is_float or stored_behind(left)):
        return None
    roles = roles_of(contraction)
    groups = roles.batch, roles.summed, roles.columns
    is_in_order = contraction.attrs["right"] == "".join(groups) and right.shape == tuple(map(roles.extent, groups))
    return right if is_in_order else None
