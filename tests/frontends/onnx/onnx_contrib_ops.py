"""Random cases of ONNX Runtime's own ops."""

import math

import ml_dtypes
import numpy as np
from onnx_cases import Input, generates, ints

F = np.float32


def contrib(kinds):
    return generates(" ".join(f"com.microsoft.{kind}" for kind in kinds.split()), since=13)


def tokens(case, *shape):
    """Only the batch and the length are free."""
    return Input(case.values(shape, spread=1), range(2, len(shape)))


def cache(case, *shape):
    return Input(case.values(shape, spread=1), [axis for axis in range(len(shape)) if len(shape) - axis not in (2, 4)])


def codes(case, shape, dtype="uint8"):
    """ONNX Runtime's products of signed bytes saturate on some CPUs, unless those have seven bits."""
    return case.numpy.integers(*((0, 256) if dtype == "uint8" else (-64, 64)), shape).astype(dtype)


def scale_and_zero(case, dtype="uint8", shape=()):
    return case.numpy.uniform(0.01, 0.03, shape).astype(F), codes(case, shape, dtype)


def quantized(case, shape, dtype="uint8"):
    return Input(codes(case, shape, dtype)), *scale_and_zero(case, dtype)


@generates("SimplifiedLayerNormalization")
def simplified_layer_norm(case):
    shape = case.shape()
    axis, dtype = case.axis(shape), case.pick(["float32", "float16"])
    case.opset = case.between(11, 20)
    case.node(case.data(shape, dtype), case.values(shape[axis:], dtype), axis=axis, epsilon=case.maybe(0.1))


@contrib("SkipLayerNormalization SkipSimplifiedLayerNormalization")
def skip_layer_norm(case):
    shape = [case.between(1, 3), case.between(1, 5), case.pick([3, 16, 33])]
    skip = tokens(case, *case.pick([shape, shape, [1, *shape[1:]]]))
    vectors = [case.maybe(case.values(shape[2:])) for _ in range(1 if "Simplified" in case.kind else 2)]
    operands = tokens(case, *shape), skip, case.values(shape[2:]), *vectors
    case.node(*operands, epsilon=case.maybe(0.1), outputs=case.pick([1, 4]), skipped=(1, 2))


@contrib("EmbedLayerNormalization QEmbedLayerNormalization")
def embed_layer_norm(case):
    shape, width, has_segments = [case.between(1, 3), case.between(1, 6)], case.pick([4, 17]), case.chance()
    ids, segments, mask, positions = (Input(case.numpy.integers(0, n, shape, np.int32)) for n in (9, 2, 2, 6))
    sizes = [9, width], [6, width], [2, width] if has_segments else None, [width], [width]
    first = ids, segments if has_segments else None
    if "QEmbed" in case.kind:
        scales, zeros = zip(*(scale_and_zero(case) if size else (None, None) for size in sizes), strict=True)
        case.node(*first, *(size and codes(case, size) for size in sizes), mask, *scales, *zeros, outputs=2)
    else:
        tables = (size and case.values(size) for size in sizes)
        case.node(*first, *tables, case.maybe(mask), case.maybe(positions), outputs=case.between(2, 3))


@contrib("Gelu BiasGelu FastGelu QuickGelu")
def gelu(case):
    shape, kind = case.shape(), case.kind.split(".")[-1]
    bias = case.values(shape[-1:]) if kind == "BiasGelu" or (kind == "FastGelu" and case.chance()) else None
    case.node(case.data(shape), bias, alpha=case.maybe(1.0) if kind == "QuickGelu" else None)


@contrib("FusedMatMul")
def fused_matmul(case):
    batch, (m, k, n), attributes, operands = case.shape(0, 2), case.shape(3, 3), {}, []
    for name, sizes in (("A", [m, k]), ("B", [k, n])):
        attributes |= {f"trans{name}": case.flag(), f"transBatch{name}": case.flag() if batch else None}
        first, last = sizes[:: -1 if attributes[f"trans{name}"] else 1]
        operands.append(case.data([first, *batch, last] if attributes[f"transBatch{name}"] else [*batch, first, last]))
    case.node(*operands, alpha=case.maybe(0.3), **attributes)


@contrib("FusedGemm")
def fused_gemm(case):
    (m, k, n), activation = case.shape(3, 3), case.pick(["Relu", "Tanh", "LeakyRelu"])
    alpha = 0.2 if activation == "LeakyRelu" else None
    case.node(case.data([m, k]), case.values([k, n]), case.values([n]), activation=activation, activation_alpha=alpha)


