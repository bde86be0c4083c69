"""What ONNX's node tests leave out: layers in pieces, edge values, symbolic windows and random numbers."""

import numpy as np
import pytest
import torch
from onnx_models import assert_same, check, floats, model_of, session_of

import graphkiln

F = np.float32


def kernels(session):
    return [sorted(set(each.ops)) for each in graphkiln.explain(session).kernels]


OLD_BLOCK = """(float[batch, length, 32] x) => (float[?, ?, 32] y) {
    mean = ReduceMean<axes = [-1]>(x)
    centred = Sub(x, mean)
    square = Pow(centred, two)
    variance = ReduceMean<axes = [-1]>(square)
    padded = Add(variance, epsilon)
    deviation = Sqrt(padded)
    standard = Div(centred, deviation)
    scaled = Mul(standard, gain)
    h = MatMul(scaled, w)
    inner = Div(h, root)
    gate = Erf(inner)
    open = Add(gate, one)
    gated = Mul(h, open)
    y = Mul(gated, half)
}"""
NEW_BLOCK = """(float[batch, length, 32] x) => (float[?, ?, 32] y) {
    scaled = LayerNormalization(x, gain)
    h = MatMul(scaled, w)
    y = Gelu(h)
}"""


def test_layer_norm_and_gelu_in_pieces_give_the_kernels_of_the_whole_ops():
    weights = {"gain": floats(32), "w": floats(32, 32)}
    numbers = {"two": F(2), "epsilon": F(1e-5), "root": F(2**0.5), "one": F(1), "half": F(0.5)}
    x = floats(3, 9, 32)
    old, new = check(model_of(OLD_BLOCK, 11, **weights, **numbers), [[x]]), session_of(NEW_BLOCK, **weights)
    np.testing.assert_array_equal(old(x), new(x))
    assert kernels(old) == kernels(new)
    check(model_of(OLD_BLOCK, 11, **weights, **numbers | {"root": F(1.5)}), [[x]])


def test_group_norm_in_pieces(tmp_path):
    model = model_of(
        """(float[n, 6, h, w] x) => (float y) {
            grouped = Reshape(x, by_group)
            normal = InstanceNormalization(grouped, scale, bias)
            shape = Shape(x)
            y = Reshape(normal, shape)
        }""",
        by_group=[0, 2, -1], scale=floats(2), bias=floats(2, seed=1),
    )  # fmt: skip
    check(model, [[floats(1, 6, 1, 1)], [floats(3, 6, 5, 7) + 9]], tmp_path)


def attention_model(softmax="Softmax<axis = 3>", after="kept = Identity(p)", opset=21):
    return model_of(
        f"""(float[b, 2, n, 8] q, float[b, 2, n, 8] k, float[b, 2, n, 8] v, float[b, 1, n, n] mask) => (float y) {{
            turned = Transpose<perm = [0, 1, 3, 2]>(k)
            raw = MatMul(q, turned)
            scaled = Div(raw, three)
            scores = Add(scaled, mask)
            p = {softmax}(scores)
            {after}
            y = MatMul(kept, v)
        }}""",
        opset,
        three=F(3),
        zero=F(0),
    )


def attention_calls():
    q, k, v = (floats(2, 2, 5, 8, seed=seed) for seed in range(3))
    mask, poisoned_q, poisoned_v = floats(2, 1, 5, 5), q.copy(), v.copy()
    mask[0, 0, 1], mask[1, 0, :, 2] = -np.inf, -np.inf
    poisoned_q[1, 1, 3, 0], poisoned_v[1, 1, 4, 6] = np.nan, np.inf
    return [[q, k, v, floats(2, 1, 5, 5)], [q, k, v, mask], [poisoned_q, k, v, mask], [poisoned_q, k, poisoned_v, mask]]


@pytest.mark.parametrize("after", ["kept = Identity(p)", "bad = IsNaN(p) kept = Where(bad, zero, p)"])
def test_attention_in_pieces_is_one_layer_and_keeps_its_nans(after, tmp_path):
    check(attention_model(after=after), attention_calls(), tmp_path)
    assert b'"op":"attention"' in (tmp_path / "model.kiln").read_bytes()


