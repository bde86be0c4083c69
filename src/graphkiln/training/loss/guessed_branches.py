"""Branches on a tensor's value in the code of training frameworks, which their users cannot rewrite.

These test for rare events, such as a NaN or a batch with no labels. The program takes the usual way, and checks that it
was right. A failed program has changed nothing, so that call then runs eagerly.
"""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from graphkiln.compat import dynamo
from graphkiln.compat.dynamo import ConstantVariable, TensorVariable
from graphkiln.compat.training_bytecode import SymNodeVariable
from graphkiln.ir.locations import captured
from graphkiln.training.loss.obstacles import Obstacle

_FRAMEWORKS = "trl.", "sentence_transformers."
_RARELY_TRUE = "isnan", "isinf", "any", "eq", "logical_not"
_MESSAGE = "a branch on a tensor's value has gone its rare way"


def _step(stock: Callable[..., bool], tx: Any) -> bool:
    if tx.instruction_pointer is not None and str(tx.f_globals.get("__name__")).startswith(_FRAMEWORKS):
        instruction = tx.instructions[tx.instruction_pointer]
        is_branch = re.fullmatch(r"POP_JUMP\w*_IF_(TRUE|FALSE)|TO_BOOL", instruction.opname)
        if is_branch and _depends_on_data(condition := tx.stack[-1]):
            target = condition.as_proxy().node.target
            guess = getattr(target, "__name__", target) not in _RARELY_TRUE
            arguments = condition.as_proxy(), guess, f"{_MESSAGE} at {tx.f_code.co_filename}:{tx.lineno}"
            tx.output.create_proxy("call_function", require_truth, arguments, {})
            tx.stack[-1] = ConstantVariable.create(guess)
    return stock(tx)


def _depends_on_data(variable: Any) -> bool:
    is_number = isinstance(variable, SymNodeVariable)
    return bool(free_unbacked_symbols(variable.sym_num)) if is_number else isinstance(variable, TensorVariable)


def require_truth(condition: Any, truth: bool, message: str) -> None:
    if not isinstance(condition, torch.Tensor):
        condition = torch.scalar_tensor(condition, dtype=torch.bool, device="cpu")
    torch.ops.aten._assert_async.msg(condition.bool() == truth, message)


def branches_guessed() -> AbstractContextManager[None]:
    return dynamo.patch_instruction_step(_step)


def reporting_wrong_guesses(run: Callable[..., Any], module: fx.GraphModule) -> Callable[..., Any]:
    def checked(*inputs: Any) -> Any:
        try:
            return run(*inputs)
        except RuntimeError as error:
            if not (found := re.search(rf"{_MESSAGE} at (.+?:\d+)", str(error))):
                raise
            raise Obstacle(_MESSAGE, captured(found[1]), needs_eager=True) from None

    return checked if module.graph.find_nodes(op="call_function", target=require_truth) else run
