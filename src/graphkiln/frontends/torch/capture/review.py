"""Checks each graph from Dynamo for differences from eager, and asks for a corrected trace if it finds any."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from graphkiln.compat.dynamo import guard_signs_of_zeros, translator_of
from graphkiln.frontends.fallbacks import Fallback
from graphkiln.frontends.torch.capture import custom_functions, first_trace, numpy_calls  # noqa: F401
from graphkiln.frontends.torch.capture.backward_state import BackwardState, may_read_state_late
from graphkiln.frontends.torch.capture.checkpoints import unfaithful_checkpoints
from graphkiln.frontends.torch.capture.exception_handlers import dead_calls, handled_calls, reporting_failures
from graphkiln.frontends.torch.capture.raising_branches import raising_branches
from graphkiln.frontends.torch.capture.retrace import Retrace, refusal_at
from graphkiln.frontends.torch.tracing.eager_checks import phase_checked_calls

_KEY = "graphkiln_review"  # on Dynamo's speculation log, which all traces of one frame share


class Verdict(NamedTuple):
    """The result of reviewing one graph."""

    refusal: Fallback | None = None  # why the graph must not run
    handler: Fallback | None = None  # why an error of the graph is not the program's last word
    state: BackwardState | None = None

    def completed(
        self, run: Callable[..., Any], module: fx.GraphModule, as_error: Callable[[Fallback], Exception]
    ) -> Callable[..., Any]:
        """Adds to the compiled graph what its calls must still do, which for most graphs is nothing."""
        if self.state:
            run = self.state.watched(numpy_calls.with_numpy_scalars(run, module))
        return reporting_failures(run, self.handler, as_error) if self.handler else run


def review(module: fx.GraphModule, strict: bool, is_whole_step: bool = False) -> Verdict:
    """Call it first in a backend, and let its exceptions pass: they ask Dynamo for another trace.

    What would go wrong is left out of the graph. If `strict` or `fullgraph` forbids that, the verdict tells of it.
    """
    if not (translator := translator_of(module)):
        return Verdict()
    guard_signs_of_zeros(module)
    may_break = not (strict or translator.one_graph)
    refused, handled = unfaithful_checkpoints(module, is_whole_step), handled_calls(module, translator)
    refused |= phase_checked_calls(module)
    handled |= raising_branches(module)
    if not is_whole_step:  # Only AOTAutograd drops an op that may fail because nothing uses its result.
        refused |= handled if may_break else dead_calls(handled)
    if refused and not may_break:
        return Verdict(refusal_at(*next(iter(refused.items()))))
    handler = next((refusal_at(node, why) for node, why in handled.items()), None)
    shared = vars(translator.speculation_log)
    if _KEY in shared:
        retrace, state = shared[_KEY]
        if retrace.refuse_calls(refused) | state.needs_another_trace(module):
            retrace.restart()
        return Verdict(retrace.refusal, handler, state)
    if not (
        refused
        or may_read_state_late(module, translator, caller_runs_backward=not is_whole_step)
        or numpy_calls.uses_numpy(module, translator)
        or custom_functions.may_be_transformed(module, translator)
    ):
        return Verdict(handler=handler)
    retrace = Retrace(may_break)
    shared[_KEY] = retrace, BackwardState(retrace, caller_runs_backward=not is_whole_step)
    numpy_calls.follow_numpy(retrace)
    custom_functions.keep_derivatives(retrace, module)
    retrace.refuse_calls(refused)
    retrace.restart()
