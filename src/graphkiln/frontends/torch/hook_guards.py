"""Makes Dynamo compile again when a module gains a hook. By default it goes on without calling it."""

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator, tls

GLOBAL_HOOKS = (
    "_global_forward_pre_hooks",
    "_global_forward_hooks",
    "_global_backward_pre_hooks",
    "_global_backward_hooks",
)


def guard_module_hooks() -> None:
    """Call it from a backend. It affects only the graph that is being compiled."""
    if not getattr(tls, "current_tx", None):
        return
    translator = InstructionTranslator.current_tx()
    skipped = [each for each in translator.output.guards if each.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT]
    sources = {each.originating_source for each in skipped}
    if sources:
        modules = translator.import_source("torch.nn.modules.module")
        sources |= {AttrSource(modules, name) for name in GLOBAL_HOOKS}
        install_guard(*(each.make_guard(GuardBuilder.SEQUENCE_LENGTH) for each in sources))
