"""Random cases of ONNX's elementwise ops, reductions, views, gathers and scatters."""

import math

import numpy as np
from onnx import helper
from onnx_cases import ANY, FLOATS, NUMBERS, SIGNED, UNSIGNED, Input, element_type, generates, ints

FAR = np.iinfo(np.int64).max


@generates("Abs Neg Floor Ceil Round Sign Relu IsNaN Identity Sqrt Reciprocal")
def exact_unary(case):
    case.is_exact = case.kind not in ("Sqrt", "Reciprocal")
    dtypes = NUMBERS if case.kind in ("Abs", "Neg", "Sign", "Relu", "Identity") else FLOATS
    shape, dtype = case.shape(0, may_be_empty=True), case.pick(dtypes)
    # ONNX Runtime's sign of NaN is NaN, except in float16.
    case.node(case.data(shape, dtype, special=(case.kind, dtype) != ("Sign", "float16")))


@generates("Exp Log Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Sigmoid Softplus Softsign")
@generates("HardSwish Mish", since=18)
def smooth_unary(case):
    case.node(case.data(case.shape(0), case.pick(FLOATS), special=True))


@generates("Elu Selu LeakyRelu ThresholdedRelu HardSigmoid Shrink Celu", since=12)
@generates("Swish", since=24)
def activation(case):
    names = {"Selu": "alpha gamma", "HardSigmoid": "alpha beta", "Shrink": "bias lambd"}.get(case.kind, "alpha")
    attributes = {name: case.maybe(case.pick([0.1, 0.5, 1.5, 2.5])) for name in names.split()}
    case.node(case.data(case.shape(0), case.pick(FLOATS), special=True), **attributes)


@generates("Gelu", since=20)
def gelu(case):
    case.node(case.data(case.shape(), case.pick(FLOATS)), approximate=case.maybe(case.pick(["none", "tanh"])))


@generates("IsInf")
def is_infinite(case):
    x = case.data(case.shape(), case.pick(FLOATS), special=True)
    case.node(x, detect_negative=case.flag(), detect_positive=case.flag())


def operands(case, dtype, count=2, **options):
    shape = case.shape(0, may_be_empty=True)
    return [case.data(case.broadcastable(shape), dtype, **options) for _ in range(count)]


@generates("Add Sub Mul Equal Less Greater LessOrEqual GreaterOrEqual", since=12)
def binary(case):
    case.is_exact = True
    x, y = operands(case, case.pick(NUMBERS), special=True)
    case.node(x, y.array if case.chance(0.3) else y)


@generates("And Or Xor Not")
@generates("BitwiseAnd BitwiseOr BitwiseXor BitwiseNot", since=18)
def logical(case):
    dtype = case.pick(SIGNED + UNSIGNED) if "Bitwise" in case.kind else "bool"
    case.node(*operands(case, dtype, 1 if "Not" in case.kind else 2, special=True))


@generates("Div Mod")
def division(case):
    case.is_exact = True
    x, y = operands(case, dtype := case.pick(NUMBERS), special=True)
    if "int" in dtype:  # ONNX Runtime traps on the lowest integer over -1.
        y.array[(y.array == 0) | (y.array == -1)] = 3
    fmod = None if case.kind == "Div" else case.flag() if "int" in dtype else 1
    case.node(x, y.array if case.chance(0.3) else y, fmod=fmod)


@generates("Pow", since=12)
def power(case):
    dtypes = [*FLOATS, "int32", "int64"]
    base, exponent = case.pick(dtypes), case.pick(dtypes)
    shape = case.shape(0)
    x = case.data(shape, base, special="float" in base, spread=1)
    choices = [0, 1, 2, 3, 4, 5] + [-1, -2, 0.5, -0.5, 1.5] * ("float" in base)
    powers = case.numpy.choice(choices, case.pick([[], [1], case.broadcastable(shape)]))
    case.node(x, case.either(np.asarray(powers).astype(exponent)))


@generates("BitShift")
def shift(case):
    x, y = operands(case, case.pick(UNSIGNED), special=True)
    y.array = np.asarray(y.array % (8 * y.array.itemsize))
    case.node(x, y, direction=case.pick(["LEFT", "RIGHT"]))


