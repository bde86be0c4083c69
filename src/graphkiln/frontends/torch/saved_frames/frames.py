"""Saves a compiled frame with all that it depends on, and loads it where all of that is unchanged."""

import builtins
import enum
import json
import logging
import marshal
import pickle
import re
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from graphkiln.compat import dynamo_guards
from graphkiln.compat.dispatch import dispatch_modes
from graphkiln.frontends.torch.saved_frames.assumptions import (
    Assumptions,
    assumptions_of,
    require_covered,
)
from graphkiln.frontends.torch.saved_frames.conditions import Evaluator, Row, spelled_out, table_of
from graphkiln.frontends.torch.saved_frames.fingerprints import PLAIN, Fingerprints, NotPortable, digest, name_of
from graphkiln.frontends.torch.saved_frames.guards import Check, RowDescriber, bound_check, check_code
from graphkiln.frontends.torch.saved_frames.pickling import dumps
from graphkiln.frontends.torch.tracing.trace_cache import cacheable_state
from graphkiln.runtime import cache

_KIND = "frames"
_MAX_VARIANTS = 4  # A lookup reads through all that share a key.
_GLOBAL_IN_SOURCE = re.compile(r"\bG\['(\w+)'\]")
_log = logging.getLogger("graphkiln")


class _Live(enum.Enum):
    """A global whose value each process has of its own."""

    GRAPH = enum.auto()
    BUILTINS = enum.auto()


class SavedFrame(NamedTuple):
    code: types.CodeType  # It calls the graph, builds the result and repeats the frame's side effects.
    added_globals: dict[str, Any]
    rows: list[Row]
    descriptions: list[object]
    check: types.CodeType
    assumptions: Assumptions
    assumed: str
    sizes_seen: dict[str, Any]
    graph: Any  # the caller's record of the graph

    @property
    def name(self) -> str:
        return digest((self.descriptions, self.assumed))


class LoadedFrame(NamedTuple):
    saved: SavedFrame
    check: Check
    function: Callable[..., Any]

    def holds(self, frame_locals: dict[str, Any]) -> bool:
        try:
            return self.check(frame_locals) is None
        except Exception:  # A source is gone.
            return False

    def failed_guard(self, frame_locals: dict[str, Any]) -> str:
        try:
            failure = self.check(frame_locals)
        except Exception as error:
            return repr(error)
        return spelled_out(self.saved.rows, failure) if isinstance(failure, int) else str(failure)


def key_for(*parts: object) -> str | None:
    """None where nothing may be saved or loaded."""
    if not (state := cacheable_state()) or dispatch_modes():
        return None
    guarded_state = json.loads(dynamo_guards.global_state())
    del guarded_state["num_threads"]  # Programs serve any number.
    settings = Fingerprints().loose(dynamo_guards.dynamo_settings())
    return cache.cache_key(sys.version, repr((state, guarded_state, settings, parts)))


def described(
    frame: dynamo_guards.TracedFrame, function: Any, frame_locals: dict[str, Any], graph: Callable[[], Any]
) -> SavedFrame | None:
    """Call it before the compiled frame has changed anything. None if it cannot be saved."""
    try:
        return _described(frame, function, frame_locals, graph())
    except Exception as error:  # Sources run the user's code, and a fault here must cost only speed.
        _log.debug("a later process must trace the step again: %r", error)
        return None


def _described(frame: dynamo_guards.TracedFrame, function: Any, frame_locals: dict[str, Any], graph: Any) -> SavedFrame:
    if not (code := dynamo_guards.rewritten_code(frame, function.__code__)):
        raise NotPortable("Dynamo has not kept the frame")
    evaluator, fingerprints = Evaluator(frame_locals, function.__globals__), Fingerprints()
    rows, describer = table_of(frame, evaluator), RowDescriber(fingerprints)
    descriptions = list(map(describer.describe, range(len(rows)), rows, evaluator.values))
    assumptions = assumptions_of(frame, evaluator.values)
    assumed = digest(assumptions.described(fingerprints))
    require_covered(frame, fingerprints)
    names = {*code.co_names, *(name for row in rows for name in _GLOBAL_IN_SOURCE.findall(row.expression))}
    home = vars(sys.modules[function.__module__])
    added = {name: _added(name, value) for name, value in function.__globals__.items() if name in names - home.keys()}
    sizes_seen = dict(dynamo_guards.sizes_seen(function.__code__))
    return SavedFrame(code, added, rows, descriptions, check_code(rows), assumptions, assumed, sizes_seen, graph)


def _added(name: str, value: Any) -> Any:
    if isinstance(value, types.ModuleType) or type(value) in PLAIN:
        return value
    if type(value) is dict and str(value.get("__name__")).startswith("namedtuple_"):  # a constructor's private globals
        return value
    if value is vars(builtins):
        return _Live.BUILTINS
    if name.startswith(dynamo_guards.GRAPH_PREFIX):
        return _Live.GRAPH
    raise NotPortable(f"the compiled code holds {name_of(value)}")


def save(key: str, frame: SavedFrame) -> bool:
    try:
        pickled = dumps(frame)
    except (pickle.PicklingError, NotPortable, TypeError, ValueError, AttributeError) as error:
        _log.debug("a later process must trace the step again: %r", error)
        return False
    others = [(name, data) for name, data in _variants(key) if name != frame.name]
    cache.write(_KIND, key, marshal.dumps([(frame.name, pickled), *others][:_MAX_VARIANTS]))
    return True


def _variants(key: str) -> list[tuple[str, bytes]]:
    return marshal.loads(data) if (data := cache.read(_KIND, key)) else []


def load(
    key: str, function: Any, frame_locals: dict[str, Any], runner_for: Callable[[Any], Callable[..., Any]]
) -> LoadedFrame | None:
    """A saved frame that holds for this call. `runner_for` makes its graph's function from the caller's record."""
    for _, data in _variants(key):
        try:
            loaded = _loaded(pickle.loads(data), function, frame_locals, runner_for)
        except Exception as error:  # Whatever a source or an import raises, the frame is not this program's.
            _log.debug("a saved step does not fit: %r", error)
        else:
            dynamo_guards.sizes_seen(function.__code__).update(loaded.saved.sizes_seen)
            return loaded
    return None


def _loaded(saved: SavedFrame, function: Any, frame_locals: dict[str, Any], runner_for: Any) -> LoadedFrame:
    live = {_Live.GRAPH: runner_for(saved.graph), _Live.BUILTINS: vars(builtins)}
    added = {name: live[value] if type(value) is _Live else value for name, value in saved.added_globals.items()}
    scope = vars(sys.modules[function.__module__]) | added
    evaluator, fingerprints = Evaluator(frame_locals, scope), Fingerprints()
    describer = RowDescriber(fingerprints)
    for number, (row, description) in enumerate(zip(saved.rows, saved.descriptions, strict=True)):
        if describer.describe(number, row, evaluator.add(row)) != description:
            raise LookupError(f"{spelled_out(saved.rows, number)} has changed")
    if digest(saved.assumptions.described(fingerprints)) != saved.assumed:
        raise LookupError("a global, or the answer of one of PyTorch's queries, has changed")
    check = bound_check(saved.check, saved.rows, evaluator.values, scope)
    if check(frame_locals) is not None:
        raise LookupError("a guard fails at once")
    return LoadedFrame(saved, check, types.FunctionType(saved.code, scope))
