"""Calls that only report, such as `print`, are taken out of the loss function and made after the program.

Dynamo's trace lists each with copies of its arguments. They are made in their order, and as if from their own lines.
"""

import dis
import functools
import inspect
import re
import types
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from graphkiln.compat import dynamo
from graphkiln.compat import training_bytecode as bytecode
from graphkiln.compat.dynamo import ConstantVariable, TensorVariable
from graphkiln.compat.training_bytecode import Intercepted, Loaded, Promised, TupleVariable, is_unread, object_of

# The caller, the owner, the name of its method or None to call the owner itself, and the arguments.
DeferredCall = tuple[Callable[..., Any], Any, str | None, tuple[Any, ...], dict[str, Any]]
_LEVELS = "debug|info|warning|warn|error|critical|log"
# Methods that give None, by the package and the name of a class. With no class, they are functions of the package.
_REPORTERS = {
    ("logging", "Logger"): _LEVELS,
    ("logging", "LoggerAdapter"): _LEVELS,
    ("logging", None): _LEVELS,
    ("lightning", "LightningModule"): "log|log_dict|print",
    ("pytorch_lightning", "LightningModule"): "log|log_dict|print",
    ("loguru", "Logger"): _LEVELS,
    ("torch", "SummaryWriter"): r"add_\w+",
    ("tqdm", "tqdm"): "write|set_postfix|set_description",
    ("wandb", "Run"): "log",
    ("wandb", None): "log",
}
_METRICS = {("torchmetrics", "Metric"), ("torchmetrics", "MetricCollection")}
# Among the arguments of a deferred call, these are deferred too.
_FORMATTERS = str, repr, format, round, float, int
_FORMATTING_METHODS = "tolist", "numpy"
_METHODS_OF_RESULTS = "item", "detach", "cpu", "mean", *_FORMATTING_METHODS
# By the argument of their instruction.
_OPERATORS = {
    step.arg: function
    for function in (lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, lambda a, b: a / b, lambda a, b: a % b)
    for step in dis.get_instructions(function)
    if step.opname == "BINARY_OP"
}


@dataclass
class _Attempts:
    """What the traces of one frame have learnt. Where deferring proves wrong, Dynamo starts again without it."""

    appended: dict[int, Any] = field(default_factory=dict)  # containers by id, or None for one that the loss reads
    defers_metrics: bool = True
    has_metrics: bool = False  # that may serve as a loss


class _ResultOf:
    def __init__(self, number: int) -> None:
        self.number = number


def make_calls(calls: Sequence[DeferredCall], returned: Any) -> Any:
    """Gives what the loss function has `returned`, with the results of the calls in it."""
    results: list[Any] = []

    def resolved(value: Any) -> Any:
        if type(value) is dict:
            return {key: resolved(item) for key, item in value.items()}
        if type(value) in (tuple, list):
            return type(value)(map(resolved, value))
        return results[value.number] if type(value) is _ResultOf else value

    for caller, owner, method, args, kwargs in calls:
        owner = results[owner.number] if type(owner) is _ResultOf else owner
        results.append(caller(getattr(owner, method) if method else owner, resolved(args), resolved(kwargs)))
    return resolved(returned)


@functools.lru_cache(maxsize=1024)
def _caller_at(file: str, line: int, name: str) -> Callable[..., Any]:
    """Loggers and warnings name the frame that calls them."""
    template = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731
    return types.FunctionType(template.__code__.replace(co_filename=file, co_firstlineno=line, co_name=name), {})


def _kinds(value: Any) -> list[tuple[str, str | None]]:
    if inspect.ismodule(value):
        return [(value.__name__, None)]
    bases = (value if isinstance(value, type) else type(value)).__mro__
    return [(str(base.__module__).partition(".")[0], base.__name__) for base in bases]


def _calls_of(tx: Any) -> Any:
    return tx.output.root_tx.symbolic_locals["deferred_calls"]


def deferred_count(tx: Any) -> int:
    return len(_calls_of(tx).items)