def test_attention_with_another_softmax_axis_is_left_alone():
    check(attention_model("Softmax<axis = 2>"), attention_calls()[:1])


def test_the_attention_op_with_a_cache_and_a_short_mask(tmp_path):
    model = model_of(
        """(float[1, 4, n, 8] q, float[1, 2, n, 8] k, float[n, seen] mask, float[1, 2, past, 8] old)
            => (float y, float keys, float values) { y, keys, values = Attention(q, k, k, mask, old, old) }""",
        24,
    )
    sizes = [(5, 5, 0), (1, 6, 5), (2, 4, 7)]
    calls = [
        [floats(1, 4, n, 8), floats(1, 2, n, 8), floats(n, seen), floats(1, 2, past, 8)] for n, seen, past in sizes
    ]
    assert graphkiln.explain(check(model, calls, tmp_path)).compilations == 1


def test_an_old_softmax_takes_all_trailing_axes():
    x = floats(2, 3, 4)
    expected = torch.tensor(x).flatten(1).softmax(1).reshape(x.shape)
    assert_same([session_of("(float[n, 3, 4] x) => (float y) { y = Softmax(x) }", 11)(x)], [expected])


def test_hyperbolic_and_inverse_functions_near_zero_and_overflow():
    names = ["Asin", "Acos", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Softplus"]
    outputs, lines = ", ".join(f"float[n] {x}" for x in names), " ".join(f"{x} = {x}(x)" for x in names)
    sizes = np.array([0, 1e-30, 1e-5, 0.3, 0.99999, 1, 1.00001, 19, 21, 89, 1e9, 3e38, np.inf, np.nan], F)
    x = np.concatenate([sizes, -sizes])
    for name, actual in zip(names, session_of(f"(float[n] x) => ({outputs}) {{ {lines} }}")(x), strict=True):
        wide = torch.tensor(x).double()
        expected = torch.logaddexp(wide, torch.zeros(())) if name == "Softplus" else getattr(torch, name.lower())(wide)
        np.testing.assert_allclose(actual, expected.float(), rtol=1e-6, atol=1e-37, err_msg=name)


@pytest.mark.parametrize(
    ("text", "arguments", "error"),
    [
        ("(int32[n] a, int32[n] b) => (int32[n] y) { y = Div(a, b) }", ([1, 2], [1, 0]), ZeroDivisionError),
        ("(float[n] a, int64[m] b) => (float[m] y) { y = Gather(a, b) }", ([1, 2], [0, 2]), IndexError),
        ("(float[n] a, int64[m] b) => (float[m] y) { y = GatherElements(a, b) }", ([1, 2], [-3]), IndexError),
        ("(float[n] a, int64[n, 1] b) => (float[n] y) { y = ScatterND(a, b, a) }", ([1], [[2**62]]), IndexError),
    ],
)
def test_bad_values_raise(text, arguments, error):
    with pytest.raises(error):
        session_of(text)(*arguments)


def test_windows_at_any_size(tmp_path):
    model = model_of(
        """(float[n, 4, h, w] x) => (float same, float peaks, float means, float up, float large) {
            same = Conv<auto_pad = "SAME_LOWER", strides = [2, 1], group = 2>(x, filters, bias)
            peaks = MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 1], ceil_mode = 1>(x)
            means = AveragePool<kernel_shape = [2, 3], pads = [1, 0, 0, 2], count_include_pad = 1>(x)
            up = ConvTranspose<strides = [2, 3], pads = [1, 0, 0, 1]>(x, spread)
            large = Resize<mode = "linear">(x, , scales)
        }""",
        filters=floats(6, 2, 3, 3), bias=floats(6), spread=floats(4, 2, 3, 2), scales=np.array([1, 1, 1.5, 2], F),
    )  # fmt: skip
    session = check(model, [[floats(1, 4, 4, 5) - 3], [floats(2, 4, 7, 2)]], tmp_path)
    assert graphkiln.explain(session).compilations == 1


def test_a_window_far_larger_than_its_input():
    window = "kernel_shape = [2000, 2000], strides = [2000, 2000], pads = [0, 0, 0, 0], ceil_mode = 1"
    session = session_of(
        f"(float[1, 64, 7, 7] x) => (float y) {{ y = AveragePool<{window}, count_include_pad = 1>(x) }}"
    )
    assert_same([session(x := floats(1, 64, 7, 7))], [x.mean((2, 3), keepdims=True)])


def test_a_bidirectional_lstm_stops_at_each_length():
    torch.manual_seed(0)
    lstm, lengths, x = torch.nn.LSTM(3, 5, bidirectional=True), [4, 1, 6], floats(6, 3, 3)

    def weights(*names):
        """ONNX orders the gates input, output, forget, cell."""
        sides = [[getattr(lstm, name + side).detach() for name in names] for side in ("_l0", "_l0_reverse")]
        return np.stack([np.concatenate([each.chunk(4)[n] for each in side for n in (0, 3, 1, 2)]) for side in sides])

    session = session_of(
        """(float[t, n, 3] x, int32[n] lengths) => (float y, float h, float c) {
            y, h, c = LSTM<direction = "bidirectional", hidden_size = 5>(x, w, r, b, lengths)
        }""",
        w=weights("weight_ih"), r=weights("weight_hh"), b=weights("bias_ih", "bias_hh"),
    )  # fmt: skip
    with torch.no_grad():
        packed, last = lstm(torch.nn.utils.rnn.pack_padded_sequence(torch.tensor(x), lengths, enforce_sorted=False))
    outputs = torch.nn.utils.rnn.pad_packed_sequence(packed)[0].reshape(6, 3, 2, 5).transpose(1, 2)
    assert_same(session(x, lengths), [outputs, *last])


def test_a_dynamically_quantised_product_is_exact(tmp_path):
    model = model_of(
        """(float[batch, length, 70] x) => (int32 y, float scale) {
            q, scale, zero = DynamicQuantizeLinear(x)
            y = MatMulInteger(q, w, zero, w_zero)
        }""",
        w=np.random.default_rng(0).integers(-128, 128, (70, 37), np.int8),
        w_zero=np.arange(37, dtype=np.int8),
    )
    check(model, [[floats(2, 9, 70)], [abs(floats(1, 1, 70))]], tmp_path)


def test_top_k_keeps_the_first_of_equals():
    model = model_of("(float[n, m] x, int64[1] k) => (float v, int64 i) { v, i = TopK(x, k) }")
    check(model, [[floats(3, 300).round(), [k]] for k in (1, 7, 300)])


def test_each_trip_of_a_loop_draws_its_own_numbers():
    session = session_of(
        """(float[5, 4] x) => (float looped, float scanned) {
            looped = Loop(five, "") <
                body = trip (int64 i, bool c) => (bool c, float a) { a = RandomUniform<shape = [4]>() }>
            scanned = Scan(x) <num_scan_inputs = 1, body = row (float[4] r) => (float b) { b = RandomNormalLike(r) }>
        }""",
        five=5,
    )
    assert len(np.unique(session(floats(5, 4)))) == 40


def test_random_ops_draw_afresh_from_their_distributions():
    session = session_of(
        """(float[n] x, bool training)
            => (float normal, float again, float uniform, float coin, float dropped, bool kept) {
            normal = RandomNormalLike<mean = 2.0, scale = 3.0>(x)
            again = RandomNormalLike<mean = 2.0, scale = 3.0>(x)
            uniform = RandomUniformLike<low = -1.0, high = 3.0>(x)
            coin = Bernoulli(x)
            dropped, kept = Dropout(x, rate, training)
        }""",
        rate=F(0.75),
    )
    x = np.full(100_000, 0.2, F)
    normal, again, uniform, coin, dropped, kept = session(x, np.array(True))
    moments = [normal.mean(), normal.std(), uniform.min(), uniform.max(), uniform.mean(), coin.mean(), kept.mean()]
    np.testing.assert_allclose(moments, [2, 3, -1, 3, 1, 0.2, 0.25], rtol=0.04)
    np.testing.assert_array_equal(dropped, np.where(kept, x * 4, 0))
    later = session(x, np.array(False))
    assert max(abs(np.corrcoef(normal, each)[0, 1]) for each in (again, later[0])) < 0.02
    np.testing.assert_array_equal(later[4], x)
