"""Branches on a tensor's value in the code of training frameworks, which their users cannot rewrite.

These test for rare events, such as a NaN or a batch with no labels. The program takes the usual way, and checks that it
was right. A failed program has changed nothing, so that call then runs eagerly.
"""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import fx

from graphkiln.compat import dynamo
from graphkiln.frontends.torch.capture.raising_branches import assume_truth, branch_on_data, require_truth
from graphkiln.ir.locations import captured
from graphkiln.training.loss.obstacles import Obstacle

_FRAMEWORKS = "trl.", "sentence_transformers."
_RARELY_TRUE = "isnan", "isinf", "any", "eq", "logical_not"
_MESSAGE = "a branch on a tensor's value has gone its rare way"


def _step(stock: Callable[..., bool], tx: Any) -> bool:
    if str(tx.f_globals.get("__name__")).startswith(_FRAMEWORKS) and branch_on_data(tx) is not None:
        target = tx.stack[-1].as_proxy().node.target
        guess = getattr(target, "__name__", target) not in _RARELY_TRUE
        assume_truth(tx, guess, f"{_MESSAGE} at {tx.f_code.co_filename}:{tx.lineno}")
    return stock(tx)


def branches_guessed() -> AbstractContextManager[None]:
    return dynamo.patch_instruction_step(_step)


def has_guesses(module: fx.GraphModule) -> bool:
    return bool(module.graph.find_nodes(op="call_function", target=require_truth))


def reporting_wrong_guesses(run: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*inputs: Any) -> Any:
        try:
            return run(*inputs)
        except RuntimeError as error:
            if not (found := re.search(rf"{_MESSAGE} at (.+?:\d+)", str(error))):
                raise
            raise Obstacle(_MESSAGE, captured(found[1]), needs_eager=True) from None

    return checked
