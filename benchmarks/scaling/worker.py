"""What runs in a case's own process: it compiles and checks the case, and later times it."""

import functools
import os
import tempfile
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import graphkiln
from benchmarks import engines, suites
from benchmarks.agreement import FIRST_STEPS, relative_error
from benchmarks.scaling.cases import LARGE_BATCH_FACTOR, LARGE_TRAINING, MACHINE, OURS, PRODUCTS, Case
from benchmarks.timing import median_seconds
from benchmarks.worker import check
from benchmarks.workloads import INFERENCE, Workload, bert_infer
from graphkiln.compat.system import default_threads
from graphkiln.diagnostics.roofline import machine_limits
from graphkiln.diagnostics.scaling import THREAD_COUNTS

_ALLOWED_ERRORS = {"float32": 1e-3, "bfloat16": 2e-2, "int8": 6e-2}  # of the float32 result's norm
_run: Callable[[], Any]
_compiled: Any  # what `explain` takes


def _autocast(case: Case) -> torch.dtype | None:
    return torch.bfloat16 if case.precision == "bfloat16" else None


def _inference_workload(name: str) -> Workload:
    torch.manual_seed(0)
    if name in PRODUCTS:
        rows, depth, columns = map(int, name.removeprefix("linear-").split("x"))
        return Workload(torch.nn.Sequential(torch.nn.Linear(depth, columns)).eval(), (torch.randn(rows, depth),))
    return bert_infer(6, 384, 12, batch=1, length=128) if name == "minilm-1x128" else INFERENCE[name]()


def check_training(case: Case) -> None:
    """Against eager, at the usual batch. The cases themselves must then agree with each other in every bit."""
    torch.set_num_threads(2)
    check("training", case.model, OURS, _autocast(case))


@torch.no_grad()
def write_files(name: str, folder: Path) -> None:
    """The call is written last, so it shows that the model is whole."""
    torch.set_num_threads(1)
    workload = _inference_workload(name)
    torch.onnx.export(workload.model, workload.inputs, folder / "model.onnx", external_data=False, verbose=False)
    np.savez(folder / "call.npz", *workload.inputs, expected=workload.model(*workload.inputs))


def _training_step(case: Case) -> Callable[[], Any]:
    global _compiled
    workload = suites.build("training", case.model, scale=LARGE_BATCH_FACTOR if case.workload in LARGE_TRAINING else 1)
    if case.engine != OURS:
        return engines.load(case.engine, case.model, workload, _autocast(case)).step
    assert workload.optimizer
    _compiled = graphkiln.train_step(workload.model, workload.optimizer(workload.model.parameters()), strict=True)
    step = functools.partial(_compiled, *workload.inputs)
    return torch.autocast("cpu", dtype)(step) if (dtype := _autocast(case)) else step


def _torch_call(case: Case) -> Callable[[], Any]:
    torch.set_grad_enabled(False)
    torch._inductor.config.freezing = True
    workload, dtype = _inference_workload(case.workload), _autocast(case) or torch.float32
    model: Any = workload.model.to(dtype)
    if case.precision == "int8":
        model = torch.ao.quantization.quantize_dynamic(model)  # type: ignore[no-untyped-call]
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in workload.inputs]
    return functools.partial(torch.compile(model) if case.engine == "inductor" else model, *inputs)


def _session_call(case: Case, path: Path, inputs: list[Any]) -> Callable[[], Any]:
    global _compiled
    if case.engine == OURS:
        _compiled = graphkiln.Session(path, precision=None if case.precision == "float32" else case.precision)
    else:
        import onnxruntime

        from benchmarks.deploy.quantizers import write_quantized

        if case.precision == "int8":
            (own := Path(tempfile.mkdtemp(dir=path.parent)) / path.name).symlink_to(path.resolve())
            write_quantized(own.parent, "int8")
            path = own.with_name("int8.onnx")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = case.threads
        _compiled = onnxruntime.InferenceSession(path, options)
    feed = {port.name: array for port, array in zip(_compiled.get_inputs(), inputs, strict=True)}
    return lambda: _compiled.run(None, feed)[0]


def _warms_up_alone(case: Case) -> bool:
    """Eager has nothing to compile, and its threads would spin for each other among all the compiling processes."""
    return case.is_training and case.engine.startswith("eager")


def prepare(case: Case, folder: Path) -> int:
    """Makes the calls that may compile, and gives a checksum of their results."""
    global _run
    warnings.filterwarnings("ignore", module="torch")
    torch.set_num_threads(case.threads)
    if default_threads() != case.threads:
        raise ValueError(f"this process may use only {default_threads()} CPUs")
    if case.workload == MACHINE:
        return 0
    if case.engine == "jax":  # It has no setting for its threads.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: case.threads])
    if case.is_training:
        _run = _training_step(case)
        losses = [_run().tolist() for _ in range(0 if _warms_up_alone(case) else FIRST_STEPS)]
        return zlib.crc32(np.array(losses).tobytes())
    call = dict(np.load(folder / "call.npz"))
    expected, is_session = call.pop("expected"), case.engine in (OURS, "onnxruntime")
    _run = _session_call(case, folder / "model.onnx", list(call.values())) if is_session else _torch_call(case)
    result = torch.as_tensor(_run()).float().numpy()
    if not (error := relative_error(result, expected)) <= _ALLOWED_ERRORS[case.precision] and case.engine == OURS:
        raise ValueError(f"the result differs from eager's by {error:.3g} of its norm")
    return zlib.crc32(result.tobytes())


def measure(case: Case, seconds: float, with_kernels: bool) -> dict[str, Any]:
    if case.workload == MACHINE:
        return machine_limits()._asdict()
    _run()  # Other cases have emptied the caches.
    figures: dict[str, Any] = {"seconds": median_seconds(_run, seconds, fewest=1)}
    if with_kernels and case.engine == OURS:
        with graphkiln.profile():
            median_seconds(_run, seconds / 2, fewest=1)
        report = graphkiln.explain(_compiled)
        figures["kernels"] = [[x.name, x.title, x.flops, x.bytes_moved, x.seconds] for x in report.kernels]
        figures["modelled"] = {str(threads): report.scaling(threads).seconds for threads in THREAD_COUNTS}
    return figures
