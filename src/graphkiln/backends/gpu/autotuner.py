"""Times each kernel's candidate schedules on the card, within a time budget, and caches the fastest."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from time import monotonic

from graphkiln.backends.gpu.codegen.assembler import assemble_all, fits
from graphkiln.backends.gpu.codegen.contraction import Product
from graphkiln.backends.gpu.codegen.kernel import Schedule
from graphkiln.backends.gpu.codegen.launches import Uses, generate, launch_text
from graphkiln.backends.gpu.cost_model import epilogue_seconds, kernel_seconds
from graphkiln.backends.gpu.device import Gpu
from graphkiln.backends.gpu.executor.trials import Trial, tried
from graphkiln.backends.gpu.schedules import schedules_for
from graphkiln.compat.system import thread_cores
from graphkiln.ir import Graph, Node
from graphkiln.ir.ops.reductions import SEGMENT_REDUCE
from graphkiln.ir.ops.regions import bound_symbols
from graphkiln.ir.serialization import to_json
from graphkiln.ir.symbolic import hint_of
from graphkiln.runtime import cache

LIBRARY_CALL = Schedule(0, 0)  # cuBLAS, and then the epilogue as a kernel of its own
_TIMINGS = "timings"
_log = logging.getLogger("graphkiln")
Timings = dict[Schedule, float]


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
                timings = self._measure(distinct[body], has_routines)
                cache.write(_TIMINGS, self._key(body), json.dumps(list(timings.items())).encode())
        self._seconds = deadline - monotonic()

    def _measure(self, kernel: Node, has_routine: bool) -> Timings:
        body, symbols = kernel.attrs["body"], bound_symbols(kernel.attrs["sizes"])
        schedules = schedules_for(body, self._gpu)
        reads_segments = any(node.op is SEGMENT_REDUCE for node in body.nodes)  # Made-up ones are not safe.
        if len(schedules) + has_routine < 2 or reads_segments:
            return {}
        sources = [generate("kernel", body, list(symbols), Uses(), schedule, self._gpu) for schedule in schedules]
        texts = [launch_text([source]) for source in sources]
        objects = texts if self._index is None else assemble_all(texts, self._gpu, len(thread_cores()))

        def measure(trial: Trial) -> Timings:
            candidates = zip(schedules, sources, map(json.loads, objects), strict=True)
            timings = {
                x: trial.time_kernel(source, launch) for x, source, launch in candidates if fits(launch, self._gpu)
            }
            if has_routine:
                timings[LIBRARY_CALL] = trial.time_library() + epilogue_seconds(Product(body))
            _log.debug("timed %s: %s", kernel.attrs["sources"][:1], timings)
            return timings

        return tried(body, {symbol.name: hint_of(size) for symbol, size in symbols.items()}, self._index, measure) or {}
