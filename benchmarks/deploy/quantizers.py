"""The files that peers read at a lower precision, as ONNX Runtime's quantisers write them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer


class Calls(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, feeds: Iterator[dict[str, Any]]) -> None:
        self._feeds = feeds

    def get_next(self) -> dict[str, Any] | None:
        return next(self._feeds, None)


def write_quantized(folder: Path, precision: str) -> None:
    """Writes `<precision>.onnx` beside `model.onnx`. "qdq" is static int8, calibrated on the benchmark's call."""
    model, target = onnx.load(folder / "model.onnx"), folder / f"{precision}.onnx"
    del model.graph.value_info[:]  # The quantisers infer shapes again, and refuse what the exporter wrote.
    if precision == "int8":
        quantization.quantize_dynamic(model, target, weight_type=quantization.QuantType.QInt8)
    elif precision == "int4":
        (quantizer := MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, accuracy_level=4)).process()
        quantizer.model.save_model_to_file(str(target))
    elif precision == "qdq":
        call = np.load(folder / "call.npz")
        calls = Calls(iter([{port.name: call[f"arr_{n}"] for n, port in enumerate(model.graph.input)}]))
        # Unsigned activations are the quickest on x86.
        quantization.quantize_static(
            model, target, calls, per_channel=True, activation_type=quantization.QuantType.QUInt8
        )


def has_int4_weights(folder: Path) -> bool:
    """The quantiser takes only `MatMul` nodes, so it leaves a model of `Gemm` and `Conv` as it is."""
    graph = onnx.load(folder / "int4.onnx", load_external_data=False).graph
    return any(node.op_type == "MatMulNBits" for node in graph.node)
