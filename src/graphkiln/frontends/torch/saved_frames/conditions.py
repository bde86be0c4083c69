"""Translates Dynamo's guards into a table of expressions, whose values must stay as they were during the trace."""

import enum
import functools
import math
import re
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from graphkiln.compat import dynamo, dynamo_guards
from graphkiln.compat.dispatch import function_modes
from graphkiln.frontends.torch.saved_frames.fingerprints import NotPortable

X, Y = "\0", "\1"  # In an expression, these stand for its operands.
# What these guard is covered for every frame.
_COVERED = (
    "SHAPE_ENV", "GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "GLOBAL_STATE", "TORCH_FUNCTION_STATE", "DEFAULT_DEVICE",
    "FSDP_TRAINING_STATE", "AUTOGRAD_SAVED_TENSORS_HOOKS", "_match_sign_of_zero",
)  # fmt: skip
_BY_IDENTITY = "ID_MATCH", "FUNCTION_MATCH", "CLASS_MATCH", "MODULE_MATCH", "BUILTIN_MATCH", "CLOSURE_MATCH"
_BY_KEYS = "DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK", "KEY_ORDER"
_BY_MEMBERSHIP = "DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS"
_BY_VALUE = "CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH"


class Role(enum.Enum):
    PATH = enum.auto()  # leads to other rows, and is compared only between processes
    SAME = enum.auto()  # is compared with `is`
    EQUAL = enum.auto()  # is compared with `==`
    VERSION = enum.auto()  # is too, but means nothing to another process
    TENSOR = enum.auto()  # is a tensor, with its constant sizes and strides
    SIZES = enum.auto()  # is compared with `==` once all tensors are known to fit


class Row(NamedTuple):
    role: Role
    expression: str  # in its operands, and in the frame's locals `L` and globals `G`
    operands: tuple[int, ...] = ()  # earlier rows


def written(row: Row, operand_text: Callable[[int], str]) -> str:
    text = row.expression
    for mark, operand in zip((X, Y), row.operands, strict=False):
        text = text.replace(mark, operand_text(operand))
    return text


def spelled_out(rows: Sequence[Row], number: int) -> str:
    return re.sub(r"\.__dict__\['(\w+)'\]", r".\1", written(rows[number], functools.partial(spelled_out, rows)))


def helpers() -> dict[str, Any]:
    extras = {"function_modes": function_modes, "resets": dynamo.resets, "OrderedDict": OrderedDict}
    return dynamo_guards.source_names() | extras


@functools.lru_cache(maxsize=4096)
def _compiled(expression: str) -> types.CodeType:
    return compile(expression.replace(X, "first").replace(Y, "second"), "<guard>", "eval")


class Evaluator:
    """Computes the rows of a table in their order."""

    def __init__(self, frame_locals: dict[str, Any], frame_globals: dict[str, Any]) -> None:
        self.values: list[Any] = []
        self._names = helpers() | {"L": frame_locals, "G": frame_globals}

    def add(self, row: Row) -> Any:
        for name, operand in zip(("first", "second"), row.operands, strict=False):
            self._names[name] = self.values[operand]
        self.values.append(eval(_compiled(row.expression), self._names))
        return self.values[-1]


def _constant(value: Any) -> Iterator[tuple[Role, str]]:
    if value is None or isinstance(value, bool | types.CodeType):
        yield Role.SAME, X
        return
    yield Role.SAME, f"type({X})"
    if isinstance(value, set | type({}.keys())):
        yield Role.EQUAL, f"{{*{X}}}"
    elif isinstance(value, list | tuple):
        yield Role.EQUAL, f"[*{X}]"
    else:  # The text tells 0.0 from -0.0, and NaN equals it.
        yield Role.EQUAL, f"repr({X})" if isinstance(value, float) and (value == 0 or math.isnan(value)) else X


def _conditions(guard: dynamo_guards.Guard, value: Any) -> Iterator[tuple[Role, str]]:
    match guard.kind:
        case "TYPE_MATCH":
            yield Role.SAME, f"type({X})"
        case "CLOSURE_MATCH" if type(value) is types.FunctionType:
            yield Role.SAME, f"{X}.__code__"
        case kind if kind in _BY_IDENTITY:
            yield Role.SAME, X
        case kind if kind in _BY_VALUE:
            yield from _constant(value)
        case "NOT_NONE_MATCH" | "WEAKREF_ALIVE":
            yield Role.SAME, f"{X} is None"
        case "HASATTR":
            yield Role.SAME, f"hasattr({X}, {guard.arguments['attr']!r})"
        case kind if kind in _BY_MEMBERSHIP and type(key := guard.arguments["key"]) in (str, int):
            is_subclass = isinstance(value, dict) and type(value) is not dict
            yield Role.SAME, f"dict.__contains__({X}, {key!r})" if is_subclass else f"{key!r} in {X}"
        case "SEQUENCE_LENGTH" | "EMPTY_NN_MODULE_HOOKS_DICT":
            if not isinstance(value, dict):
                yield Role.SAME, f"type({X})"
            yield Role.EQUAL, f"len({X})"
        case kind if kind in (*_BY_KEYS, *_BY_MEMBERSHIP, "DICT_VERSION") and dynamo_guards.is_registry(value):
            yield Role.VERSION, f"___dict_version({X})"
        case kind if kind in (*_BY_KEYS, *_BY_MEMBERSHIP):
            if isinstance(value, dict):
                yield Role.EQUAL, f"[*{'OrderedDict' if isinstance(value, OrderedDict) else 'dict'}.keys({X})]"
            else:
                yield Role.EQUAL, f"{{*{X}}}" if isinstance(value, set | frozenset) else f"[*{X}]"
        case _:
            raise NotPortable(f"Dynamo relies on {guard.kind}")


