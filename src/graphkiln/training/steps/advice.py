"""Tells the user that a step is not one program, and what to try."""

import re
import warnings

from graphkiln.frontends.fallbacks import Fallback
from graphkiln.ir.locations import line_of, quoted

# By a pattern in the cause, which may come as text from Dynamo or from another rank. The first that matches holds.
_ADVICE = {
    r"^(on rank \d+, )?graph break": (
        "Move that line out of loss_fn, and return what you want to log. "
        "For a branch on a tensor's value, use torch.where or torch.cond."
    ),
    "calls backward": "Add that term to the loss instead. torch.autograd.grad compiles.",
    "hook": "Remove the hook. Forward hooks on single modules compile.",
    "anomaly": "Switch it off once the fault is found.",
    "not exactly one of|step method": "Use one of the optimizers that compile, with its own step method.",
    "differentiable or capturable": "Make the optimizer without those settings.",
    "not one of the optimizer's": "Compute that tensor inside loss_fn, or detach it.",
    "share|overlap|twice": "Tie weights by sharing one Parameter, and clone an input that is a view of a weight.",
    "[Ss]parse": "Drop sparse=True unless the table is huge.",
    "recompile limit": "graphkiln.explain(step) says what changed between calls. Keep that out of loss_fn.",
    "stance|switched off": "Call the step where torch.compile is allowed to work.",
}
_OTHERWISE = "graphkiln.explain(step) shows what did compile. Rewrite that part, or move it out of loss_fn."


def explained(fallback: Fallback) -> str:
    advice = next((advice for cause, advice in _ADVICE.items() if re.search(cause, fallback.why)), _OTHERWISE)
    place = ": ".join(filter(None, (fallback.source, quoted(fallback.source))))
    return f"train_step cannot make one compiled program: {fallback.why} (at {place}). {advice}"


def warn(fallback: Fallback) -> None:
    file, _, number = (line_of(fallback.source) or "train_step:0").rpartition(":")
    message = f"{explained(fallback)} Until then {fallback.what}, with the same result but more slowly."
    warnings.warn_explicit(message, UserWarning, file, int(number))
