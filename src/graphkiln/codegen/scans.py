"""Tile programs in which each step depends on the one before."""

from graphkiln.codegen.elements import Elements
from graphkiln.codegen.tile import Apply, Constant, Index, Load, Program, Store
from graphkiln.ir import DType, Graph
from graphkiln.ir.ops.reductions import identity_of
from graphkiln.ir.symbolic import Size, product


def scan_program(body: Graph) -> Program:
    (node,), program = body.outputs, Program()
    elements = Elements(body, program)
    axis, combiner, result = node.attrs["axis"], node.attrs["combiner"], elements.output_buffer(0)
    length, inner = node.shape[axis], product(node.shape[axis + 1 :])
    outer = program.grid(product(node.shape[:axis]))
    with program.loop(length) as step, program.loop(inner, tiled=inner != 1) as column:
        position = (outer * length + step) * inner + column
        started = Index(0) < Index(step)
        fresh = Constant(identity_of(combiner, node.dtype), node.dtype)
        so_far = started.select(Load(result, position - inner, started), fresh)
        program.add(Store(result, position, Apply(combiner, [so_far, elements.flat(node.inputs[0], position)])))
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
