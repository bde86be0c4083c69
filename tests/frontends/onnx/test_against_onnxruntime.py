"""Random attributes, shapes, dtypes and opsets of each op, against ONNX Runtime. GRAPHKILN_SWEEP=1 runs far more.

The specification is the meaning. Where ONNX Runtime contradicts it, the op's generator says so and avoids the case.
Most cases run in the IR's interpreter, which tests the importer; some are compiled, and some pass through a file.
"""

import os
import zlib

import onnx_contrib_ops  # noqa: F401
import onnx_layer_ops  # noqa: F401
import onnx_tensor_ops  # noqa: F401
import pytest
from onnx_cases import GENERATORS, Case, interpreted

import graphkiln
from graphkiln.frontends.onnx.model import OnnxModel
from graphkiln.serving.kiln.reader import load_model
from graphkiln.serving.kiln.writer import save_model

IS_SWEEP = bool(os.environ.get("GRAPHKILN_SWEEP"))
SEEDS = range(200 if IS_SWEEP else 6)
ONE_COMPILED_IN = 10 if IS_SWEEP else 24
ONE_SAVED_IN = 3


def results(case, model, folder):
    source, arrays = OnnxModel.read(model, {}), list(case.feed.values())
    if zlib.crc32(f"{case.kind} {case.seed}".encode()) % ONE_COMPILED_IN == 0:
        yield graphkiln.Session(model).run(None, case.feed)
    yield interpreted(source, arrays)
    if case.seed % ONE_SAVED_IN == 0 and not isinstance(usual := source.imported(None), str):
        save_model(usual, folder / "case.kiln", "a test")
        yield interpreted(load_model(folder / "case.kiln"), arrays)


@pytest.mark.filterwarnings("ignore:.*will refuse some sizes")  # A loop's body is made for the usual broadcast.
@pytest.mark.parametrize("kind", GENERATORS)
def test_op(kind, tmp_path):
    compared = 0
    for case in (Case(kind, seed) for seed in SEEDS):
        if (expected := case.expected()) is None:
            continue
        try:
            for actual in results(case, case.model(expected).SerializeToString(), tmp_path):
                case.compare(actual, expected)
        except Exception as error:
            error.add_note(str(case))
            raise
        compared += 1
    assert compared, "ONNX Runtime ran none of the cases"
