"""Collects Dynamo's graph breaks and recompilations for the report."""

import linecache
import re
import traceback
from typing import Any

from torch import fx

from graphkiln.compat import dynamo
from graphkiln.frontends.fallbacks import Fallback
from graphkiln.frontends.torch.aten.naming import innermost_user_line, is_library
from graphkiln.ir.locations import captured


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0]


def _code(module: fx.GraphModule) -> Any:
    return (translator := dynamo.translator_of(module)) and translator.f_code


def graph_breaks(module: fx.GraphModule) -> list[Fallback]:
    """The break that ends this graph, and the one that it follows, which no backend hears of if no op came first."""
    if not (code := _code(module)):
        return []
    reasons: list[Any] = [module.compile_subgraph_reason]
    if resumed := re.fullmatch(r"torch_dynamo_resume_in_.*_at_(\d+)", code.co_name):
        place = code.co_filename, int(resumed[1])
        past = dynamo.past_graph_breaks()
        earlier = [reason for reason in past if place in ((at.filename, at.lineno) for at in reason.user_stack)]
        reasons[:0] = earlier[-1:]
    return [
        Fallback(
            "a graph break", _first_line(x.reason), innermost_user_line("".join(traceback.format_list(x.user_stack)))
        )
        for x in reasons
        if x.graph_break
    ]


def recompiles(module: fx.GraphModule) -> list[Fallback]:
    if not (code := _code(module)) or not (reason := dynamo.recompile_reason()):
        return []
    guard, *comments = re.split(r"\s+# ", re.sub(r"^\d+/\d+\S*: ", "", _first_line(reason)))
    # Dynamo leaves off the start of a path, and has read the file in order to quote it.
    places = re.findall(r"^(\S+):(\d+) in ", "\n".join(comments), re.MULTILINE)
    lines = [f"{file}:{number}" for end, number in places for file in list(linecache.cache) if file.endswith(end)]
    lines += [] if is_library(code.co_filename) else [f"{code.co_filename}:{code.co_firstlineno}"]
    return [recompile(guard, next(map(captured, lines), None))]


def recompile(guard: str, line: str | None = None) -> Fallback:
    return Fallback("Dynamo captured the code again", f"this guard failed: {guard}", line)