@generates("Max Min Sum Mean")
def variadic(case):
    dtype = case.pick(NUMBERS if case.kind in ("Max", "Min") else FLOATS)
    case.node(*operands(case, dtype, case.between(1, 4), special=True))


@generates("Where")
def where(case):
    condition, x, y = operands(case, case.pick(ANY), 3, special=True)
    case.node(case.data(condition.array.shape, "bool"), x, y)


@generates("PRelu")
def parametric_relu(case):
    shape, dtype = case.shape(), case.pick([*FLOATS, "int32"])
    case.node(case.data(shape, dtype, special=True), case.either(case.values(case.broadcastable(shape), dtype)))


@generates("Clip")
def clip(case):
    case.is_exact, dtype = True, case.pick(NUMBERS)
    bounds = [case.maybe(case.either(case.values([], dtype))) for _ in range(2)]
    # ONNX Runtime clips float16 as float32, whose default bounds then overflow.
    case.node(case.data(case.shape(0), dtype, special=dtype != "float16"), *bounds)


@generates("Cast")
@generates("CastLike", since=15)
def cast(case):
    """A float that an integer cannot hold has no defined result."""
    case.is_exact, source, target = True, case.pick(ANY), case.pick(ANY)
    x = case.values(case.shape(0), source, special="float" not in source or "int" not in target, spread=9)
    x = Input(abs(x) if "float" in source and "uint" in target else x)
    if case.kind == "Cast":
        case.node(x, to=element_type(target))
    else:
        case.node(x, np.zeros(1, target))


@generates("ReduceSum ReduceMean ReduceProd ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceSumSquare")
@generates("ReduceLogSum ReduceLogSumExp")
def reduction(case):
    is_extreme = case.kind in ("ReduceMax", "ReduceMin")
    dtype = case.pick(ANY if is_extreme else FLOATS if "Log" in case.kind else [*FLOATS, "int32", "int64"])
    shape = case.shape(may_be_empty=True)
    x = case.data(shape, dtype, special=is_extreme or "float" in dtype, spread=1)
    if case.kind == "ReduceMean" and dtype == "int32":
        x.array *= 2**28
    if is_extreme or case.kind == "ReduceLogSumExp":  # Whether ONNX Runtime's maximum sees a NaN depends on its place.
        x.array[x.array != x.array] = 0
    axes = case.maybe(case.axes(len(shape)))
    if case.opset < (13 if case.kind == "ReduceSum" else 18):
        case.node(x, axes=axes, keepdims=case.flag())
    else:
        case.node(x, axes and ints(axes), keepdims=case.flag(), noop_with_empty_axes=case.flag())


@generates("ArgMax ArgMin")
def extreme_position(case):
    x = case.values(shape := case.shape(), case.pick(NUMBERS)).round()
    case.node(Input(x), axis=case.maybe(case.axis(shape)), keepdims=case.flag(), select_last_index=case.flag(12))


@generates("CumSum")
def running_sum(case):
    x = case.data(shape := case.shape(may_be_empty=True), case.pick([*FLOATS, "int32", "int64"]))
    case.node(x, np.array(case.axis(shape), case.pick(["int32", "int64"])), exclusive=case.flag(), reverse=case.flag())


@generates("TopK")
def top(case):
    case.is_exact, shape = True, case.shape()
    x, axis = case.values(shape, case.pick([*FLOATS, "int32", "int64"])).round(), case.axis(shape)
    case.node(Input(x), case.either(ints([case.between(0, shape[axis])])), axis=axis, largest=case.flag(), outputs=2)


@generates("Unique")
def unique(case):
    x = case.numpy.integers(-1, 2, shape := case.shape(1, 3)).astype(case.pick(["float32", "int64", "int8"]))
    case.node(Input(x), axis=case.maybe(case.axis(shape)), sorted=case.flag(), outputs=4)


@generates("NonZero")
def nonzero(case):
    case.node(case.data(case.shape(may_be_empty=True), case.pick(["bool", "float32", "int64"]), special=True, spread=1))


