"""Gives contractions of quantised operands to the CPU's integer dot instructions."""

from typing import NamedTuple

from graphkiln.backends.cpu.passes.packing import Formats, is_wide
from graphkiln.ir import DType, Graph, Node, ops
from graphkiln.ir.library.quantized import rebased
from graphkiln.ir.ops.maps import CAST, COPY, SUB
from graphkiln.ir.ops.packed import packed
from graphkiln.ir.ops.quantized import DEQUANTIZE, NIBBLES
from graphkiln.ir.ops.reductions import CONTRACT, roles_of
from graphkiln.ir.ops.views import REMAP, axis_symbol, transpose_by_letters, without_broadcast
from graphkiln.ir.symbolic import of_atom, symbols_of
from graphkiln.passes.weights.constants import constant_nodes

_SHORTEST_BLOCK = 16  # terms, which every microkernel takes in whole unrolled steps


def _converted(values: Node, dtype: DType) -> tuple[Node, int]:
    """Bytes in the type that a microkernel reads, and what that has added to each."""
    if dtype.itemsize > 1:
        return ops.cast(values, dtype), 0
    return rebased(values, dtype), int(dtype.lowest) - int(values.dtype.lowest)


class _Centred(NamedTuple):
    """`values - zero`, for bytes and an int32 zero that is the same all along the sum."""

    values: Node
    zero: Node
    term: str

    @staticmethod
    def of(operand: Node, term: str, summed: str) -> "_Centred | None":
        wide, zero = operand.inputs if operand.op is SUB else (operand, ops.constant(0, operand.dtype))
        zero = without_broadcast(zero)
        is_steady = all(size == 1 for letter, size in zip(term, zero.shape, strict=False) if letter in summed)
        if wide.op is not CAST or wide.inputs[0].dtype not in (DType.U8, DType.I8) or not is_steady:
            return None
        return _Centred(wide.inputs[0], zero, term) if wide.shape == operand.shape else None

    def converted(self, dtype: DType) -> "_Centred":
        values, shift = _converted(self.values, dtype)
        return _Centred(values, self.zero + shift, self.term)

    def in_result(self, x: Node, result: str) -> Node:
        """Sums `x`, which has this operand's axes, and lays the other axes out as the result's."""
        if not x.rank:
            return x
        kept = [letter for letter in self.term if letter in result]
        sums = ops.reduce("add", x, [axis for axis, letter in enumerate(self.term) if letter not in result])
        ordered = transpose_by_letters(sums, kept, result)
        return ops.reshape(ordered, [sums.shape[kept.index(letter)] if letter in kept else 1 for letter in result])


def narrow_integer_products(graph: Graph, formats: Formats) -> Graph:
    """Multiplies 8-bit operands as they are, and corrects for their zero points afterwards."""

    def rewrite(node: Node, inputs: list[Node]) -> Node | None:
        if node.op is not CONTRACT or node.dtype is not DType.I32 or not is_wide(node, roles := roles_of(node)):
            return None
        terms, result = (node.attrs["left"], node.attrs["right"]), node.attrs["result"]
        operands = [_Centred.of(x, term, roles.summed) for x, term in zip(inputs, terms, strict=True)]
        left, right = operands if roles.columns[0] in terms[1] else operands[::-1]
        if not left or not right:
            return None
        a, b = left.converted(formats(DType.U8, DType.I8, DType.I32).left), right.converted(DType.I8)
        total = CONTRACT(a.values, b.values, left=a.term, right=b.term, result=result, dtype=DType.I32)
        a_sums = a.in_result(ops.cast(a.values, DType.I32), result)
        b_sums = b.in_result(ops.cast(b.values, DType.I32) - b.zero, result)
        return total - a_sums * b.in_result(b.zero, result) - a.in_result(a.zero, result) * b_sums

    has_any = any(node.op is CONTRACT and node.dtype is DType.I32 for node in graph.nodes)
    return graph.rewritten(rewrite) if has_any else graph


def _with_rows_first(x: Node) -> Node:
    """Some rows of dequantised codes, as a chunk loop takes them, are those rows of the codes, dequantised."""
    if x.op is not REMAP or (whole := x.inputs[0]).op is not DEQUANTIZE or (x.rank, whole.rank) != (2, 2):
        return x
    rows, columns = x.attrs["index"]
    if x.shape[1] != whole.shape[1] or columns != of_atom(axis_symbol(1)) or axis_symbol(1) in symbols_of(rows):
        return x
    parts = (REMAP(part, shape=(x.shape[0], part.shape[1]), index=(rows, columns)) for part in whole.inputs)
    return DEQUANTIZE(*parts, **whole.attrs)


def _is_block_product(node: Node) -> bool:
    """Rows of signed codes, times rows of codes in blocks of the same length."""
    operands = list(map(_with_rows_first, node.inputs)) if node.op is CONTRACT else []
    if not operands or any(x.op is not DEQUANTIZE or x.rank != 2 for x in operands):
        return False
    (a, b), (left, right, result) = operands, (node.attrs[side] for side in ("left", "right", "result"))
    are_blocks_alike = a.attrs["block"] == b.attrs["block"] and a.attrs["block"] % _SHORTEST_BLOCK == 0
    is_plain = a.attrs["zero"] == 0 and a.inputs[0].dtype is DType.I8 and a.inputs[1].dtype is DType.F32
    return are_blocks_alike and is_plain and result == left[0] + right[0] and is_wide(node, roles_of(node))


def scale_by_blocks(graph: Graph, formats: Formats) -> Graph:
    """Sums each block of a product of block-quantised operands in integers, and scales it once."""

    def rewrite(node: Node, inputs: list[Node]) -> Node | None:
        if not _is_block_product(node) or not literals.isdisjoint(node.inputs):
            return None
        inputs = list(map(_with_rows_first, inputs))
        ((a, a_scales), (b, b_scales)), block = (x.inputs for x in inputs), inputs[1].attrs["block"]
        # Where the instruction needs an unsigned operand, it is the weights: that correction is one number a block.
        if (read := formats(DType.I8, DType.U8, DType.I32, scaled=True)).group == 1:
            read = formats(DType.I8, DType.I8, DType.I32, scaled=True)
        nibbles = b.op is NIBBLES
        b, shift = (b, 0) if nibbles else _converted(b, read.right)

        def panels(rows: Node, group: int = 1, nibbles: bool = False) -> Node:
            matrix = ops.transpose(rows, [1, 0])
            return ops.reshape(
                packed(ops.reshape(matrix, (1, *matrix.shape)), read.columns, group, nibbles), matrix.shape
            )

        operands = [COPY(ops.cast(a, read.left)), panels(b, read.group, nibbles), COPY(a_scales), panels(b_scales)]
        if zero := inputs[1].attrs["zero"] + shift:
            blocks = ops.reshape(ops.cast(a, DType.I32), (*a_scales.shape, block))
            operands.append(COPY(ops.reduce("add", blocks, [2]) * -zero))
        return CONTRACT(*operands, left="mk", right="kn", result="mn", dtype=DType.F32, block=block)

    if not any(map(_is_block_product, graph.nodes)):
        return graph
    literals = constant_nodes(graph, ())  # Folding would leave no memory to read their scales from.
    return graph.rewritten(rewrite)
