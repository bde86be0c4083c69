"""Tile programs in which each step depends on the one before."""

from graphkiln.codegen.elements import Elements
from graphkiln.codegen.tile import Apply, Constant, Index, Load, Loop, Program, Reduction, SoFar, Store, bounded
from graphkiln.ir import DType, Graph
from graphkiln.ir.ops.views import unflatten
from graphkiln.ir.symbolic import Size, ceil_divide, minimum, product

_PIECE = 64


def scan_program(body: Graph) -> Program:
    (node,), program = body.outputs, Program()
    elements = Elements(body, program)
    axis, combiner, result = node.attrs["axis"], node.attrs["combiner"], elements.output_buffer(0)
    length, inner = node.shape[axis], product(node.shape[axis + 1 :])
    pieces = ceil_divide(inner, _PIECE)
    outer, piece = unflatten(program.grid(product(node.shape[:axis]) * pieces), (product(node.shape[:axis]), pieces))
    steps = program.range(length)
    with program.loop(minimum(inner - piece * _PIECE, _PIECE), minimum(inner, _PIECE), tiled=inner != 1) as column:
        position = (outer * length + steps.index) * inner + bounded(piece * _PIECE + column, inner)
        element = elements.flat(node.inputs[0], position)
        # A running total has no partial sums to keep its error small.
        total = Reduction(combiner, element.cast(DType.F64) if node.dtype.is_float else element, steps, after=column)
        program.add(Loop(steps, [Store(result, position, SoFar(total).cast(node.dtype))], [total]))
    return program


def bucket_program(body: Graph) -> Program:
    """A counting sort, in which the bucket starts first serve as the counters."""
    (node,), program = body.outputs, Program()
    elements = Elements(body, program)
    count, total, result = node.attrs["count"], node.inputs[0].numel, elements.output_buffer(0)
    program.grid(1)

    def bucket_of(position: Size) -> Size:
        target = elements.flat(node.inputs[0], position).cast(DType.U64)
        return program.indirect(Apply("min", [target, Index(count, DType.U64)]).cast(DType.I64), count + 1)

    def counter(bucket: Size, step: Size) -> Load:
        return Load(result, bucket, after=step)

    with program.loop(count + 1, tiled=True) as bucket:
        program.add(Store(result, bucket, Constant(0, DType.I64)))
    with program.loop(total) as step:
        bucket = bucket_of(step)
        program.add(Store(result, bucket, counter(bucket, step) + 1))
    with program.loop(count) as step:
        program.add(Store(result, step + 1, counter(step, step) + counter(step + 1, step)))
    with program.loop(total) as step:
        bucket = bucket_of(total - 1 - step)
        place = counter(bucket, step) + -1
        program.add(Store(result, bucket, place))
        program.add(Store(result, count + 1 + program.indirect(place, total), Index(total - 1 - step)))
    return program
