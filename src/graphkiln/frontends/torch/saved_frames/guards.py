"""Compares a table of conditions between processes, and turns it into the function that checks each call."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphkiln.compat import dynamo_guards
from graphkiln.frontends.torch.saved_frames.conditions import Role, Row, helpers, written
from graphkiln.frontends.torch.saved_frames.fingerprints import PLAIN, Fingerprints

# Takes the frame's locals, and gives None if all guards hold, or else the row of one that fails, or what it is about.
Check = Callable[[dict[str, Any]], int | str | None]
_SHARED_BY_CHANCE = tuple, frozenset, types.CodeType, *PLAIN


class RowDescriber:
    """Describes the rows of one table, in their order."""

    def __init__(self, fingerprints: Fingerprints) -> None:
        self._fingerprints = fingerprints
        self._first_rows: dict[int, int] = {}  # by the address of their values, which the caller keeps alive

    def describe(self, number: int, row: Row, value: Any) -> object:
        if row.role is Role.PATH:
            first = None if type(value) in _SHARED_BY_CHANCE else self._first_rows.setdefault(id(value), number)
            return self._fingerprints.outline(value), first
        if row.role is Role.TENSOR:
            return _tensor(*value)
        return None if row.role is Role.VERSION else self._fingerprints.exact(value)


def _tensor(tensor: torch.Tensor, geometry: Any) -> object:
    numbers = zip((*geometry[0], *geometry[1]), (*tensor.shape, *tensor.stride()), strict=False)
    fits = tensor.ndim == len(geometry[0]) and all(constant in (None, number) for constant, number in numbers)
    keys = dynamo_guards.dispatch_keys(tensor).raw_repr()
    return fits, str(tensor.dtype), str(tensor.device), tensor.requires_grad, keys


def check_code(rows: Sequence[Row]) -> types.CodeType:
    """The code of a `Check`. It reads the expected value of row `n` from the global `e<n>`."""
    tensors = ", ".join(f"v{row.operands[0]}" for row in rows if row.role is Role.TENSOR)
    lines, last_lines = ["if not is_state_unchanged(): return 'the global state'"], list[str]()
    needed: set[int] = set()
    for number, row in reversed(list(enumerate(rows))):
        if row.role is not Role.PATH or number in needed:
            needed.update(row.operands)
    for number, row in enumerate(rows):
        text = written(row, "v{}".format)
        if row.role is Role.PATH:
            lines += [f"v{number} = {text}"] if number in needed else []
        elif row.role is not Role.TENSOR:
            line = f"if ({text}) {'is not' if row.role is Role.SAME else '!='} e{number}: return {number}"
            (last_lines if row.role is Role.SIZES else lines).append(line)
    lines.append(f"if not tensors_fit({tensors}): return 'the size, strides, dtype or device of a tensor'")
    module = compile("\n ".join(["def check(L):", *lines, *last_lines]), "<guards>", "exec")
    return next(constant for constant in module.co_consts if isinstance(constant, types.CodeType))


def bound_check(code: types.CodeType, rows: Sequence[Row], values: Sequence[Any], frame_globals: Any) -> Check:
    """Holds as long as the rows keep these values, and PyTorch's global state stays as it is now."""
    tensors = [value for row, value in zip(rows, values, strict=True) if row.role is Role.TENSOR]
    names = helpers() | {
        "G": frame_globals,
        "is_state_unchanged": dynamo_guards.global_state_check(),
        "tensors_fit": dynamo_guards.tensor_check(*map(list, zip(*tensors, strict=True))),
    }
    for number, (row, value) in enumerate(zip(rows, values, strict=True)):
        if row.role not in (Role.PATH, Role.TENSOR):
            names[f"e{number}"] = value
    return types.FunctionType(code, names)
