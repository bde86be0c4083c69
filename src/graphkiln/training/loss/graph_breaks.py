"""Says what broke the graph in the terms of the user's code. Dynamo's messages speak of its own internals."""

import re
import traceback
from collections.abc import Sequence

from graphkiln.frontends.torch.aten.naming import innermost_user_line, is_library
from graphkiln.ir.locations import portable

# By a pattern in Dynamo's message. The first that matches holds.
_CONSTRUCTS = {
    r"Data-dependent (branching|assertion)|generic_jump": "Data-dependent control flow, a branch on a tensor's value",
    r"Could not guard on data-dependent": "Data-dependent control flow, a branch on a number that comes from a tensor",
    r"Could not extract specialized integer": "a count or a size that comes from a tensor's values is needed in Python",
    r"Operator `(?:aten\.)?([\w.]+?)(?:\.default)?`'s output shape": r"the op \1, whose result's shape depends on data",
    r"Operator `(?:aten\.)?([\w.]+?)(?:\.default)?` has a non-Tensor": r"the op \1, which gives a Python value",
    r"Tensor\.tolist\(\)": "a call of tolist on a float tensor",
    r"Skip (?:calling|inlining) function `<function ([\w.<>]+)": r"a call of \1, which is under torch.compiler.disable",
    r"module: ([\w.]+), qualname: ([\w.<>]+)": r"a call of \1.\2, which cannot be traced",
    r"qualname: ([\w.<>]+)": r"a call of \1, which cannot be traced",
    r"trace builtin operator `(\w+)`": r"a call of \1, which cannot be traced with these arguments",
    r"trace method `(\w+)` of class `(\w+)`": r"a call of \2.\1, which cannot be traced",
    r"logging\.Logger method": "a logger's method whose result is needed",
    r"Promised": "a use of a metric's result other than logging it",
    r"HigherOrderOperator: Mutating|HOP: Unsafe side effect": "a side effect inside a checkpoint, a branch or a loop",
}


def places_of(frames: Sequence[traceback.FrameSummary]) -> tuple[str | None, str]:
    """The user's own line, and words for the line of an installed package that it has led to."""
    own = [frame for frame in frames if "-packages/" not in frame.filename and not is_library(frame.filename)]
    line, innermost = (innermost_user_line("".join(traceback.format_list(x))) for x in (own or frames, frames))
    return line, f", in {portable(innermost)}" if innermost and innermost != line else ""


def construct_in(message: str) -> str:
    own_words = message.partition("from user code:")[0].strip()
    for pattern, construct in _CONSTRUCTS.items():
        if found := re.search(pattern, own_words):
            return found.expand(construct)
    title = own_words.partition("\n")[0]
    explanation = re.search(r"Explanation: (.+)", own_words)
    return f"{title}: {explanation[1].rstrip('. ')}" if explanation else title
