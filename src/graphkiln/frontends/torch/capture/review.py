"""Reviews each graph that Dynamo hands over, before it is compiled."""

from torch import fx

from graphkiln.diagnostics.report import Fallback
from graphkiln.frontends.torch.capture import custom_functions, numpy_calls
from graphkiln.frontends.torch.capture.backward_state import BackwardState, has_python_backward
from graphkiln.frontends.torch.capture.checkpoints import unfaithful_checkpoints
from graphkiln.frontends.torch.capture.handlers import handled_calls
from graphkiln.frontends.torch.capture.retrace import Retrace
from graphkiln.frontends.torch.dynamo_events import translator_of
from graphkiln.frontends.torch.naming import innermost_user_line

_KEY = "graphkiln_review"  # on Dynamo's speculation log, which all traces of one frame share


def review(
    module: fx.GraphModule, may_break: bool, is_whole_step: bool = False, may_start_again: bool = False
) -> Fallback | None:
    """Call it first in a backend, and let its exceptions pass: they ask Dynamo for another trace.

    With `may_break`, the graph that passes is right. Without, the result tells why it must not run.
    A caller that `may_start_again` runs the frame eagerly if the graph fails, so it needs no help with handlers.
    """
    if not (translator := translator_of(module)):
        return None
    refused = unfaithful_checkpoints(module)
    if not may_start_again:
        refused |= handled_calls(module, translator)
    if refused and not may_break:
        node, why = next(iter(refused.items()))
        return Fallback("some code runs eagerly", why, innermost_user_line(node.stack_trace or ""))
    shared = vars(translator.speculation_log)
    if _KEY in shared:
        retrace, state = shared[_KEY]
        if retrace.refuse_calls(refused) | state.needs_another_trace(module):
            retrace.restart()
        refusal: Fallback | None = retrace.refusal
        return refusal
    if not (
        refused
        or has_python_backward(module)
        or numpy_calls.uses_numpy(module, translator)
        or custom_functions.may_be_transformed(module, translator)
    ):
        return None
    retrace = Retrace(may_break)
    shared[_KEY] = retrace, BackwardState(retrace, caller_runs_backward=not is_whole_step)
    numpy_calls.follow_numpy(retrace)
    custom_functions.keep_derivatives(retrace, module)
    retrace.refuse_calls(refused)
    retrace.restart()
