"""Random cases of ONNX's layers: resampling, windows, products, normalisation, quantisation and recurrence."""

import math

import numpy as np
from onnx_cases import FLOATS, Input, element_type, generates, ints

F = np.float32
SCALES = [0.2, 0.3, 1 / 3, 0.5, 0.6, 2 / 3, 0.7, 0.7071, 0.9, 1, 1.05, 1.1, 1.3, 1.5, 5 / 3, 2, 2.1, 3, 7]
COORDINATES = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"]


@generates("Resize")
def resize(case):
    mode = case.pick(["nearest", "nearest", "linear", "cubic"])
    newer = ["tf_half_pixel_for_nn"] * (case.opset < 13) + ["half_pixel_symmetric"] * (case.opset >= 19)
    coordinates, space = case.pick(COORDINATES + newer), [case.between(5, 30), case.between(5, 30)]
    dtype = case.pick(["float32"] * 4 + ["uint8", "int8", "int32"])
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates}
    if mode == "nearest":
        case.is_exact = True
        attributes["nearest_mode"] = case.maybe(case.pick(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]))
    else:
        # ONNX Runtime's filters against aliasing round integers after each axis.
        case.steps, attributes["antialias"] = (
            int(mode == "cubic" or "crop" in coordinates),
            case.flag(18) if dtype == "float32" else None,
        )
    if mode == "cubic":
        attributes |= {"cubic_coeff_a": case.maybe(-0.5), "exclude_outside": case.flag()}
    axes = case.maybe(case.pick([[2, 3], [3, 2], [-2, -1]]), 18)
    leading, roi, scales, sizes = [] if axes else [1, 2], np.zeros(0, F), np.zeros(0, F), None
    if coordinates == "tf_crop_and_resize":
        starts, ends = ([case.pick(choices) for _ in space] for choices in ([0, 0.1, 0.4, -0.2], [0.6, 0.9, 1, 1.3]))
        roi = np.array([0] * len(leading) + starts + [1] * len(leading) + ends, F)
        attributes["extrapolation_value"] = case.maybe(7.0)
    # Against the specification, ONNX Runtime does not crop an axis whose size stays as it is.
    if case.chance():
        factors = [scale for scale in SCALES if not (roi.size and 1 <= scale < 1.2)]
        scales = np.array([1] * len(leading) + [case.pick(factors) for _ in space], F)
    else:
        lengths = [case.pick([n for n in range(1, 41) if not (roi.size and n == size)]) for size in space]
        sizes = case.either(ints([*leading, *(lengths[::-1] if axes == [3, 2] else lengths)]))
        if axes and min(axes) > 0 and not roi.size:  # It also leaves negative axes out of the aspect ratio.
            attributes["keep_aspect_ratio_policy"] = case.maybe(case.pick(["not_larger", "not_smaller"]))
    if case.opset >= 13:
        roi, scales = (operand if operand.size else None for operand in (roi, scales))
    case.node(case.data([1, 2, *space], dtype, spread=9), roi, scales, sizes, axes=axes, **attributes)


@generates("Upsample")
def upsample(case):
    """In opset 10 it is `Resize`, which may shrink too."""
    case.opset = case.pick([7, 9, 10, 10])
    scales = [1.0, 1.0, *(float(max(case.opset < 10, case.pick(SCALES))) for _ in range(2))]
    case.kind = "Resize" if case.opset == 10 else case.kind
    x, mode = case.data([1, 2, case.between(5, 20), case.between(5, 20)]), case.pick(["nearest", "linear"])
    case.node(x, scales=scales, mode=mode) if case.opset == 7 else case.node(x, np.array(scales, F), mode=mode)