def _defer(tx: Any, args: Sequence[Any], kwargs: dict[str, Any], owner: Any, method: str | None = None) -> Promised:
    given = TupleVariable([_copy(tx, argument) for argument in args])
    named = {ConstantVariable.create(name): _copy(tx, argument) for name, argument in kwargs.items()}
    caller = Loaded(_caller_at(tx.f_code.co_filename, tx.lineno, tx.f_code.co_name))
    call = TupleVariable([caller, owner, Loaded(method), given, bytecode.ConstDictVariable(named)])
    _calls_of(tx).call_method(tx, "append", [call], {})
    return Promised(deferred_count(tx) - 1)


def _reporter(owner: Any, method: str | None = None) -> Intercepted:
    def on_call(tx: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        _defer(tx, args, kwargs, owner, method)
        return ConstantVariable.create(None)

    return Intercepted(on_call)


def _reference(variable: Any) -> Any:
    if type(variable) is Promised:
        return Loaded(_ResultOf(variable.number))
    return Loaded(origin=variable.source) if is_unread(variable) else variable


def _copy(tx: Any, variable: Any) -> Any:
    """An argument as it is now. The rest of the step may write to it."""
    may_hold_tensors = isinstance(object_of(variable), torch.Tensor | list | dict | tuple)
    if is_unread(variable) and variable.source and not may_hold_tensors:
        return _reference(variable)
    kind = type(variable := variable.realize())
    if kind is TensorVariable:
        return variable.call_method(tx, "detach", [], {}).call_method(tx, "clone", [], {})
    if kind is bytecode.StringFormatVariable:
        return _copy(tx, _defer(tx, variable.sym_args, variable.sym_kwargs, Loaded(variable.format_string), "format"))
    return _with_items(_copy, tx, variable)


def _with_items(convert: Callable[[Any, Any], Any], tx: Any, variable: Any) -> Any:
    """Converts the items of a container, and marks the place of a deferred call's result."""
    if (kind := type(variable)) is Promised:
        return _reference(variable)
    if kind in (TupleVariable, bytecode.ListVariable):
        return kind([convert(tx, item) for item in variable.items])
    if kind is bytecode.ConstDictVariable and variable.python_type() is dict:
        keys = variable.unpack_var_sequence(tx)
        return kind({key: convert(tx, variable.call_method(tx, "__getitem__", [key], {})) for key in keys})
    return variable


def _returned(tx: Any, variable: Any) -> Any:
    return variable if variable.source else _with_items(_returned, tx, variable)


def _is_reporting_function(value: Any) -> bool:
    return value is print or value is warnings.warn


def _is_in_report(tx: Any) -> bool:
    """Whether the arguments of a deferred call are being computed."""
    return any(type(x) is Intercepted or _is_reporting_function(object_of(x)) for x in tx.stack)


def _load_attribute(attempts: _Attempts, stock: Callable[..., None], tx: Any, name: str) -> None:
    owner = tx.stack[-1]
    kinds = _kinds(object_of(owner))
    is_reporter = any(re.fullmatch(_REPORTERS.get(kind, ""), name) for kind in kinds)
    if is_reporter or (name == "append" and (type(owner) is Promised or _may_defer_append(attempts, tx, owner, list))):
        tx.stack[-1] = _reporter(_reference(owner), name)
    elif name in ("update", "compute", "reset") and attempts.defers_metrics and not _METRICS.isdisjoint(kinds):
        tx.stack[-1] = Intercepted(functools.partial(_defer, owner=_reference(owner), method=name))
    elif (name in _FORMATTING_METHODS and _is_in_report(tx) and isinstance(owner, TensorVariable)) or (
        name in _METHODS_OF_RESULTS and type(owner) is Promised
    ):
        unbound = Loaded(getattr(torch.Tensor, name))
        tx.stack[-1] = Intercepted(lambda tx, args, kwargs: _defer(tx, [owner, *args], kwargs, unbound))
    else:
        stock(tx, name)


def _may_defer_append(attempts: _Attempts, tx: Any, owner: Any, kind: type) -> bool:
    """Dynamo would guard the list's length, and so compile again at each call."""
    if not is_unread(owner) or type(items := object_of(owner)) is not kind or items in tx.output.side_effects:
        return False
    return attempts.appended.setdefault(id(items), items) is not None


def _retrace_if_read(appended: dict[int, Any], tx: Any) -> None:
    """A list that the loss function reads as well needs its items at once."""
    if read := [key for key, items in appended.items() if items is not None and items in tx.output.side_effects]:
        appended.update(dict.fromkeys(read))
        dynamo.restart_trace("a list is read after an append")


def _call(attempts: _Attempts, stock: Callable[..., None], tx: Any, function: Any, args: Any, kwargs: Any) -> None:
    value = object_of(function)
    is_classifier_metric = str(getattr(value, "__module__", "")).startswith("torchmetrics.functional.classification")
    is_formatter = any(value is formatter for formatter in _FORMATTERS) and _is_in_report(tx)
    if _is_reporting_function(value):
        tx.push(
            _reporter(_reference(function) if is_unread(function) else Loaded(value)).call_function(tx, args, kwargs)
        )
    elif attempts.defers_metrics and (is_classifier_metric or not _METRICS.isdisjoint(_kinds(value))):
        attempts.has_metrics |= bool(getattr(value, "is_differentiable", False))
        tx.push(_defer(tx, args, kwargs, _reference(function)))
    elif is_formatter and not all(argument.is_python_constant() for argument in args):
        tx.push(_defer(tx, args, kwargs, Loaded(value)))
    else:
        stock(tx, function, args, kwargs)


def _format(stock: Callable[..., None], tx: Any, specification: Any, flags: int) -> None:
    """Dynamo would fix a symbolic number to its present value, or fail if that comes from a tensor."""
    value = tx.stack[-1]
    is_from_data = isinstance(value, dynamo.SymNodeVariable) and free_unbacked_symbols(value.sym_num)
    if is_from_data or (_is_in_report(tx) and not value.is_python_constant()):
        template = "{" + ("", "!s", "!r", "!a")[flags & 3] + ":" + specification.as_python_constant() + "}"
        tx.push(bytecode.StringFormatVariable(template, [tx.pop()], {}))
    else:
        stock(tx, specification, flags)


def _appends_to_item(attempts: _Attempts, tx: Any) -> bool:
    """As in `history["loss"].append(loss)`, where a `defaultdict` may make the list."""
    following = tx.instructions[tx.instruction_pointer + 1]
    is_append = following.opname in ("LOAD_METHOD", "LOAD_ATTR") and following.argval == "append"
    return is_append and _may_defer_append(attempts, tx, tx.stack[-2], defaultdict)


def _skip(tx: Any, result: Promised) -> bool:
    """Ends an instruction that has been deferred."""
    tx.push(result)
    tx.instruction_pointer += 1
    return True


def _step(attempts: _Attempts, stock: Callable[..., bool], tx: Any) -> bool:
    instruction = None if tx.instruction_pointer is None else tx.instructions[tx.instruction_pointer]
    if instruction and instruction.opname == "BINARY_OP" and instruction.arg in _OPERATORS:
        makes_text = isinstance(object_of(tx.stack[-2]), str) and _is_in_report(tx)
        if makes_text or Promised in map(type, tx.stack[-2:]):
            return _skip(tx, _defer(tx, tx.popn(2), {}, Loaded(_OPERATORS[instruction.arg])))
    if instruction and instruction.opname == "BINARY_SUBSCR" and _appends_to_item(attempts, tx):
        owner, key = tx.popn(2)
        return _skip(tx, _defer(tx, [key], {}, _reference(owner), "__getitem__"))
    if instruction and instruction.opname == "RETURN_VALUE" and tx is tx.output.root_tx:
        result, calls = tx.stack[-1].items
        tx.stack[-1] = TupleVariable([_returned(tx, result) if calls.items else result, calls])
    try:
        return stock(tx)
    except (dynamo.GraphBreak, NotImplementedError):
        if not (attempts.defers_metrics and attempts.has_metrics):
            raise
        attempts.defers_metrics = False
        dynamo.restart_trace("the loss may need the result of a metric")
    finally:
        _retrace_if_read(attempts.appended, tx)


@contextmanager
def calls_deferred() -> Iterator[None]:
    attempts = _Attempts()
    with (
        bytecode.patch_attribute_load(functools.partial(_load_attribute, attempts)),
        bytecode.patch_call(functools.partial(_call, attempts)),
        bytecode.patch_formatting(_format),
        dynamo.patch_instruction_step(functools.partial(_step, attempts)),
    ):
        yield
