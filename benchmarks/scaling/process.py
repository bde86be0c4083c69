"""A process that runs the functions of `worker.py` by name, so that only it imports PyTorch."""

import importlib
import multiprocessing
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

# Every process is forked from one that has imported these, which would otherwise take longer than compiling.
_PRELOADED = [
    "benchmarks.scaling.worker",
    "graphkiln.training.api",
    "graphkiln.serving.session",
    "graphkiln.frontends.onnx.model",
    "onnxscript.optimizer",
    "torch._inductor.config",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("bert", "llama", "resnet")),
]


def _in_worker(name: str, *arguments: Any) -> Any:
    return getattr(importlib.import_module(_PRELOADED[0]), name)(*arguments)


class Process:
    def __init__(self) -> None:
        multiprocessing.set_forkserver_preload(_PRELOADED)
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"))

    def call(self, name: str, *arguments: Any) -> "Future[Any]":
        return self._pool.submit(_in_worker, name, *arguments)

    def kill(self) -> None:
        for process in (self._pool._processes or {}).values():
            process.kill()
        self._pool.shutdown(wait=False)