@generates("GridSample", since=16)
def grid_sample(case):
    rank = case.pick([2, 2, 3]) if case.opset >= 20 else 2
    mode = case.pick(["nearest", "linear", "cubic"][: 5 - rank])
    x, shape = case.data([2, 2, *(case.between(1, 8) for _ in range(rank))]), [2, *[3] * rank, rank]
    grid = case.numpy.integers(-16, 17, shape) / case.pick([8, 10, 12]) if case.chance() else case.values(shape)
    case.node(
        x,
        Input(grid.astype(F), [rank + 1]),
        mode=mode if case.opset >= 20 or mode == "nearest" else f"bi{mode}",
        padding_mode=case.maybe(case.pick(["zeros", "border", "reflection"])),
        align_corners=case.flag(),
    )


@generates("AffineGrid", since=20)
def affine_grid(case):
    rank = case.between(2, 3)
    size = ints([2, 1, *(case.between(2, 6) for _ in range(rank))])
    case.node(Input(case.values([2, rank, rank + 1]), [1, 2]), size, align_corners=case.flag())


@generates("RoiAlign")
def align_regions(case):
    count = case.between(1, 4)
    starts = case.numpy.integers(-4, 16, [count, 2]) / 2
    regions = np.concatenate([starts, starts + case.numpy.integers(0, 20, [count, 2]) / 2], 1).astype(F)
    case.node(
        case.data([2, 2, case.between(1, 9), case.between(1, 9)]),
        Input(regions, [1]),
        Input(case.numpy.integers(0, 2, count)),
        mode=case.maybe(case.pick(["avg", "max"])),
        output_height=case.between(1, 4),
        output_width=case.between(1, 4),
        sampling_ratio=case.maybe(case.between(0, 3)),
        spatial_scale=case.maybe(case.pick([0.25, 0.3, 0.5])),
        coordinate_transformation_mode=case.maybe(case.pick(["half_pixel", "output_half_pixel"]), 16),
    )


@generates("NonMaxSuppression")
def suppress(case):
    batch, classes, count = case.between(1, 2), case.between(1, 3), case.between(1, 12)
    case.node(
        Input(case.numpy.integers(0, 6, [batch, count, 4]).astype(F), [2]),
        Input(case.values([batch, classes, count]).round(1)),
        ints([case.between(0, 6)]),
        case.maybe(np.array([case.pick([0, 0.25, 0.5])], F)),
        case.maybe(np.array([case.pick([-1, 0, 0.5])], F)),
        center_point_box=case.flag(),
    )


