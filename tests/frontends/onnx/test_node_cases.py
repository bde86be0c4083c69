"""ONNX's own node tests. `make onnx-cases` runs all that are on ordinary numeric tensors, and `make test` a sample."""

import os
import random
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx_models import reopened

import graphkiln
from graphkiln.frontends.onnx.reader import ELEMENT_TYPES

UNSUPPORTED = {"DeformConv", "DequantizePacked", "Det", "ImageDecoder", "MelWeightMatrix", "TfIdfVectorizer"}
# These expect the very numbers of NumPy's generator. test_onnx_ops.py checks the distributions.
RANDOM = re.compile(r"test_(bernoulli|training_dropout(?!_zero_ratio))")
# These expect a float32 transform's rounding noise, 1.9e-7, where the exact result is zero.
NOISY = {"test_dft_inverse", "test_dft_inverse_opset19"}


def ordinary_cases():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    for case in cases:
        values = [*case.model.graph.input, *case.model.graph.output]
        if all(each.type.tensor_type.elem_type in ELEMENT_TYPES.values() for each in values):
            yield case


def sampled(cases):
    """One for each op."""
    by_op = {}
    for case in cases:
        if len(case.model.graph.node) == 1:
            by_op.setdefault(case.model.graph.node[0].op_type, []).append(case)
    return [random.Random(name).choice(each) for name, each in by_op.items()]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def expected_outputs(case, inputs, outputs):
    if case.name not in NOISY:
        return list(map(as_array, outputs))
    exact = np.fft.ifft(inputs[0][..., 0].astype(float) + 1j * inputs[0][..., 1], axis=1)
    return [np.stack([exact.real, exact.imag], -1).astype(np.float32)]


IS_SWEEP = "GRAPHKILN_ALL_NODE_CASES" in os.environ
CASES = list(ordinary_cases()) if IS_SWEEP else sampled(ordinary_cases())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node_case(case, tmp_path):
    unsupported = UNSUPPORTED | ({"Scan"} if case.model.opset_import[0].version < 9 else set())
    if missing := [each.op_type for each in case.model.graph.node if each.domain or each.op_type in unsupported]:
        with pytest.raises(graphkiln.ModelError, match=missing[0]):
            graphkiln.Session(case.model.SerializeToString())
        pytest.skip(f"{missing[0]} is refused")
    sessions = [graphkiln.Session(case.model.SerializeToString())]
    if graphkiln.explain(sessions[0]).compilations:
        sessions.append(reopened(sessions[0], tmp_path))
    for session in sessions:
        for inputs, outputs in case.data_sets:
            actual = session(*map(as_array, inputs))
            for ours, theirs in zip(
                actual if len(outputs) > 1 else [actual], expected_outputs(case, inputs, outputs), strict=True
            ):
                assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
                if RANDOM.match(case.name):
                    pytest.skip("its values are random")
                if ours.dtype.name == "bfloat16":  # with the tolerance that ONNX's own runner gives them
                    np.testing.assert_allclose(ours.astype("f"), theirs.astype("f"), max(case.rtol, 2**-6), case.atol)
                elif ours.dtype.kind == "f":
                    np.testing.assert_allclose(ours, theirs, case.rtol, case.atol)
                else:
                    np.testing.assert_array_equal(ours, theirs)
