"""Turns `if tensor: raise ...` into a check inside the graph, so that validating data does not split a whole step.

A step whose check fails has changed nothing. It runs again eagerly, and so raises the user's own error.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from graphkiln.compat import dynamo
from graphkiln.frontends.torch.aten.fx_graphs import example_of

_WHY = "a branch on a tensor's value raises an error"
_ENDS = "JUMP", "RETURN", "RAISE", "YIELD", "FOR_ITER"


def require_truth(condition: Any, expected: bool, message: str) -> None:
    if not isinstance(condition, torch.Tensor):
        condition = torch.full((), condition, dtype=torch.float64, device="cpu")
    torch.ops.aten._assert_async.msg(condition.bool() == expected, message)


def _raises(tx: Any, start: int) -> bool:
    """Whether the straight code from this instruction on ends in `raise`. Dynamo has its own form of `assert`."""
    names = (instruction.opname for instruction in itertools.islice(tx.instructions, start, None))
    last = next(name for name in names if name == "LOAD_ASSERTION_ERROR" or any(end in name for end in _ENDS))
    return bool(last == "RAISE_VARARGS")


def _depends_on_data(variable: Any) -> bool:
    if isinstance(variable, dynamo.SymNodeVariable):
        return bool(free_unbacked_symbols(variable.sym_num))
    if type(variable) is not dynamo.TensorVariable:
        return False
    count = example_of(variable.as_proxy().node).numel()
    return isinstance(count, int) and count == 1


def branch_on_data(tx: Any) -> int | None:
    """The position of the jump, if the next instruction asks for the truth of a value that data decides."""
    if (position := tx.instruction_pointer) is None or not tx.output.is_root_tracer():
        return None
    position += tx.instructions[position].opname == "TO_BOOL"
    name = tx.instructions[position].opname
    is_branch = name.startswith("POP_JUMP") and name.endswith(("IF_TRUE", "IF_FALSE"))
    return position if is_branch and _depends_on_data(tx.stack[-1].realize()) else None


def assume_truth(tx: Any, expected: bool, message: str) -> None:
    """The trace takes one way at such a branch, and the graph checks that."""
    tx.output.create_proxy("call_function", require_truth, (tx.stack[-1].as_proxy(), expected, message), {})
    tx.stack[-1] = dynamo.ConstantVariable.create(expected)


def step(stock: Callable[[Any], bool], tx: Any) -> bool:
    if (position := branch_on_data(tx)) is not None:
        jump = tx.instructions[position]
        if (staying_raises := _raises(tx, position + 1)) != _raises(tx, tx.indexof[jump.target]):
            assume_truth(tx, staying_raises == jump.opname.endswith("IF_TRUE"), _WHY)
    return stock(tx)


def raising_branches(module: fx.GraphModule) -> dict[fx.Node, str]:
    checks = module.graph.find_nodes(op="call_function", target=require_truth)
    return {check: _WHY for check in checks if check.args[-1] == _WHY}
