"""Has Dynamo trace the current frame again, with patches that last until the frame is compiled.

A backend is first called when the trace is over, so this is its only way to steer one. Frames that need no steering are
traced once, by an unpatched Dynamo.
"""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import fx

from graphkiln.compat import dynamo
from graphkiln.frontends.fallbacks import Fallback
from graphkiln.frontends.torch.aten.naming import innermost_user_line
from graphkiln.frontends.torch.capture.usage import CompiledParts, note_use

_EAGER = "some code runs eagerly"


def _place_of(node: fx.Node) -> tuple[str, str | None]:
    """Equal for the same call in two traces."""
    return getattr(node.target, "__name__", str(node.target)), node.stack_trace


def refusal_at(node: fx.Node, why: str) -> Fallback:
    return Fallback(_EAGER, why, innermost_user_line(node.stack_trace or ""))


class Retrace:
    """A repeated trace of one frame, with graph breaks at chosen calls.

    Without `may_break`, it only records the first place that would need one.
    """

    def __init__(self, may_break: bool) -> None:
        self.may_break = may_break
        self._refusals: dict[Any, Fallback] = {}  # by attempt, since Dynamo also restarts by itself
        self._refused_calls: dict[tuple[str, str | None], str] = {}
        dynamo.patch_until_compiled(dynamo.patch_proxy_creation, self._create_proxy)

    @property
    def refusal(self) -> Fallback | None:
        return self._refusals.get(dynamo.current_translator())

    def refuse(self, why: str, source: str | None = None) -> None:
        """Leaves what Dynamo is now tracing to eager."""
        translator = dynamo.current_translator()
        frame = translator.output.current_tx.frame_summary()
        source = source or innermost_user_line(f'File "{frame.filename}", line {frame.lineno}')
        refusal = Fallback(_EAGER, why, source)
        if not self.may_break:
            self._refusals.setdefault(translator, refusal)
            return
        note_use(CompiledParts(eager_code=[refusal]))
        dynamo.break_graph(why)

    def refuse_calls(self, reasons: dict[fx.Node, str]) -> bool:
        """In the next trace, the graph breaks at these calls. Tells whether any of them is new."""
        known = len(self._refused_calls)
        self._refused_calls |= {_place_of(node): why for node, why in reasons.items()}
        return len(self._refused_calls) > known

    def _create_proxy(self, stock: Callable[..., fx.Proxy], *args: Any, **kwargs: Any) -> fx.Proxy:
        proxy = stock(*args, **kwargs)
        if why := self._refused_calls.get(_place_of(proxy.node)):
            self.refuse(why, refusal_at(proxy.node, why).source)
        return proxy

    def restart(self) -> NoReturn:
        dynamo.restart_trace("graphkiln corrects the trace")
