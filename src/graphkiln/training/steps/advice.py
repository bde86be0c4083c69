"""Tells the user that a step is not one program, and what to try."""

import re
import warnings

from graphkiln.frontends.fallbacks import Fallback
from graphkiln.ir.locations import line_of, quoted

# By a pattern in the cause, which may come as text from Dynamo or from another rank. The first that matches holds.
_ADVICE = {
    "optimizer .* closure": "Such an optimizer always runs in PyTorch.",
    "optimizer .* (a tensor's value|from a tensor)": "Keep the value in a tensor, and choose with torch.where.",
    "optimizer .* is divided": "Use one of the optimizers that can be sharded, with no hook on its step.",
    "optimizer .* (new at each step|no guard can follow|calls|changes the length)": (
        "Move that out of the optimizer's step and its hooks, and pass numbers in through its param_groups."
    ),
    "rare way": "Only calls like this one are slower. Leave such batches out to avoid it.",
    "graph break: Data-dependent": "Use torch.where or torch.cond, or return the value and test it after the step.",
    "graph break: (a count|the op)": "Use a mask and an op whose shape is fixed, or compute it before the step.",
    "graph break: a use of a metric": "Return what the metric needs, and call it after the step.",
    "graph break": "Move that line out of loss_fn: pass in what it computes, or return what it needs.",
    "calls backward": "Add that term to the loss instead. torch.autograd.grad compiles.",
    "hook": "Remove the hook. Forward hooks on single modules compile.",
    "anomaly": "Switch it off once the fault is found.",
    "is differentiable": "Make the optimizer without that setting.",
    "not one of the optimizer's": "Compute that tensor inside loss_fn, or detach it.",
    "share|overlap|twice": "Tie weights by sharing one Parameter, and clone an input that is a view of a weight.",
    "[Ss]parse": "Drop sparse=True unless the table is huge.",
    "recompile limit": "graphkiln.explain(step) says what changed between calls. Keep that out of loss_fn.",
    "stance|switched off": "Call the step where torch.compile is allowed to work.",
}
_OTHERWISE = "graphkiln.explain(step) shows what did compile. Rewrite that part, or move it out of loss_fn."


def located(fallback: Fallback) -> str:
    place = ": ".join(filter(None, (fallback.source, quoted(fallback.source))))
    return f"{fallback.why} (at {place})"


def explained(fallback: Fallback) -> str:
    advice = next((advice for cause, advice in _ADVICE.items() if re.search(cause, fallback.why)), _OTHERWISE)
    return f"train_step cannot make one compiled program: {located(fallback)}. {advice}"


def consequence(what: str, lost_budget: int | None) -> str:
    loss = "" if lost_budget is None else f" It then does not keep its memory_budget of {lost_budget} bytes."
    return f"Until then {what}, with the same result but more slowly.{loss}"


def warn(fallback: Fallback, memory_budget: int | None) -> None:
    file, _, number = (line_of(fallback.source) or "train_step:0").rpartition(":")
    message = f"{explained(fallback)} {consequence(fallback.what, memory_budget)}"
    warnings.warn_explicit(message, UserWarning, file, int(number))
