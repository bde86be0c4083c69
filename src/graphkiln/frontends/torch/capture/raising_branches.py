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


def require_truth(condition: Any, expected: bool) -> None:
    if not isinstance(condition, torch.Tensor):
        condition = torch.full((), condition, dtype=torch.float64, device="cpu")
    torch.ops.aten._assert_async.msg(condition.bool() == expected, _WHY)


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


def step(stock: Callable[[Any], bool], tx: Any) -> bool:
    jump = None if tx.instruction_pointer is None else tx.instructions[tx.instruction_pointer]
    is_branch = jump and jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("IF_TRUE", "IF_FALSE"))
    if jump and is_branch and tx.output.is_root_tracer() and _depends_on_data(condition := tx.stack[-1].realize()):
        staying, jumping = _raises(tx, tx.instruction_pointer + 1), _raises(tx, tx.indexof[jump.target])
        if staying != jumping:
            expected = staying == jump.opname.endswith("IF_TRUE")
            tx.output.create_proxy("call_function", require_truth, (condition.as_proxy(), expected), {})
            tx.stack[-1] = dynamo.ConstantVariable.create(expected)
    return stock(tx)


def raising_branches(module: fx.GraphModule) -> dict[fx.Node, str]:
    return dict.fromkeys(module.graph.find_nodes(op="call_function", target=require_truth), _WHY)
