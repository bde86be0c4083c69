"""`graphkiln kernel`: compiles one kernel from its JSON, times it, and checks it against float64."""

import time
from argparse import Namespace

import numpy as np

from graphkiln.backends.cpu.target import CpuTarget
from graphkiln.backends.target import Target
from graphkiln.cli.inputs import read_inputs
from graphkiln.cli.models import save_outputs
from graphkiln.diagnostics.checking.comparison import has_fault
from graphkiln.diagnostics.checking.references import Reference, named_results
from graphkiln.diagnostics.checking.standalone_kernels import KernelDescription, StandaloneKernel, made_up, shape_of
from graphkiln.frontends.errors import MALFORMED, InputError, ModelError
from graphkiln.frontends.model import Port
from graphkiln.frontends.signature import require_declared
from graphkiln.ir.text import printable, to_text
from graphkiln.runtime.profiling import timing

_TIMED_SECONDS, _MOST_RUNS = 0.5, 100


def _target(name: str) -> Target:
    if name == "cpu":
        return CpuTarget()
    from graphkiln.backends.gpu.target import gpu_target

    return gpu_target(0 if name == "cuda" else None)


def run_kernel(options: Namespace) -> None:
    try:
        name, sizes, body = KernelDescription.from_json(options.file.read_text("utf-8"))
    except (*MALFORMED, AssertionError) as error:
        raise ModelError(f"{options.file} is not a kernel's JSON: {error!r}") from None
    target, generator = _target(options.target), np.random.default_rng(0)
    if options.inputs:
        ports = [Port(node.attrs["name"], node.dtype, [*shape_of(node, sizes)]) for node in body.parameters]
        require_declared(ports, operands := list(read_inputs(ports, options.inputs, casts=False).values()))
    else:
        operands = [made_up(node, sizes, generator) for node in body.parameters]
    print(to_text(body, name=printable(name)), *(f"{symbol} = {size}" for symbol, size in sizes.items()), "", sep="\n")
    reference = Reference(body, operands, sizes, target, {})
    try:
        reference.plain  # noqa: B018 (Native code checks no index that its own graph does not.)
    except IndexError as error:
        raise InputError(f"The kernel cannot run on these operands: {error}") from None
    kernel = StandaloneKernel(body, target)
    results, laps, start = named_results(body, kernel(operands, sizes), operands), list[float](), time.perf_counter()
    with timing():
        while len(laps) < _MOST_RUNS and (not laps or time.perf_counter() - start < _TIMED_SECONDS):
            laps.append(kernel.seconds(operands, sizes))
    print(f"{min(laps) * 1e6:,.1f} us on {target.title}, the fastest of {len(laps)} runs")
    differences = reference.judge(results)
    for difference in differences:
        errors = f"error {difference.compiled_error:.1e} against float64, with {difference.allowed_error:.1e} allowed"
        print(f"{difference.name}: {errors}: {'a fault' if difference.is_fault else 'rounding'}")
    if options.output:
        save_outputs(options.output, dict(results))
    if has_fault(differences):
        raise SystemExit(1)