@contrib("FusedConv")
def fused_convolution(case):
    choices = {"Relu": None, "Sigmoid": None, "LeakyRelu": [0.2], "Clip": [-1.0, 2.0], "HardSigmoid": [0.3, 0.4]}
    activation, shape = case.pick(list(choices)), [2, 4, case.between(1, 6), case.between(1, 6)]
    operands = case.data(shape), case.values([4, 2, 3, 3]), case.maybe(case.values([4])), case.maybe(case.data(shape))
    case.node(*operands, group=2, pads=[1] * 4, activation=activation, activation_params=choices[activation])


def padding_mask(case, batch, queries, keys, may_have_starts):
    """Every query sees the first key, since float32 keeps few digits of scores beside the masks' -10000."""
    ends = case.numpy.integers(1, keys + 1, batch)
    flags = case.numpy.integers(0, 2, case.pick([[batch, keys], [batch, queries, keys]]))
    flags[..., 0] = 1
    starts = [np.concatenate([ends, case.numpy.integers(0, ends)])] if may_have_starts else []
    return case.maybe(Input(case.pick([ends, flags, flags, *starts]).astype(np.int32)))


@contrib("Attention QAttention")
def attention(case):
    batch, length, heads, size, earlier = (case.between(1, 4) for _ in range(5))
    past = case.maybe(cache(case, 2, batch, heads, earlier := earlier - 1, size))
    keys, causal, width = length + earlier * bool(past), case.flag(), heads * size
    mask = padding_mask(case, batch, length, keys, not causal)
    attributes = {"num_heads": heads, "unidirectional": causal, "scale": case.maybe(0.3), "outputs": 1 + bool(past)}
    if "QAttention" in case.kind:
        x, x_scale, x_zero = quantized(case, [batch, length, 5])
        scale, zero = scale_and_zero(case, dtype := case.pick(["uint8", "int8"]), case.pick([(), [3 * width]]))
        weights = codes(case, [5, 3 * width], dtype), case.values([3 * width])
        case.node(x, *weights, x_scale, scale / 4, mask, x_zero, zero, past, **attributes)
        return
    widths = None if past else case.maybe([width, width, 2 * width])
    weights = (case.values([*rows, sum(widths or [3 * width])], spread=0.5) for rows in ([5], []))
    bias = case.maybe(case.data([case.pick([1, batch]), heads, length, keys]))
    case.node(tokens(case, batch, length, 5), *weights, mask, past, bias, qkv_hidden_sizes=widths, **attributes)


@contrib("MultiHeadAttention")
def multi_head_attention(case):
    batch, length, heads, size, earlier, new = (case.between(1, 4) for _ in range(6))
    form, width = case.pick(["plain", "past", "past", "split"]), heads * size
    new = length if form == "past" else new
    pair = [cache(case, batch, heads, new, size) if form == "split" else tokens(case, batch, new, width) for _ in "kv"]
    past = [cache(case, batch, heads, earlier - 1, size) for _ in "kv"] if form == "past" else []
    keys, causal = new + (earlier - 1) * bool(past), case.flag() if new == length else None
    mask = padding_mask(case, batch, length, keys, False)
    biases = case.maybe(case.values([3 * width])), mask, case.maybe(case.data([batch, 1, length, keys]))
    attributes = {"num_heads": heads, "unidirectional": causal, "outputs": 3 if past else 1}
    case.node(tokens(case, batch, length, width), *pair, *biases, *past, scale=case.maybe(0.3), **attributes)


def rotations(case, pairs):
    angles = case.values([20, pairs])
    return np.cos(angles), np.sin(angles)


