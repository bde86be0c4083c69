"""Pre-packed matrices: a GEMM operand stored in the panels that a CPU's microkernel reads."""

from typing import Any

from graphkiln.ir.graph import Kind, Node, Op, require, reshape
from graphkiln.ir.ops.maps import COPY
from graphkiln.ir.ops.quantized import NIBBLES
from graphkiln.ir.ops.reductions import roles_of
from graphkiln.ir.ops.views import narrow, pad, transpose, without_reshapes
from graphkiln.ir.symbolic import Shape, Size, ceil_divide
from graphkiln.ir.types import Tensor


def _infer_panels(x: Tensor, depth: Size, columns: Size) -> Tensor:
    require(len(x.shape) == 5, "takes [batch, panels, words, width, group]")
    return Tensor(x.dtype, (x.shape[0], depth, columns))


def _panels_reference(x: Any, depth: int, columns: int) -> Any:
    batch, panels, words, width, group = x.shape
    return x.transpose(0, 2, 4, 1, 3).reshape(batch, words * group, panels * width)[:, :depth, :columns]


def _panels_index(at: Shape, source: Shape, depth: Size, columns: Size) -> Shape:
    (batch, k, column), (width, group) = at, source[3:]
    return batch, column // width, k // group, column % width, k % group


PANELS = Op("panels", Kind.VIEW, _infer_panels, _panels_reference, source_index=_panels_index)


def packed(matrices: Node, width: int, group: int = 1, nibbles: bool = False) -> Node:
    """`[batch, depth, columns]`, from a copy in panels of `width` columns, with a `group` of rows side by side.

    With `nibbles`, the numbers are below 16, and each two words share their bytes.
    """
    batch, depth, columns = matrices.shape
    panels, words = ceil_divide(columns, width), ceil_divide(depth, group)
    padded = pad(matrices, (0, 0, 0), (0, words * group - depth, panels * width - columns))
    stored = transpose(reshape(padded, (batch, words, group, panels, width)), [0, 3, 1, 4, 2])
    if nibbles:
        low, high = (narrow(stored, 2, first, words // 2, 2) for first in (0, 1))
        stored = NIBBLES(COPY(low + high * 16), axis=2)
    else:
        stored = COPY(stored)
    return PANELS(stored, depth=depth, columns=columns)


def panel_memory(panels: Node) -> Node:
    """`[batch, panels, words, width, group]` as it is stored."""
    return panels.inputs[0].inputs[0] if panels.inputs[0].op is NIBBLES else panels.inputs[0]


def panels_of(contraction: Node) -> Node | None:
    """The `PANELS` that is its second operand, unless later passes have taken the arrangement apart."""
    right = without_reshapes(contraction.inputs[1])
    if right.op is not PANELS:
        return None
    if (stored := without_reshapes(panel_memory(right))).op is not COPY and stored.op.kind is not Kind.SOURCE:
        return None
    roles = roles_of(contraction)
    groups = roles.batch, roles.summed, roles.columns
    is_in_order = contraction.attrs["right"] == "".join(groups) and right.shape == tuple(map(roles.extent, groups))
    return right if is_in_order else None