class _Table:
    """A row for each source, and right after it those for its guards, so that nothing is read from a wrong object."""

    def __init__(self, frame: dynamo_guards.TracedFrame, evaluator: Evaluator) -> None:
        self.rows: dict[Row, int] = {}
        self._geometries, self._evaluator = frame.geometries, evaluator
        self._sources: dict[str, int] = {}
        self._tensors: dict[int, int] = {}
        self._guards: dict[str, list[dynamo_guards.Guard]] = defaultdict(list)
        guards = [guard for guard in frame.guards if guard.kind not in _COVERED]
        for guard in sorted(guards, key=lambda guard: guard.kind != "TYPE_MATCH"):
            if not (guard.source and guard.source.name):
                raise NotPortable(f"Dynamo relies on {guard.kind}")
            self._guards[guard.source.name].append(guard)
        self.add(Role.EQUAL, "function_mode_count() and [*map(type, function_modes())]")
        self.add(Role.EQUAL, "utils_device.CURRENT_DEVICE")
        self.add(Role.VERSION, "len(resets)")
        for source in (*(guard.source for guard in guards), *frame.unguarded):
            self._row_of(source)
        for source in frame.passed_on:
            self.add(Role.PATH, f"type({source.name})")
        for guard in guards:
            if guard.kind == "DUPLICATE_INPUT":
                self.add(
                    Role.SAME, f"{X} is {Y}", self._row_of(guard.source), self._row_of(guard.arguments["source_b"])
                )
        for condition in frame.size_conditions:
            self.add(Role.SIZES, f"bool({condition})")

    def add(self, role: Role, expression: str, *operands: int) -> int:
        if (row := Row(role, expression, operands)) not in self.rows:
            self._evaluator.add(row)
            self.rows[row] = len(self.rows)
        return self.rows[row]

    def _row_of(self, source: Any) -> int:
        if (name := source.name) not in self._sources:
            base = getattr(source, "base", None)
            if base and base.name == name:
                return self._row_of(base)
            if base:
                number = self._step(name.replace(base.name, f"({X})"), self._row_of(base))
            else:
                number = self.add(Role.PATH, name)
            self._sources[name] = number
            for guard in self._guards.get(name, ()):
                self._add_guard(guard, number)
        return self._sources[name]

    def _step(self, expression: str, base: int) -> int:
        """The parentheses keep a name that only starts like the base's from being taken for it."""
        expression, owner = re.sub(rf"\({X}\)(?!\w)", X, expression), self._evaluator.values[base]
        if isinstance(owner, dict) and hasattr(type(owner), "__missing__") and not expression.startswith("list("):
            raise NotPortable("reading a dict may add to it")
        if expression == f"dict({X}.__dict__)":
            expression = f"{X}.__dict__"
        elif isinstance(owner, torch.nn.Module) and _is_own_attribute(owner, name := expression.removeprefix(f"{X}.")):
            expression, base = f"{X}[{name!r}]", self._attributes(base)  # A module's `__getattr__` slows every read.
        return self.add(Role.PATH, expression, base)

    def _attributes(self, owner: int) -> int:
        return self.add(Role.PATH, f"{X}.__dict__", owner)

    def _add_guard(self, guard: dynamo_guards.Guard, number: int) -> None:
        value = self._evaluator.values[number]
        if guard.kind == "TENSOR_MATCH":
            if (first := self._tensors.setdefault(id(value), number)) != number:
                self.add(Role.SAME, f"{X} is {Y}", first, number)
            self.add(Role.TENSOR, f"{X}, {self._geometries[guard.source.name]}", first)
        elif guard.kind == "NOT_PRESENT_IN_GENERIC_DICT":
            self.add(Role.SAME, f"{guard.arguments['attr']!r} in {X}", self._attributes(number))
        elif guard.kind != "DUPLICATE_INPUT":
            for role, expression in _conditions(guard, value):
                self.add(role, expression, number)


def _is_own_attribute(owner: Any, name: str) -> bool:
    kind: Any = type(owner)
    return name in vars(owner) and not hasattr(kind, name) and kind.__getattribute__ is object.__getattribute__


def table_of(frame: dynamo_guards.TracedFrame, evaluator: Evaluator) -> list[Row]:
    """Leaves the rows' values in the evaluator."""
    rows = list(_Table(frame, evaluator).rows)
    tensors = [row.operands for row in rows if row.role is Role.TENSOR]
    if len(set(tensors)) < len(tensors):
        raise NotPortable("one tensor is guarded with different sizes")
    return rows
