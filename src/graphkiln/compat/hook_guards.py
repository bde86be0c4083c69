"""Makes Dynamo compile again when a module gains a hook. By default it goes on without calling it."""

import torch

from graphkiln.compat.probes import probe, require

GLOBAL_HOOKS = (
    "_global_forward_pre_hooks",
    "_global_forward_hooks",
    "_global_backward_pre_hooks",
    "_global_backward_hooks",
)


with probe():
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    def guard_module_hooks() -> None:
        """Call it from a backend. It affects only the graph that is being compiled."""
        try:
            translator = require(InstructionTranslator, "current_tx")()
        except AttributeError:  # Dynamo is not tracing, and says so by this or by None.
            return
        skipped = require(GuardBuilder, "EMPTY_NN_MODULE_HOOKS_DICT")
        guards = translator.output.guards if translator else ()
        if sources := {guard.originating_source for guard in guards if guard.create_fn is skipped}:
            for name in GLOBAL_HOOKS:
                require(torch.nn.modules.module, name)
            modules = translator.import_source("torch.nn.modules.module")
            sources |= {AttrSource(modules, name) for name in GLOBAL_HOOKS}
            install_guard(*(source.make_guard(require(GuardBuilder, "SEQUENCE_LENGTH")) for source in sources))
