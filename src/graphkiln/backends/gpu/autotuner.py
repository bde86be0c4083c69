"""Times each kernel's candidate schedules on the card, within a time budget, and caches the fastest."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import NamedTuple

import torch

from graphkiln.backends.gpu.codegen.assembler import assemble_all, fits
from graphkiln.backends.gpu.codegen.contraction import Product
from graphkiln.backends.gpu.codegen.kernel import Schedule
from graphkiln.backends.gpu.codegen.launches import Source, Uses, generate, launch_text
from graphkiln.backends.gpu.cost_model import epilogue_seconds, kernel_seconds
from graphkiln.backends.gpu.device import Gpu
from graphkiln.backends.gpu.executor import contexts
from graphkiln.backends.gpu.executor.contexts import Action, ExecutionContext
from graphkiln.backends.gpu.executor.library import call_routine
from graphkiln.backends.gpu.schedules import schedules_for
from graphkiln.compat import dispatch
from graphkiln.compat.system import thread_cores
from graphkiln.ir import DType, Graph, Node, Tensor
from graphkiln.ir.ops.reductions import SEGMENT_REDUCE
from graphkiln.ir.ops.regions import bound_symbols
from graphkiln.ir.serialization import to_json
from graphkiln.ir.symbolic import evaluate, hint_of
from graphkiln.runtime import cache

LIBRARY_CALL = Schedule(0, 0)  # cuBLAS, and then the epilogue as a kernel of its own
_TIMINGS = "timings"
_RUNS = 7
_LONG = 1 << 20  # as an integer operand: a gather clamps it, and attention takes it for a mask that hides nothing
_log = logging.getLogger("graphkiln")
Timings = dict[Schedule, float]


class _Kernel(NamedTuple):
    """A kernel at its typical sizes."""

    body: Graph
    node: Node
    sizes: dict[str, int]

    @staticmethod
    def of(node: Node) -> "_Kernel":
        bound = bound_symbols(node.attrs["sizes"])
        return _Kernel(node.attrs["body"], node, {symbol.name: hint_of(size) for symbol, size in bound.items()})


class Autotuner:
    """One compilation's share of time. With no `index`, it times Triton's interpreter."""

    def __init__(self, gpu: Gpu, index: int | None, seconds: float, machine: str) -> None:
        self._gpu, self._index, self._seconds, self._machine = gpu, index, seconds, machine
        self._is_on = seconds > 0

    def _key(self, body: Graph) -> str:
        return cache.cache_key(self._machine, to_json(body))

    def timings(self, body: Graph) -> Timings:
        """Empty unless the kernel has been tuned."""
        saved = self._is_on and cache.read(_TIMINGS, self._key(body))
        return {Schedule(*schedule): seconds for schedule, seconds in json.loads(saved or "[]")}

    def tune(self, kernels: Sequence[Node], has_routines: bool = False) -> None:
        """The kernels that take longest go first. With `has_routines`, a library could take their products."""
        if self._seconds <= 0:
            return
        counts, deadline = Counter(kernel.attrs["body"] for kernel in kernels), monotonic() + self._seconds
        distinct = {kernel.attrs["body"]: kernel for kernel in kernels}
        for body in sorted(distinct, key=lambda body: -counts[body] * kernel_seconds(body)):
            if monotonic() < deadline and not self.timings(body):
                timings = self._measure(_Kernel.of(distinct[body]), has_routines)
                cache.write(_TIMINGS, self._key(body), json.dumps(list(timings.items())).encode())
        self._seconds = deadline - monotonic()

    def _measure(self, kernel: _Kernel, has_routine: bool) -> Timings:
        symbols, schedules = list(bound_symbols(kernel.node.attrs["sizes"])), schedules_for(kernel.body, self._gpu)
        reads_segments = any(node.op is SEGMENT_REDUCE for node in kernel.body.nodes)  # Made-up ones are not safe.
        if len(schedules) + has_routine < 2 or reads_segments:
            return {}
        sources = [generate("kernel", kernel.body, symbols, Uses(), schedule, self._gpu) for schedule in schedules]
        texts = [launch_text([source]) for source in sources]
        objects = texts if self._index is None else assemble_all(texts, self._gpu, len(thread_cores()))
        context = contexts.lease(self._index)
        try:
            with context.driver_context, dispatch.modes_disabled():
                bench = _Bench(kernel, context)
                timings = {
                    schedule: bench.time_kernel(source, launch)
                    for schedule, source, launch in zip(schedules, sources, map(json.loads, objects), strict=True)
                    if fits(launch, self._gpu)
                }
                if has_routine:
                    timings[LIBRARY_CALL] = bench.time_library()
        except torch.OutOfMemoryError:
            return {}
        finally:
            contexts.release(context)
        _log.debug("timed %s: %s", kernel.node.attrs["sources"][:1], timings)
        return timings


class _Bench:
    """Runs one kernel on made-up operands."""

    def __init__(self, kernel: _Kernel, context: ExecutionContext) -> None:
        self._kernel, self._context, body = kernel, context, kernel.body
        self._generator = torch.Generator(context.device)  # The user's random numbers stay as they were.
        self._arguments = [
            self._made_up(node.type if isinstance(node.type, Tensor) else Tensor(DType.I64, ()))
            for node in (*body.parameters, *body.outputs)
        ]

    def _made_up(self, tensor: Tensor) -> torch.Tensor:
        shape = [evaluate(size, self._kernel.sizes) for size in tensor.shape]
        empty = torch.empty(shape, dtype=getattr(torch, tensor.dtype.value), device=self._context.device)
        if not tensor.dtype.is_float:
            return empty.fill_(min(_LONG, tensor.dtype.highest))
        return empty.uniform_(0.01, 1, generator=self._generator)

    def _seconds(self, issue: Callable[[int, bool], None]) -> float:
        return min(self._context.timed(Action(issue), [Action(issue)] * _RUNS))

    def time_kernel(self, source: Source, launch: Mapping[str, object]) -> float:
        addresses = [argument.data_ptr() for argument in self._arguments]
        table = torch.tensor([0, 0, *addresses, *self._kernel.sizes.values()], device=self._context.device)
        if not (units := evaluate(source.units, self._kernel.sizes)):
            return 0
        return self._seconds(self._context.kernel(dict(launch), bool(launch["wide"]), units, table, [0, units, 1]))

    def time_library(self) -> float:
        product = Product(self._kernel.body)
        shapes = (product.height, product.width), (product.height, product.depth), (product.depth, product.width)
        matrices = []
        for side, shape in enumerate(shapes, -1):
            is_transposed = side >= 0 and (matrix := product.matrix(side)) and matrix.is_transposed
            made = self._made_up(Tensor(product.dtype, (product.batch, *shape[:: -1 if is_transposed else 1])))
            matrices.append(made.mT if is_transposed else made)
        call_routine("matmul", matrices, ())  # The first call makes a handle.
        return self._seconds(lambda *_: call_routine("matmul", matrices, ())) + epilogue_seconds(product)
