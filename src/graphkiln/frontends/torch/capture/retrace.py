"""Has Dynamo trace the current frame again, with patches that last until the frame is compiled.

A backend is first called when the trace is over, so this is its only way to steer one. Frames that need no steering are
traced once, by an unpatched Dynamo.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn

from torch import fx
from torch._dynamo import exc
from torch._dynamo.callback import callback_handler
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.symbolic_convert import InstructionTranslator

from graphkiln.compat.patches import Replacement, patched
from graphkiln.frontends.fallbacks import Fallback
from graphkiln.frontends.torch.aten.naming import innermost_user_line
from graphkiln.frontends.torch.capture.usage import CompiledParts, note_use

_EAGER = "some code runs eagerly"
_patches = ExitStack()  # Dynamo compiles one frame at a time.


def patch_until_compiled(owner: Any, name: str, replacement: Replacement) -> None:
    """Call it while Dynamo compiles a frame."""
    if _remove_patches not in callback_handler.end_callbacks:
        callback_handler.register_end_callback(_remove_patches)
    _patches.enter_context(patched(owner, name, replacement))


def _remove_patches(_: Any) -> None:
    callback_handler.remove_end_callback(_remove_patches)
    _patches.close()


def _place_of(node: fx.Node) -> tuple[str, str | None]:
    """Equal for the same call in two traces."""
    return getattr(node.target, "__name__", str(node.target)), node.stack_trace


def refusal_at(node: fx.Node, why: str) -> Fallback:
    return Fallback(_EAGER, why, innermost_user_line(node.stack_trace or ""))


class Retrace:
    """Unless it `may_break` the graph, it only remembers the first thing that eager would have to run."""

    def __init__(self, may_break: bool) -> None:
        self.may_break = may_break
        self._refusals: dict[Any, Fallback] = {}  # by attempt, since Dynamo also restarts by itself
        self._refused_calls: dict[tuple[str, str | None], str] = {}
        patch_until_compiled(SubgraphTracer, "create_proxy", self._create_proxy)

    @property
    def refusal(self) -> Fallback | None:
        return self._refusals.get(InstructionTranslator.current_tx())

    def refuse(self, why: str, source: str | None = None) -> None:
        """Leaves what Dynamo is now tracing to eager."""
        translator = InstructionTranslator.current_tx()
        frame = translator.output.current_tx.frame_summary()
        source = source or innermost_user_line(f'File "{frame.filename}", line {frame.lineno}')
        refusal = Fallback(_EAGER, why, source)
        if not self.may_break:
            self._refusals.setdefault(translator, refusal)
            return
        note_use(CompiledParts(eager_code=[refusal]))
        exc.unimplemented(gb_type=why, context="", explanation="graphkiln leaves this to eager PyTorch.", hints=[])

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
        InstructionTranslator.current_tx().speculation_log.clear()  # The next trace takes other turns.
        # Dynamo takes any other kind of restart for a failure of the backend.
        raise exc.TensorifyScalarRestartAnalysis(restart_reason="graphkiln corrects the trace")
