"""What each pass does to a graph's structure. Every case also checks values."""

import itertools

import numpy as np
import pytest
from differential import check, run_natively, tensor

from graphkiln.fusion.kernels import fuse
from graphkiln.ir import DType, Graph, ops
from graphkiln.ir.serialization import from_json, to_json
from graphkiln.ir.symbolic import symbol
from graphkiln.ir.text import to_text
from graphkiln.passes.layout import choose_layouts
from graphkiln.passes.reductions import shape_reductions
from graphkiln.passes.simplify import simplify

SPECIAL = np.array([0.0, -0.0, np.nan, np.inf, -np.inf, 3.4e38, 1e-45, 0.5, 2049.0], np.float32)


def ops_after(passes, parameters, outputs):
    check(parameters, outputs)
    graph = Graph(parameters, outputs)
    for each in passes:
        graph = each(graph)
    return [node.op.name for node in graph.nodes if node.inputs]


def test_exact_identities_disappear():
    x = tensor(5)
    twice_negated = ops.elementwise("neg", -x)
    assert ops_after([simplify], [x], [ops.cast(ops.cast(twice_negated * 1 - 0.0, DType.F64), DType.F32) / 1]) == []


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda x: x + 0.0, lambda x: x + np.float32(0)),
        (lambda x: x * 0.0, lambda x: x * np.float32(0)),
        (lambda x: x - x, lambda x: x - x),
        (lambda x: x / 3, lambda x: x / np.float32(3)),
        (lambda x: ops.cast(ops.cast(x, DType.F16), DType.F32), lambda x: x.astype("f2").astype("f4")),
    ],
)
def test_identities_that_floats_break_stay(build, expected):
    x = tensor(len(SPECIAL))
    program = check([x], [build(x)], arrays=[SPECIAL])
    (result,) = run_natively(program.program, Graph([x], [build(x)]), [SPECIAL])
    with np.errstate(all="ignore"):
        assert list(map(repr, result)) == list(map(repr, expected(SPECIAL)))


def test_equal_nodes_merge_but_other_axes_and_other_streams_do_not():
    x, seed = tensor(4, 4), tensor(dtype=DType.I64)
    sums = [ops.reduce("add", x, [axis]) for axis in (0, 1, 0)]
    draws = [ops.random_bits(seed, (4,), stream) for stream in (0, 1)]
    assert ops_after([simplify], [x, seed], sums + draws) == ["reduce", "reduce", "random", "random"]


def test_constants_fold_and_a_constant_index_becomes_an_attribute():
    x = tensor(4, 3)
    row = ops.gather(x, [ops.constant(1, DType.I64) + 1, 0], (3,))
    weights = ops.elementwise("exp", ops.literal(np.arange(3, dtype=np.float32))) * 2
    assert ops_after([simplify], [x], [row * weights]) == ["remap", "mul"]


def test_a_transpose_with_unit_axes_is_a_reshape_only_if_nothing_moves():
    x = tensor(2, 1, 3)
    assert ops_after([simplify], [x], [ops.transpose(x, [1, 0, 2])]) == ["reshape"]
    assert ops_after([simplify], [x], [ops.transpose(x, [2, 1, 0])]) == ["transpose"]


def test_transposes_around_maps_and_contractions_cancel():
    a, b, c = tensor(9, 7), tensor(7, 5), tensor(5, 9)
    product = ops.elementwise("tanh", ops.contract("mk,kn->mn", a, b))
    result = ops.transpose(product, [1, 0]) + c
    assert ops_after([choose_layouts, simplify], [a, b, c], [result]) == ["contract", "tanh", "add"]


def test_half_precision_sums_run_wide():
    x = tensor(10_000, dtype=DType.F16)
    program = check([x], [ops.reduce("add", x, [0])], arrays=[np.ones(10_000, np.float16)])
    assert program.kernels[0].ops == ("cast", "reduce", "cast")


def test_layers_that_differ_in_slice_and_stream_share_a_kernel():
    xs, seed = tensor(5, 6, 8), tensor(dtype=DType.I64)
    outputs = [
        ops.narrow(xs, 0, step, 1) * ops.cast(ops.random_bits(seed, (1, 6, 8), step), DType.F32) for step in range(1, 5)
    ]
    kernels = check([xs, seed], outputs).kernels
    assert (len(kernels), len({kernel.name for kernel in kernels})) == (4, 1)


def test_no_path_leaves_a_kernel_and_comes_back():
    x, w = tensor(12, 12), tensor(12, 12)
    y = ops.elementwise("tanh", x)
    assert len(check([x, w], [y + ops.contract("mk,kn->mn", y, w)]).kernels) == 2


def test_outputs_may_repeat_be_inputs_or_be_absent():
    x, unused = tensor(3), tensor(2)
    doubled = x * 2
    check([x, unused], [doubled, doubled, x, ops.reshape(doubled, (3, 1))])
    assert check([x], []).kernels == []