@generates("Compress")
def compress(case):
    axis = case.maybe(case.axis(shape := case.shape()))
    length = case.between(1, math.prod(shape) if axis is None else shape[axis])
    case.node(case.data(shape, case.pick(ANY)), case.data([length], "bool"), axis=axis)


def moved(case, shape):
    """The operand of an op that only moves elements."""
    case.is_exact = True
    return case.data(shape, case.pick(ANY), special=True)


@generates("Reshape")
def reshape(case):
    shape = case.shape(may_be_empty=True)
    cut = case.between(0, len(shape))
    target = [*(case.pick([0, size]) for size in shape[:cut]), *case.pick([[-1], [1, -1], shape[cut:][::-1]])]
    case.node(moved(case, shape), case.either(ints(target)), allowzero=case.maybe(0, 14))


@generates("Flatten")
def flatten(case):
    shape = case.shape(may_be_empty=True)
    case.node(moved(case, shape), axis=case.maybe(case.between(-len(shape), len(shape))))


@generates("Squeeze Unsqueeze")
def squeeze(case):
    shape = case.shape(2)
    axes = case.axes(len(shape))
    for axis in axes:
        shape[axis] = 1 if case.kind == "Squeeze" else None
    x, axes = moved(case, list(filter(None, shape))), case.maybe(axes) if case.kind == "Squeeze" else axes
    case.node(x, axes=axes) if case.opset < 13 else case.node(x, axes and ints(axes))


@generates("Transpose")
def transpose(case):
    shape = case.shape(1, 5, may_be_empty=True)
    case.node(moved(case, shape), perm=case.maybe(case.random.sample(range(len(shape)), len(shape))))


@generates("Expand")
def expand(case):
    shape = case.shape(may_be_empty=True)
    case.node(moved(case, case.broadcastable(shape)), case.either(ints(case.broadcastable(shape))))


@generates("Tile")
def tile(case):
    shape = case.shape(1, 3)
    case.node(moved(case, shape), case.either(ints([case.pick([0, 1, 1, 2, 2, 3]) for _ in shape])))


@generates("Concat")
def concatenate(case):
    shape, dtype, parts = case.shape(), case.pick(ANY), []
    axis = case.axis(shape)
    for _ in range(case.between(1, 4)):
        shape[axis] = case.pick([0, 1, 2, 5, 17])
        parts.append(case.data(shape, dtype))
    case.node(*parts, axis=axis)


@generates("Split")
def split(case):
    shape, lengths = case.shape(), [case.pick([0, 1, 2, 5]) for _ in range(case.between(1, 4))]
    axis, count = case.axis(shape), len(lengths)
    if case.chance():
        shape[axis] = 3 * count - (case.opset >= 18 and case.between(0, 1))
        case.node(moved(case, shape), axis=axis, outputs=count, num_outputs=count if case.opset >= 18 else None)
        return
    shape[axis] = sum(lengths)
    if case.opset < 13:
        case.node(moved(case, shape), axis=axis, outputs=count, split=lengths)
    else:
        case.node(moved(case, shape), case.either(ints(lengths)), axis=axis, outputs=count)


@generates("Slice")
def slices(case):
    shape = case.shape(may_be_empty=True)
    axes, bounds = case.axes(len(shape)), [0, 1, 2, 3, 6, 99, -1, -2, -3, -6, -99, -FAR, -FAR - 1]
    steps = [case.pick([1, 1, 2, 3, -1, -2, 40]) for _ in axes]
    starts = [case.pick([*bounds, FAR]) for _ in axes]
    # Going backwards, ONNX Runtime takes the largest integer for the far end. The specification clamps it.
    ends = [case.pick(bounds + [FAR] * 3 * (step > 0)) for step in steps]
    case.node(moved(case, shape), case.either(ints(starts)), case.either(ints(ends)), ints(axes), ints(steps))


@generates("Pad")
def pad(case):
    shape, mode = case.shape(), case.pick(["constant", "reflect", "edge"] + ["wrap"] * (case.opset >= 19))
    x, axes = moved(case, shape), case.maybe(case.axes(len(shape)), 18)
    pads = [case.pick([0, 0, 1, 2, 3, -1]) for _ in range(2 * len(axes or shape))]
    value = case.maybe(case.either(case.values([], x.array.dtype)))
    case.node(x, case.either(ints(pads)), value, axes and ints(axes), mode=mode)