def windows(case, dilates=True):
    """The spatial sizes, and the attributes."""
    taps = [case.between(1, 4) for _ in range(case.pick([1, 2, 2, 3]))]
    auto_pad = case.pick([None, None, None, "VALID", "SAME_UPPER", "SAME_LOWER"])
    # With automatic padding, ONNX Runtime leaves dilations out of the sum that the specification gives.
    dilations = case.maybe([case.between(1, 3) for _ in taps]) if dilates and not auto_pad else None
    attributes = {
        "kernel_shape": taps,
        "strides": case.maybe([case.between(1, 3) for _ in taps]),
        "dilations": dilations,
        "auto_pad": auto_pad,
        "pads": None if auto_pad else case.maybe([case.between(0, size - 1) for size in taps * 2]),
    }
    spans = [(size - 1) * step + 1 for size, step in zip(taps, dilations or [1] * 3, strict=False)]
    return [span + case.between(0, 18 // len(taps)) for span in spans], attributes


@generates("Conv ConvTranspose")
def convolution(case):
    (space, attributes), groups = windows(case), case.pick([1, 1, 2, 3])
    inputs, outputs, dtype = case.pick([1, 2, 5]), case.pick([1, 3, 17]), case.pick(["float32"] * 4 + ["float16"])
    channels = [outputs * groups, inputs] if case.kind == "Conv" else [inputs * groups, outputs]
    if case.kind == "ConvTranspose":
        strides = attributes["strides"] or [1] * len(space)
        attributes["output_padding"] = case.maybe([case.between(0, stride - 1) for stride in strides])
        if "SAME" in (attributes["auto_pad"] or ""):
            # With a stride past the window, ONNX Runtime gives less than the specification's `size * stride`.
            attributes["kernel_shape"] = list(map(max, attributes["kernel_shape"], strides))
        if case.chance(0.2):
            attributes["output_shape"] = [size * stride for size, stride in zip(space, strides, strict=True)]
    x = case.data([case.between(1, 2), inputs * groups, *space], dtype)
    weight = case.either(case.values([*channels, *attributes["kernel_shape"]], dtype))
    case.node(x, weight, case.maybe(case.values([outputs * groups], dtype)), group=groups, **attributes)


@generates("MaxPool AveragePool LpPool")
def pool(case):
    space, attributes = windows(case, case.opset >= {"MaxPool": 0, "AveragePool": 19, "LpPool": 18}[case.kind])
    # By the specification's formula `ceil_mode` does not change a VALID size, and in ONNX Runtime it does.
    attributes["ceil_mode"] = None if attributes["auto_pad"] == "VALID" else case.flag(18 * (case.kind == "LpPool"))
    if case.kind == "MaxPool":
        attributes |= {"storage_order": case.flag(), "outputs": case.between(1, 2)}
    else:
        attributes |= (
            {"p": case.maybe(case.between(1, 3))} if case.kind == "LpPool" else {"count_include_pad": case.flag()}
        )
    if attributes.get("count_include_pad") and attributes["dilations"] and not attributes["pads"]:
        attributes["ceil_mode"] = None  # ONNX's own tests count the taps past the end here, and ONNX Runtime does not.
    dtype = case.pick(FLOATS + ["int8", "uint8"] * (case.kind == "MaxPool"))
    x = case.values([case.between(1, 2), case.pick([1, 3, 17]), *space], dtype)
    case.node(Input(x.round() if case.chance() else x), **attributes)


@generates("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def global_pool(case):
    case.node(case.data(case.shape(3, 5)), p=case.maybe(case.between(1, 3)) if "Lp" in case.kind else None)


@generates("MaxUnpool")
def unpool(case):
    taps = [case.between(1, 3) for _ in range(2)]
    shape = case.shape(4, 4)
    places = case.numpy.permutation(math.prod(shape + taps))[: math.prod(shape)].reshape(shape)
    case.node(case.data(shape), Input(places), kernel_shape=taps, strides=taps)


@generates("Col2Im", since=18)
def columns_to_image(case):
    space, attributes = windows(case)
    taps, rank, _ = attributes.pop("kernel_shape"), len(space), attributes.pop("auto_pad")
    if rank != 2:  # There ONNX Runtime adds dilated blocks into the wrong channels.
        attributes["dilations"] = None
    strides, dilations = (ints(attributes[name] or [1] * rank) for name in ("strides", "dilations"))
    pads = ints(attributes["pads"] or [0] * 2 * rank).reshape(2, rank).sum(0)
    count = math.prod((space + pads - dilations * (ints(taps) - 1) - 1) // strides + 1)
    case.node(case.data([2, 2 * math.prod(taps), count]), ints(space), ints(taps), **attributes)


@generates("MatMul")
def matmul(case):
    *batch, rows, depth, columns = case.shape(3, 5, may_be_empty=True)
    left = [*case.broadcastable(batch), rows, depth] if case.chance(0.8) else [depth]
    right = [*case.broadcastable(batch), depth, columns] if case.chance(0.8) else [depth]
    dtype = case.pick([*FLOATS, "int32", "int64", "uint32"])
    case.node(case.data(left, dtype), case.data(right, dtype) if case.chance() else case.values(right, dtype))


@generates("Gemm")
def gemm(case):
    (rows, depth, columns), dtype = case.shape(3, 3), case.pick(FLOATS)
    turns_a, turns_b = case.flag(), case.flag()
    case.node(
        case.data([depth, rows] if turns_a else [rows, depth], dtype),
        case.either(case.values([columns, depth] if turns_b else [depth, columns], dtype)),
        case.maybe(case.data(case.broadcastable([rows, columns]), dtype)),
        transA=turns_a,
        transB=turns_b,
        alpha=case.maybe(case.pick([0.0, 0.5, -2.0])),
        beta=case.maybe(case.pick([0.0, 0.3, -1.0])),
    )


@generates("Einsum", since=12)
def einsum(case):
    sizes, batch = {letter: case.between(1, 5) for letter in "abcD"}, case.shape(1, 2) * case.chance(0.3)
    terms = ["".join(case.random.choices("abcD", k=case.between(1, 3))) for _ in range(case.between(1, 3))]
    letters, dots = sorted(set("".join(terms))), "..." * bool(batch)
    result = "".join(case.random.sample(letters, case.between(0, len(letters))))
    equation = ",".join(dots + term for term in terms) + f"->{dots}{result}" * case.chance(0.7)
    dtype = case.pick([*FLOATS[:4], "int32", "int64"])
    case.node(*(case.data([*batch, *map(sizes.get, term)], dtype) for term in terms), equation=equation)


@generates("Softmax LogSoftmax Hardmax")
def softmax(case):
    x = case.values(shape := case.shape(2), case.pick(FLOATS), spread=case.pick([1, 30]))
    case.node(Input(x.round() if case.kind == "Hardmax" else x), axis=case.maybe(case.axis(shape)))


def epsilon(case):
    return case.maybe(case.pick([1e-3, 0.5]))


@generates("LayerNormalization", since=17)
@generates("RMSNormalization", since=23)
def layer_norm(case):
    shape, dtype = case.shape(), case.pick(FLOATS)
    axis, attributes = case.axis(shape), {"epsilon": epsilon(case)}
    operands = [case.data(shape, dtype), case.either(case.values(shape[axis:], dtype))]
    if case.kind == "LayerNormalization":
        operands.append(case.maybe(case.values(shape[axis:], dtype)))
        attributes["outputs"] = case.pick([1, 3])
    case.node(*operands, axis=axis, **attributes)


@generates("BatchNormalization InstanceNormalization")
@generates("GroupNormalization", since=21)
def channel_norm(case):
    shape, dtype, attributes = case.shape(3, 5), case.pick(FLOATS), {"epsilon": epsilon(case)}
    shape[-1] += 4  # Where a variance is nearly zero, ONNX Runtime's result is mostly rounding.
    if case.kind == "GroupNormalization":
        attributes["num_groups"] = case.between(1, 3)
        shape[1] *= attributes["num_groups"]
    vectors = [case.values(shape[1:2], dtype) for _ in range(2)]
    if case.kind == "BatchNormalization":
        vectors += [case.values(shape[1:2], dtype), abs(case.values(shape[1:2], dtype))]
        if case.flag(14):
            attributes |= {"training_mode": 1, "momentum": case.maybe(0.7), "outputs": 3}
    case.node(case.data(shape, dtype), *map(case.either, vectors), **attributes)


@generates("LpNormalization")
def lp_norm(case):
    x = case.values(shape := case.shape(), case.pick(FLOATS)).round()
    case.node(Input(x), axis=case.maybe(case.axis(shape)), p=case.maybe(case.between(1, 2)))


@generates("MeanVarianceNormalization", since=13)
def mean_variance_norm(case):
    case.node(case.data([3, 2, case.between(4, 9), 5]), axes=case.maybe(case.pick([[2, 3], [1, 2, 3], [0, 2]])))


@generates("LRN")
def local_response_norm(case):
    attributes = {name: case.maybe(case.pick([0.5, 0.75, 2.0])) for name in ("alpha", "beta", "bias")}
    case.node(case.data(case.shape(4, 4)), size=case.pick([1, 3, 5]), **attributes)


@generates("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", since=13)
def loss(case):
    shape = case.shape(2)
    labels, weights = case.numpy.integers(0, shape[1], [shape[0], *shape[2:]]), abs(case.values(shape[1:2]))
    attributes = {"reduction": case.maybe(case.pick(["none", "sum", "mean"])), "ignore_index": case.maybe(1)}
    case.node(case.data(shape), Input(labels), case.maybe(weights), **attributes)


@generates("Attention", since=23)
def attention(case):
    (batch, queries, keys), heads, group, past = (
        case.shape(3, 3),
        case.between(1, 2),
        case.between(1, 2),
        case.pick([0, 3]),
    )
    if past and queries == 1:  # ONNX Runtime lets a lone query see all new keys, even if the op is causal.
        keys = 1
    shapes = [[batch, heads * group, queries, 4], [batch, heads, keys, 4], [batch, heads, keys, 6]]
    attributes = {"scale": case.maybe(0.3), "is_causal": case.flag(), "softcap": case.pick([None, None, 2.0])}
    if case.chance():
        shapes = [[batch, length, count * width] for _, count, length, width in shapes]
        attributes |= {"q_num_heads": heads * group, "kv_num_heads": heads}
    mask = case.values([queries, past + keys], case.pick(["bool", "float32"]))
    mask[:, 0] = 1
    caches = [case.data([batch, heads, past, width]) for width in (4, 6) if past]
    case.node(*map(case.data, shapes), case.maybe(Input(mask)), *caches, outputs=3 if past else 1, **attributes)


@generates("RotaryEmbedding", since=23)
def rotary_embedding(case):
    (batch, heads, length), turned = case.shape(3, 3), case.maybe(4)
    tables = [case.values([80, (turned or 8) // 2]) for _ in range(2)]
    x, positions = Input(case.values([batch, heads, length, 8]), [3]), case.numpy.integers(0, 80, [batch, length])
    case.node(x, *tables, Input(positions), interleaved=case.flag(), rotary_embedding_dim=turned)


def octets(case, shape, dtype):
    return np.asarray(case.numpy.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape)).astype(dtype)


def scales(case, shape):
    return np.asarray(case.numpy.choice([0.02, 0.1, 0.25, 0.3, 2], shape), F)


@generates("QuantizeLinear DequantizeLinear")
def quantize(case):
    case.is_exact, shape, block = True, case.shape(), None
    dtype, axis = case.pick(["int8", "uint8"] + ["int16", "uint16"] * (case.opset >= 21)), case.axis(shape)
    parameters = [shape[axis]] if case.opset >= 13 and case.chance() else []
    if parameters and (block := case.maybe(case.between(2, 4), 21)):
        parameters = list(shape)
        parameters[axis] = -(-shape[axis] // block)
    halves = (case.numpy.integers(-600, 600, shape) * case.pick([0.01, 0.05, 0.125])).astype(F)
    x = Input(halves if case.kind == "QuantizeLinear" else octets(case, shape, dtype))
    zero = case.maybe(case.either(octets(case, parameters, dtype)))
    case.node(x, case.either(scales(case, parameters)), zero, axis=axis if parameters else None, block_size=block)


@generates("DynamicQuantizeLinear")
def quantize_dynamically(case):
    case.is_exact, x = True, case.values(case.shape())
    case.node(Input(case.pick([x, x.round(), abs(x), -abs(x), x * 0])), outputs=3)


def quantized_operands(case, left, right, channels):
    """Without VNNI, ONNX Runtime's sums of pairs saturate, so the weights keep to seven bits."""
    types = case.pick([["uint8", "uint8"], ["uint8", "int8"], ["int8", "int8"]])
    x, weight = Input(octets(case, left, types[0])), case.either(np.asarray(octets(case, right, types[1]) // 2))
    per_channel = [channels] * case.chance()
    zeros = octets(case, [], types[0]), np.full(per_channel, octets(case, [], types[1]) // 2)
    if "Integer" in case.kind:
        return [x, weight, *map(case.maybe, zeros)]
    case.steps = 1
    result = [np.array(case.pick([3, 40]), F), octets(case, [], types[0])]
    return [x, scales(case, []), zeros[0], weight, scales(case, per_channel), zeros[1], *result]


@generates("MatMulInteger QLinearMatMul")
def quantized_matmul(case):
    *batch, rows, depth, columns = case.shape(3, 4)
    case.node(*quantized_operands(case, [*batch, rows, depth], [*batch * case.chance(), depth, columns], columns))


@generates("ConvInteger QLinearConv")
def quantized_convolution(case):
    (space, attributes), groups = windows(case), case.between(1, 2)
    operands = quantized_operands(
        case, [1, 2 * groups, *space], [3 * groups, 2, *attributes["kernel_shape"]], 3 * groups
    )
    bias = case.maybe(case.values([3 * groups], "int32", spread=999)) if case.kind == "QLinearConv" else None
    case.node(*operands, bias, group=groups, **attributes)


@generates("RNN GRU LSTM")
def recurrent(case):
    gates, functions = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[case.kind]
    direction = case.pick(["forward", "reverse", "bidirectional"])
    (time, batch, features, width), sides = (case.between(1, 5) for _ in range(4)), 1 + (direction == "bidirectional")
    attributes = {"hidden_size": width, "direction": direction, "clip": case.pick([None, None, 0.7])}
    if case.chance(0.4):
        names = case.random.choices(["Sigmoid", "Tanh", "Softsign", "HardSigmoid"], k=functions * sides)
        if case.kind == "RNN":  # There ONNX Runtime gives each function an alpha, whether it takes one or not.
            names = names[:1] * sides
        settings = [case.pick([0.2, 0.4]) for name in names if name == "HardSigmoid"] or None
        attributes |= {"activations": names, "activation_alpha": settings, "activation_beta": settings}
    operands = [
        case.data([time, batch, features]),
        *(case.values([sides, gates * width, depth], spread=0.5) for depth in (features, width)),
        case.maybe(case.values([sides, 2 * gates * width], spread=0.5)),
        case.maybe(Input(case.numpy.integers(0, time + 1, batch).astype(np.int32))),
        case.maybe(case.data([sides, batch, width], spread=0.5)),
    ]
    if case.kind == "LSTM":
        operands += [case.maybe(case.data([sides, batch, width])), case.maybe(case.values([sides, 3 * width]) / 4)]
        attributes["input_forget"] = case.flag()
    elif case.kind == "GRU":
        attributes["linear_before_reset"] = case.flag()
    case.node(*operands, outputs=3 if case.kind == "LSTM" else 2, **attributes)


@generates("DFT", since=17)
def fourier(case):
    shape, parts, inverse = case.shape(2, 3), case.between(1, 2), case.flag()
    x, axis = Input(case.values([*shape, parts]), [len(shape)]), case.between(1, len(shape) - 1)
    length = case.maybe(ints(case.between(1, 12)))
    attributes = {"inverse": inverse, "onesided": case.flag() if parts == 1 and not inverse else None}
    case.node(x, length, axis=axis, **attributes) if case.opset < 20 else case.node(x, length, ints(axis), **attributes)


@generates("STFT", since=17)
def short_time_fourier(case):
    length = case.between(2, 12)
    x, window = Input(case.values([2, length + case.between(0, 20), 1]), [2]), case.maybe(case.values([length]))
    case.node(x, ints(case.between(1, 5)), window, ints(length), onesided=case.flag())


@generates("HannWindow HammingWindow BlackmanWindow", since=17)
def window_function(case):
    dtype = case.maybe(element_type("float64"))
    case.node(case.either(ints(case.between(2, 20))), periodic=case.flag(), output_datatype=dtype)
