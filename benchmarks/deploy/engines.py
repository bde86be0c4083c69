"""What runs in an engine's own process. Only Inductor's imports PyTorch."""

import functools
import importlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.agreement import relative_error
from benchmarks.timing import median_seconds

OURS = "graphkiln-onnx", "graphkiln-export"
PEERS = "onnxruntime", "openvino", "inductor"
THREADS = len(os.sched_getaffinity(0))
_run: Callable[[], Any]


def _file(engine: str, folder: Path, precision: str | None) -> Path:
    """graphkiln narrows a float model itself, and so does OpenVINO to bfloat16."""
    if precision == "qdq" or (precision in ("int8", "int4") and engine in PEERS):
        return folder / f"{precision}.onnx"
    return folder / ("model.kiln" if engine == "graphkiln-export" else "model.onnx")


def _session(engine: str, folder: Path, precision: str | None = None) -> Callable[[], Any]:
    """Imports the engine, and gives the function that opens the model."""
    if engine == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS
        return functools.partial(onnxruntime.InferenceSession, _file(engine, folder, precision), options)
    import graphkiln

    if engine == "graphkiln-onnx":
        importlib.import_module("graphkiln.frontends.onnx.model")
    narrowed = None if precision == "qdq" else precision
    return functools.partial(graphkiln.Session, _file(engine, folder, precision), precision=narrowed)


def _runner(engine: str, name: str, folder: Path, inputs: list[Any], precision: str | None) -> Callable[[], Any]:
    if engine == "openvino":
        import openvino

        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": THREADS, "ENABLE_HYPER_THREADING": True}
        if not precision:  # Otherwise it picks its quickest, which is bfloat16 where the CPU has that.
            settings |= {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
        model = openvino.Core().compile_model(_file(engine, folder, precision), "CPU", settings)
        request = model.create_infer_request()
        return functools.partial(request.infer, inputs, share_inputs=True)
    if engine == "inductor":
        import torch

        from benchmarks.deploy.models import build

        torch.set_grad_enabled(False)
        torch.set_num_threads(THREADS)
        torch._inductor.config.freezing = True
        workload = build(name)
        compiled = torch.compile(workload.model)
        return lambda: [compiled(*workload.inputs)]
    session = _session(engine, folder, precision)()
    feed = {port.name: array for port, array in zip(session.get_inputs(), inputs, strict=True)}
    return functools.partial(session.run, None, feed)


def load(engine: str, name: str, folder: Path, precision: str | None) -> float:
    """Gives the error of the first output, as a share of the expected one's norm."""
    global _run
    call = dict(np.load(folder / "call.npz"))
    expected = call.pop("expected")
    _run = _runner(engine, name, folder, list(call.values()), precision)
    return relative_error(np.asarray(_run()[0]), expected)


def seconds_per_call(duration: float) -> float:
    _run()
    return median_seconds(_run, duration)


def seconds_to_open(engine: str, folder: Path, cache: str) -> float:
    """From the file to the first result, less a later call. Importing the engine is not counted."""
    os.environ["GRAPHKILN_CACHE_DIR"] = cache
    call, opener = np.load(folder / "call.npz"), _session(engine, folder)
    start = time.perf_counter()
    session = opener()
    session.run(None, feed := {port.name: call[f"arr_{n}"] for n, port in enumerate(session.get_inputs())})
    return time.perf_counter() - start - median_seconds(lambda: session.run(None, feed), 0)