@contrib("RotaryEmbedding")
def rotary_embedding(case):
    batch, length, heads, size = *(case.between(1, 4) for _ in range(3)), case.pick([4, 16])
    x = cache(case, batch, heads, length, size) if case.chance() else tokens(case, batch, length, heads * size)
    positions = Input(case.numpy.integers(0, 20, [batch, length])) if case.chance() else ints([case.between(0, 9)])
    partial = {"num_heads": heads, "rotary_embedding_dim": size // 2} if case.chance() else {}
    case.node(x, positions, *rotations(case, size // (4 if partial else 2)), interleaved=case.flag(), **partial)


@contrib("GroupQueryAttention")
def group_query_attention(case):
    """A prompt, a later chunk of one sequence, or one more token of sequences that differ in length."""
    batch, length, earlier = case.pick([(2, 4, 0), (1, 1, 0), (1, 3, 5), (3, 1, 6), (1, 1, 2)])
    shared, size, total = case.between(1, 2), 16, earlier + length
    heads, spare = shared * case.between(1, 3), case.pick([0, 0, 2]) * bool(earlier)
    widths = [count * size for count in (heads, shared, shared)]
    parts = [tokens(case, batch, length, width) for width in widths]
    parts = parts if case.chance() else [tokens(case, batch, length, sum(widths)), None, None]
    past = [cache(case, batch, shared, earlier + spare, size) for _ in "kv"]
    last = np.array([total - 1 - row * (length == 1) for row in range(batch)], np.int32)
    rotates = case.flag()
    tables = rotations(case, size // 2) if rotates else (None, None)
    positions = Input(np.tile(np.arange(length) + 3, [batch, 1])) if rotates and case.chance() else None
    extras = case.pick([None, case.data([batch, heads, length, total])]), case.pick([None, case.values([heads])])
    case.node(
        *(*parts, *past, Input(last), case.either(np.array(total, np.int32)), *tables, positions, *extras),
        num_heads=heads,
        kv_num_heads=shared,
        do_rotary=rotates,
        rotary_interleaved=case.flag(),
        local_window_size=case.pick([None, None, 2]),
        softcap=case.pick([None, None, 1.5]),
        smooth_softmax=case.pick([None, None, 1]),
        scale=case.maybe(0.3),
        outputs=3,
    )


@contrib("MatMulNBits")
def matmul_n_bits(case):
    bits, block = case.pick([4, 4, 4, 8, 2]), case.pick([16, 32, 128])
    depth, width, level = case.pick([16, 40, 128, 256]), case.pick([1, 5, 64, 70]), case.pick([None, 1, 4])
    blocks, x = math.ceil(depth / block), tokens(case, 2, case.pick([1, 9]), depth)
    zeros = [None, codes(case, [width, math.ceil(blocks * bits / 8)])]
    zeros += [case.numpy.uniform(0, 15, [width, blocks]).astype(F)] * (bits == 4)
    groups = case.numpy.integers(0, blocks, depth, np.int32) if bits == 4 and case.chance(0.2) else None
    if level == 4:  # Rounding these to 8 bits changes nothing, so it does not matter who does.
        x.array = case.numpy.integers(-127, 128, x.array.shape).astype(F) / 128
        x.array[..., ::16] = 127 / 128
    stored = codes(case, [width, blocks, block * bits // 8]), scale_and_zero(case, shape=[width, blocks])[0]
    attributes = {"K": depth, "N": width, "bits": bits, "block_size": block, "accuracy_level": level}
    case.node(x, *stored, case.pick(zeros), groups, case.maybe(case.values([width])), **attributes)


@contrib("MatMulBnb4")
def matmul_bnb4(case):
    depth, width, block = case.pick([7, 64, 128]), case.pick([3, 64, 70]), case.pick([16, 64])
    stored = codes(case, [math.ceil(depth * width / 2)]), abs(case.values([math.ceil(depth * width / block)]))
    case.node(tokens(case, 2, 9, depth), *stored, K=depth, N=width, block_size=block, quant_type=case.between(0, 1))


def four_bits(case, shape, dtype):
    return case.numpy.integers(0, 16, shape).astype(dtype)


@contrib("GatherBlockQuantized")
def gather_block_quantized(case):
    shape, dtype = [20, case.pick([16, 48])], case.pick([np.uint8, ml_dtypes.int4, ml_dtypes.uint4])
    axis, blocked, bits = (
        (0, 1, case.pick([2, 4, 8])) if dtype is np.uint8 else (case.between(0, 1), case.flag() or 0, 4)
    )
    shape[1] += dtype is not np.uint8 and case.chance(0.3)
    blocks = [math.ceil(size / 16) if number == blocked else size for number, size in enumerate(shape)]
    table, zeros = (
        codes(case, [rows, math.ceil(columns * bits / 8)])
        if dtype is np.uint8
        else four_bits(case, [rows, columns], dtype)
        for rows, columns in (shape, blocks)
    )
    indices = Input(case.numpy.integers(-16, 22, case.shape(1, 2)))
    attributes = {"gather_axis": axis, "quantize_axis": blocked, "block_size": 16, "bits": bits}
    case.node(table, indices, case.values(blocks), case.maybe(zeros), **attributes)


@contrib("DequantizeLinear")
def dequantize_four_bits(case):
    """As the 4-bit quantiser writes it in QDQ form."""
    case.opset, dtype, width = 21, case.pick([ml_dtypes.int4, ml_dtypes.uint4]), case.between(1, 5)
    stored = (
        four_bits(case, [31, width], dtype),
        case.values([2, width]),
        case.maybe(four_bits(case, [2, width], dtype)),
    )
    weight = case.node(*stored, kind="DequantizeLinear", axis=0, block_size=16)
    case.node(case.data([3, 31]), weight, kind="MatMul")


@contrib("QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu QLinearSoftmax QLinearWhere QLinearConcat")
def quantized_elementwise(case):
    case.steps, shape, dtype, kind = 1, case.shape(), case.pick(["uint8", "int8"]), case.kind.split("QLinear")[1]
    x, result = quantized(case, shape, dtype), scale_and_zero(case, dtype)
    other = quantized(case, shape if kind == "Concat" else case.broadcastable(shape), dtype)
    if kind == "Concat":
        case.node(*result, *x, *other, axis=case.axis(shape))
    elif kind == "Softmax":
        case.node(
            *x, F(1 / 256), np.array(np.iinfo(dtype).min, dtype), axis=case.axis(shape), opset=case.pick([11, 13])
        )
    else:
        operands = *[case.data(shape, "bool")] * (kind == "Where"), *x, *other * (kind in ("Add", "Mul", "Where"))
        case.node(*operands, *result, alpha=0.2 if kind == "LeakyRelu" else None)


@contrib("QLinearAveragePool QLinearGlobalAveragePool NhwcMaxPool QLinearConv")
def quantized_windows(case):
    case.steps, x, windows = 1, quantized(case, [2, 4, 5, 4]), {"kernel_shape": [2, 3], "pads": [1, 0, 1, 1]}
    if "Nhwc" in case.kind:
        case.node(x[0], **windows)
        return
    weights = (codes(case, [3, 4, 2, 3], "int8"), F(0.002), np.int8(0)) if "Conv" in case.kind else ()
    case.node(
        *x, *weights, *scale_and_zero(case), channels_last=case.flag(), **{} if "Global" in case.kind else windows
    )


@contrib("QGemm")
def quantized_gemm(case):
    case.steps, (m, k, n), turns_a, turns_b = 1, case.shape(3, 3), case.flag(), case.flag()
    weights = codes(case, [n, k] if turns_b else [k, n], "int8"), *scale_and_zero(case, "int8", case.pick([(), [n]]))
    bias, result = case.maybe(case.values([n], "int32", spread=99)), case.maybe((F(0.2), np.uint8(100))) or ()
    x = quantized(case, [k, m] if turns_a else [m, k])
    case.node(*x, *weights, bias, *result, alpha=case.maybe(0.5), transA=turns_a, transB=turns_b)


@contrib("DynamicQuantizeMatMul MatMulIntegerToFloat")
def matmul_to_float(case):
    (m, k, n), dtype = case.shape(3, 3), case.pick(["uint8", "int8"])
    weights, (scale, zero) = codes(case, [k, n], dtype), scale_and_zero(case, dtype, case.pick([(), [n]]))
    rest = case.maybe(zero), case.maybe(case.values([n]))
    if "Dynamic" in case.kind:
        case.node(case.data([2, m, k]), weights, scale, *rest)
    else:
        x, x_scale, x_zero = quantized(case, [2, m, k])
        case.node(x, weights, x_scale, scale, case.maybe(x_zero), *rest)


@contrib("DynamicQuantizeLSTM")
def quantized_lstm(case):
    direction, (time, features, width) = case.pick(["forward", "bidirectional"]), (case.between(1, 5) for _ in range(3))
    sides, parameters = 1 + (direction == "bidirectional"), []
    for _ in "wr":
        shape = case.pick([[sides], [sides, 4 * width]])
        parameters += [scale_and_zero(case, shape=shape)[0] / 2, np.zeros(shape, np.int8)]
    weights = (codes(case, [sides, depth, 4 * width], "int8") for depth in (features, width))
    optional = case.maybe(case.values([sides, 8 * width])), None, case.maybe(case.data([sides, 1, width])), None, None
    x = case.data([time, 1, features])
    case.node(x, *weights, *optional, *parameters, hidden_size=width, direction=direction, outputs=3)