@generates("Trilu", since=14)
def triangle(case):
    diagonal = case.maybe(case.either(ints(case.between(-6, 6))))
    case.node(moved(case, case.shape(2, may_be_empty=True)), diagonal, upper=case.flag())


@generates("DepthToSpace SpaceToDepth")
def blocks(case):
    (batch, channels, height, width), block = case.shape(4, 4), case.between(1, 3)
    if case.kind == "SpaceToDepth":
        case.node(case.data([batch, channels, height * block, width * block]), blocksize=block)
    else:
        x = case.data([batch, channels * block**2, height, width])
        case.node(x, blocksize=block, mode=case.maybe(case.pick(["DCR", "CRD"])))


@generates("ReverseSequence")
def reverse_sequence(case):
    shape, time = case.shape(2), case.between(0, 1)
    lengths = case.numpy.integers(0, shape[time] + 1, shape[1 - time])
    case.node(moved(case, shape), Input(lengths), time_axis=time, batch_axis=1 - time)


def indices(case, size, shape):
    return np.asarray(case.numpy.integers(-size, size, shape)).astype(case.pick(["int32", "int64"]))


@generates("Gather")
def gather(case):
    axis = case.axis(shape := case.shape())
    picks = indices(case, shape[axis], case.shape(0, 2, may_be_empty=True))
    case.node(moved(case, shape), Input(picks) if case.chance() else picks, axis=axis)


def scatter_reduction(case):
    return case.maybe(case.pick(["none", "add", "mul"] + ["max", "min"] * (case.opset >= 18)), 16)


@generates("GatherElements ScatterElements")
def elements(case):
    axis = case.axis(shape := case.shape())
    picks = indices(case, shape[axis], [case.between(1, size) for size in shape])
    if case.kind == "GatherElements":
        case.node(moved(case, shape), Input(picks), axis=axis)
    else:
        dtype = case.pick(NUMBERS)
        x, updates = case.data(shape, dtype), case.data(picks.shape, dtype)
        case.node(x, Input(picks), updates, axis=axis, reduction=scatter_reduction(case))


@generates("GatherND ScatterND", since=12)
def tuples(case):
    shape = case.shape()
    batch = case.between(0, len(shape) - 1) * (case.kind == "GatherND")
    depth, rows = case.between(1, len(shape) - batch), [*shape[:batch], *case.shape(0, 2)]
    picks = np.stack([indices(case, size, rows).astype(np.int64) for size in shape[batch : batch + depth]], -1)
    if case.kind == "GatherND":
        case.node(moved(case, shape), Input(picks, [len(rows)]), batch_dims=batch)
    else:
        dtype = case.pick(NUMBERS)
        x, updates = case.data(shape, dtype, spread=1), case.data([*rows, *shape[depth:]], dtype, spread=1)
        case.node(x, Input(picks, [len(rows)]), updates, reduction=scatter_reduction(case))


@generates("OneHot")
def one_hot(case):
    shape, depth, dtype = case.shape(1, 3), case.between(1, 9), case.pick(["int64", "int64", "float32"])
    picks = case.numpy.integers(-depth - 2, depth + 2, shape).astype(dtype)
    values = case.either(case.values([2], case.pick(["float32", "int64"])))
    case.node(Input(picks), case.either(np.array(depth, dtype)), values, axis=case.maybe(case.axis([*shape, depth])))


@generates("Range")
def ranges(case):
    """Short ones: ONNX Runtime adds the step up and drifts, where the specification multiplies it."""
    dtype = case.pick(["float32", "float32", "float64", "int16", "int32", "int64"])
    numbers = case.between(-20, 20), case.between(-20, 40), case.pick([1, 1, 2, 3, 7, -1, -3])
    case.node(*(case.either(np.array(n / 10 if "float" in dtype else n, dtype)) for n in numbers))


