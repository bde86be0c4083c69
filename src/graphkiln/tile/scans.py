"""Lowers kernels with loop-carried dependencies: scans, counting sorts and in-order scatters."""

from graphkiln.ir import DType, Graph
from graphkiln.ir.ops.reductions import identity_of
from graphkiln.ir.ops.views import unflatten
from graphkiln.ir.symbolic import Size, ceil_divide, hint_of, minimum, product
from graphkiln.tile.elements import Elements
from graphkiln.tile.program import Apply, Constant, Index, Load, Loop, Program, Reduction, SoFar, Store, When, bounded

_PIECE = 64
_SPARSE, _MOST_RUNS = 64, 16  # elements that a unit fills for each target that it reads
_CYCLES_PER_SCATTER = 4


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


def scatter_program(body: Graph) -> Program:
    """Each unit owns a run of the result and reads all targets, so only a result that is mostly empty has several."""
    (node,), program = body.outputs, Program()
    elements = Elements(body, program)
    (values, targets), (count, width) = node.inputs, node.shape
    combiner, result = node.attrs["combiner"], elements.output_buffer(0)
    units = min(max(hint_of(node.numel) // max(_SPARSE * hint_of(targets.numel), 1), 1), _MOST_RUNS)
    length = ceil_divide(count, units)
    first = minimum(program.grid(units) * length, count)
    owned = minimum(length, count - first)
    with program.loop(owned * width, tiled=True) as position:
        program.add(Store(result, first * width + position, Constant(identity_of(combiner, node.dtype), node.dtype)))
    with program.loop(targets.numel) as step:
        target = elements.flat(targets, step)
        is_owned = Apply("sub", [target, Index(first)]).cast(DType.U64) < Index(owned, DType.U64)
        with program.inside(When(is_owned)), program.loop(width) as column:
            position = program.indirect(target, count) * width + column
            so_far = Load(result, position, after=step)
            program.add(Store(result, position, Apply(combiner, [so_far, elements.at(values, (step, column))])))
    program.cycles = _CYCLES_PER_SCATTER * values.numel
    return program
