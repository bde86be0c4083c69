"""Runs each stage of a compilation: times it, verifies it, dumps it, and records it if it fails."""

import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from typing import ParamSpec, TypeVar

from graphkiln.backends.target import Target
from graphkiln.compiler.dumps import Dumps
from graphkiln.compiler.extensions import is_from
from graphkiln.ir import Graph
from graphkiln.ir.text import to_text
from graphkiln.ir.verifier import verify
from graphkiln.memory.budget import BudgetError
from graphkiln.passes import reductions, simplify
from graphkiln.runtime import cache
from graphkiln.runtime.listing import typical_listing
from graphkiln.runtime.origin import Timing
from graphkiln.runtime.plan import Plan
from graphkiln.runtime.recorder import record
from graphkiln.runtime.settings import is_verifying

P = ParamSpec("P")
Result = TypeVar("Result")
Listener = Callable[[str, float, object], None]  # takes a stage's name, its seconds and its result
INPUT = "input"  # the stage that gives a graph, a region or a block as it enters the pipeline
_NAMES = {"Recomputation": "find_recomputable", "apply": "recompute", "from_bytes": "read_plan"}

_log = logging.getLogger("graphkiln")
_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())
_is_afresh = ContextVar("is_afresh", default=False)


def stage(function: Callable[P, Result], *arguments: P.args, **options: P.kwargs) -> Result:
    start = time.perf_counter()
    result = function(*arguments, **options)
    seconds, name = time.perf_counter() - start, getattr(function, "func", function).__name__  # It may be a partial.
    name = _NAMES.get(name) or name.strip("_<>")
    _log.debug("%s took %.3f s", name, seconds)
    for listener in _listeners.get():
        listener(name, seconds, result)
    if isinstance(result, Graph) and is_verifying():
        verify(result)
    return result


def entering(graph: Graph) -> Graph:
    for listener in _listeners.get():
        listener(INPUT, 0, graph)
    return graph


@contextmanager
def listening(listener: Listener, afresh: bool = False) -> Iterator[None]:
    """With `afresh`, every stage runs, even if the cache has its result."""
    listeners, freshness = _listeners.set((*_listeners.get(), listener)), _is_afresh.set(afresh or _is_afresh.get())
    try:
        yield
    finally:
        _listeners.reset(listeners)
        _is_afresh.reset(freshness)


def _is_stock(target: Target) -> bool:
    rewrites = (rule.rewrite for rule in (*simplify.RULES, *reductions.RULES))
    return all(is_from(code, "graphkiln") for code in (type(target), *rewrites))


def may_read_cache(target: Target) -> bool:
    """Whether a whole compilation may be skipped, for a cache above the compiler's own."""
    return _is_stock(target) and not _is_afresh.get() and not os.environ.get("GRAPHKILN_DUMP_IR")


class Compilation:
    """One compilation's timings, dumps, failure record and access to the cache.

    A cache entry holds the timings of the compilation that made it. Nothing is cached while a user's target or rewrite
    rule is in use.
    """

    def __init__(self, graph: Graph, target: Target) -> None:
        self._is_cacheable = _is_stock(target)
        self.was_cached = False
        self._graph, self._seconds = graph, dict[str, float]()
        self._latest: tuple[str, Graph] = INPUT, graph
        self._plan: Plan | None = None
        self._dumps = Dumps(Path(folder)) if (folder := os.environ.get("GRAPHKILN_DUMP_IR")) else None

    @property
    def timings(self) -> tuple[Timing, ...]:
        return tuple(map(Timing._make, self._seconds.items()))

    def read(self, kind: str, key: str) -> bytes | None:
        if _is_afresh.get() or not self._is_cacheable or not (entry := cache.read(kind, key)):
            return None
        timings, _, data = entry.partition(b"\n")
        self._seconds, self.was_cached = json.loads(timings), True
        return data

    def write(self, kind: str, key: str, data: bytes) -> None:
        self.was_cached = False
        if self._is_cacheable:
            cache.write(kind, key, json.dumps(self._seconds).encode() + b"\n" + data)

    def finish(self, plan: Plan) -> None:
        if self._dumps:
            self._dumps.add_program(typical_listing(plan))

    @contextmanager
    def running(self) -> Iterator["Compilation"]:
        try:
            with listening(self._note), listening(self._dumps.add_stage, True) if self._dumps else nullcontext():
                yield self
        except BudgetError:
            raise
        except Exception as error:
            record(error, self._files)
            raise

    def _note(self, name: str, seconds: float, result: object) -> None:
        if name != INPUT and not self.was_cached:
            self._seconds[name] = self._seconds.get(name, 0) + seconds
        if isinstance(result, Graph):
            self._latest = name, result
        elif isinstance(result, Plan):
            self._plan = result

    def _files(self) -> dict[str, str]:
        name, graph = self._latest
        files = {"graph.ir": to_text(self._graph), "latest_graph.ir": f"# After {name}\n{to_text(graph)}"}
        return files | (typical_listing(self._plan).files() if self._plan else {})