@generates("EyeLike")
def eye(case):
    dtype = case.maybe(element_type(case.pick(["float32", "float64", "int32", "int64"])))
    case.node(case.data(case.shape(2, 2)), k=case.maybe(case.between(-4, 4)), dtype=dtype)


@generates("Shape", since=15)
def shape_of(case):
    start, end = (case.maybe(case.between(-6, 6)) for _ in range(2))
    case.node(case.data(case.shape(0, may_be_empty=True)), start=start, end=end)


@generates("If", since=13)
def branches(case):
    """Each branch reads an outer value, and they may differ in shape."""
    x = case.node(case.data(case.shape(2, 2)), case.data([1]), kind="Add")

    def branch(name):
        kind, inputs, attributes = case.pick(
            [("Neg", [x], {}), ("Concat", [x, x], {"axis": 1}), ("Transpose", [x], {})]
        )
        result = helper.make_tensor_value_info(name, element_type("float32"), None)
        return helper.make_graph([helper.make_node(kind, inputs, [name], **attributes)], name, [], [result])

    chosen = case.node(case.either(np.array(case.chance())), then_branch=branch("a"), else_branch=branch("b"))
    case.node(chosen, chosen, kind="Mul")


@generates("Loop Scan", since=13)
def repetition(case):
    shape, trips, is_loop = case.shape(1, 2), case.between(1, 5), case.kind == "Loop"
    step = case.node(case.data(shape), kind="Tanh")
    nodes = [helper.make_node("Mul", ["carry", step if is_loop else "row"], ["next"])]
    nodes += [helper.make_node("Sub", ["next", step], ["stacked"]), helper.make_node("Identity", ["on"], ["still"])]
    dtypes = {"trip": "int64", "on": "bool", "still": "bool"}
    ends = ("trip on carry", "still next stacked") if is_loop else ("carry row", "next stacked")

    def port(name):
        dtype = element_type(dtypes.get(name, "float32"))
        return helper.make_tensor_value_info(name, dtype, [] if name in dtypes else None)

    body = helper.make_graph(nodes[: 2 + is_loop], "body", *(list(map(port, end.split())) for end in ends))
    if is_loop:
        case.node(case.either(ints(trips)), case.maybe(np.array(True)), case.data(shape), body=body, outputs=2)
        return
    axis, output_axis = (case.between(0, len(shape)) for _ in range(2))
    attributes = {f"scan_{end}_directions": [case.between(0, 1)] for end in ("input", "output")}
    attributes |= {"scan_input_axes": [axis], "scan_output_axes": [output_axis], "num_scan_inputs": 1}
    case.node(case.data(shape), case.data([*shape[:axis], trips, *shape[axis:]]), body=body, outputs=2, **attributes)


@generates("Size", since=13)
def scaled_size(case):
    """As exports compute the size of an interpolation, or of a crop."""
    size = case.node(case.node(case.data([case.between(1, 90)])), kind="Cast", to=element_type("float32"))
    size = case.node(size, np.float32(case.pick([0.1, 0.7, 1 / 3, 3, 41])), kind=case.pick(["Mul", "Div"]))
    size = case.node(case.node(size, kind=case.pick(["Floor", "Ceil", "Round"])), kind="Cast", to=element_type("int64"))
    case.node(ints(0), size, ints(1), kind="Range")


@generates("ConstantOfShape", since=13)
def size_arithmetic(case):
    """The importer works such chains out as symbolic sizes."""
    sizes, dtype = case.node(case.data(case.shape(1, 2)), kind="Shape"), case.pick(["int64", "int32", "float32"])
    sizes = case.node(sizes, kind="Cast", to=element_type(dtype))
    for kind in case.random.choices(["Add", "Sub", "Mul", "Div", "Mod", "Max", "Min"], k=3):
        number = np.array(case.pick([1, 2, 3, -2, 5] + [0.5, 0.7] * (dtype == "float32")), dtype)
        fmod = (1 if dtype == "float32" else case.flag()) if kind == "Mod" else None
        sizes = case.node(sizes, number, kind=kind, fmod=fmod)
    case.node(case.node(case.node(sizes, kind="Abs"), kind="Cast", to=element_type("int64")))
