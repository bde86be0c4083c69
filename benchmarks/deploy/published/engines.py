"""What runs in an engine's own process, which imports nothing of the other engine."""

import functools
import importlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from benchmarks.timing import median_seconds, resident_bytes

_run: Callable[[], Any]


class Opened(NamedTuple):
    result: Any  # the first output
    seconds: float  # from the file to the first result, less a later call
    imported_bytes: int  # resident before the model is opened
    resident_bytes: int  # after a few calls
    code_bytes: int  # which neither of those counts


def load(engine: str, path: Path, call: Path, threads: int) -> Opened:
    """The engine "unoptimised" is ONNX Runtime with its graph rewrites off."""
    global _run
    if engine == "graphkiln":
        importlib.import_module("graphkiln.frontends.onnx.model")
        opener = functools.partial(importlib.import_module("graphkiln").Session, threads=threads)
    else:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        if engine == "unoptimised":
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        opener = functools.partial(onnxruntime.InferenceSession, sess_options=options)
    feed, imported, start = dict(np.load(call)), resident_bytes(), time.perf_counter()
    _run = functools.partial(opener(path).run, None, feed)
    result = _run()[0]
    seconds = time.perf_counter() - start - median_seconds(_run, 0)
    return Opened(
        result, seconds, imported, resident := resident_bytes(), psutil.Process().memory_info().rss - resident
    )


def seconds_per_call(duration: float) -> float:
    return median_seconds(_run, duration)