def test_a_kernels_json_decodes_to_its_graph():
    x = tensor(6, 8)
    fused = fuse(Graph([x], [x - ops.reduce("max", x, [1], keep_axes=True)]), threads=1)
    (body,) = [node.attrs["body"] for node in fused.nodes if "body" in node.attrs]
    decoded = from_json(to_json(body))
    assert to_text(decoded) == to_text(body)
    check(decoded.parameters, decoded.outputs)


def test_cheap_values_are_rebuilt_after_a_long_gap():
    def arena_bytes(activation):
        x, w = tensor(256, 64), tensor(64, 64)
        kept, y = [], x
        for _ in range(24):
            before = ops.contract("mk,kn->mn", y, w) * 0.1
            y = activation(before)
            kept.append((before, y))
        for before, after in reversed(kept):
            y = ops.contract("mk,kn->mn", y * before + after, w) * 0.1
        return check([x, w], [y]).arena_bytes

    def costly(x):
        return ops.elementwise("tanh", ops.elementwise("sin", ops.elementwise("erf", x)))

    assert arena_bytes(lambda x: ops.elementwise("tanh", x)) < 0.7 * arena_bytes(costly)


def test_a_chain_of_20000_nodes_needs_no_recursion():
    x = y = tensor(8, dtype=DType.I32)
    for step in range(10_000):
        y = (y ^ x) + step % 2
    check([x], [y])


@pytest.mark.parametrize("rows", [1024, symbol("n", hint=1024)])
def test_huge_logits_exist_one_chunk_at_a_time(rows):
    x, w = tensor(rows, 8), tensor(12_000, 8)
    logits = ops.contract("mk,nk->mn", x, w)
    peaks = ops.reduce("max", logits, [1], keep_axes=True)
    grad = ops.elementwise("exp", logits - peaks)
    outputs = [ops.reduce("add", peaks, [0]), ops.contract("mn,nk->mk", grad, w), ops.contract("mn,mk->nk", grad, x)]
    assert check([x, w], outputs, sizes=[{"n": 2}, {"n": 1021}]).arena_bytes < 1024 * 12_000 * 4 * 0.4


def test_rows_that_depend_on_all_rows_are_not_chunked():
    x, w = tensor(512, 8), tensor(16_000, 8)
    logits = ops.contract("mk,nk->mn", x, w)
    centred = logits - ops.reduce("add", logits, [0]) / 512
    check([x, w], [ops.reduce("max", centred, [1])])


def test_a_shared_weight_gets_one_contraction_for_its_gradient_and_one_transpose():
    w, steps = tensor(16, 16), [tensor(12, 16)]
    for _ in range(8):
        steps.append(ops.elementwise("tanh", ops.contract("mk,nk->mn", steps[-1], w)))
    gradient = sum(ops.contract("mn,mk->nk", after, before) for before, after in itertools.pairwise(steps))
    kernels = check([w, steps[0]], [gradient]).kernels
    assert sum("contract" in kernel.ops for kernel in kernels) == 9


def test_only_the_used_columns_of_a_product_are_computed():
    a, b = tensor(10, 20), tensor(20, 30)
    (kernel,) = check([a, b], [ops.narrow(ops.contract("mk,kn->mn", a, b), 1, 18, 12)]).kernels
    assert kernel.flops == 2 * 10 * 20 * 12


def test_a_result_overwrites_an_input_that_dies():
    x, w = tensor(600, 64), tensor(64, 64)
    y = ops.contract("mk,kn->mn", x, w)
    centred = y - ops.reduce("max", y, [1], keep_axes=True)
    assert check([x, w], [ops.contract("mk,kn->mn", centred, w)]).arena_bytes == 600 * 64 * 4


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (1, 2, 3), (1, 3)])
def test_a_reduction_reads_a_permuted_view_in_stored_order(axes):
    x = tensor(5, 6, 20)
    permuted = ops.remap(x, (5, 20, 2, 3), lambda o, c, i, j: (o, 3 * i + j, c))
    repeated = ops.remap(x, (5, 20, 2, 3), lambda o, c, i, j: (o, 2 * i + j, c))
    assert "remap" not in ops_after([shape_reductions], [x], [ops.reduce("add", permuted * permuted + 1, axes)])
    assert "remap" in ops_after([shape_reductions], [x], [ops.reduce("add", repeated * repeated, axes)])


def test_short_rows_stay_turned():
    x = tensor(310, 5)
    assert "remap" in ops_after([shape_reductions], [x], [ops.reduce("add", x, [1])])


def test_a_deep_product_splits_where_its_batch_does_not_divide():
    batch = symbol("n", hint=17)
    a, b = tensor(batch, 8, 40, 5), tensor(batch, 8, 40, 7)
    product = ops.contract("npqo,npqc->oc", a, b)
    check([a, b], [product], sizes=[{"n": n} for n in (0, 1, 17)])
    assert "reduce" in [node.op.name for node in shape_reductions(Graph([a, b], [product])).nodes]
