"""The internals of AOTAutograd, which traces the backward pass of Dynamo's graphs ahead of time."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from graphkiln.compat.patches import configured, patched
from graphkiln.compat.probes import IncompatibleTorchError, probe, require, require_in_source

with probe():
    from torch._dynamo.backends.common import aot_autograd as make_backend
with probe():
    from torch._functorch import config
    from torch._functorch.compile_utils import fx_graph_cse as without_common_subexpressions
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    def min_cut_partition(*args: Any, **kwargs: Any) -> tuple[torch.fx.GraphModule, torch.fx.GraphModule]:
        """It leaves common subexpressions to the caller."""
        with configured(config, {"cse": False}):
            return min_cut_rematerialization_partition(*args, **kwargs)


with probe():
    from torch._functorch._aot_autograd import graph_compile

    def scalars_left_alone() -> AbstractContextManager[None]:
        """Skips the pass that turns Python floats into tensors, or else into constants."""
        return patched(graph_compile, "tensorify_python_scalars", lambda *_: None)


with probe():
    from torch._guards import detect_fake_mode
with probe():
    from torch._guards import TracingContext

    def donate_no_buffers() -> None:
        """Call it from a forward compiler. Leave to overwrite saved tensors would forbid `retain_graph`."""
        if metadata := require(TracingContext.get(), "fw_metadata"):
            require(metadata, "bw_donated_idxs")
            metadata.bw_donated_idxs = []


with probe():
    from torch._functorch import config

    def backward_outside_autocast() -> AbstractContextManager[Any]:
        """By default, AOTAutograd takes it that the caller's autocast covers the backward pass too."""
        is_chosen = require(config, "backward_pass_autocast") != "same_as_forward"
        return configured(config, {} if is_chosen else {"backward_pass_autocast": "off"})


with probe():
    from torch._functorch._aot_autograd import runtime_wrappers

    # Under `create_graph=True`, a function of this name calls the backward graph, with grad mode off again.
    DOUBLE_BACKWARD_NAME = require_in_source(runtime_wrappers, "_double_backward")


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Asks AOTAutograd for the inputs as one list."""
    marked = functools.partial(function)
    vars(marked)["_boxed_call"] = True
    return marked


@contextmanager
def absent_gradients_passed(partition: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """A graph that AOTAutograd compiles inside, with the partitioner given back, gets None for such a gradient."""
    earlier, has_backward = set(torch.autograd.Function.__subclasses__()), False

    def split(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_backward
        has_backward = True
        return partition(*args, **kwargs)

    yield split
    made = [
        new for new in torch.autograd.Function.__subclasses__() if new not in earlier and "compiled_fw" in vars(new)
    ]
    if has_backward and not made:
        raise IncompatibleTorchError("AOTAutograd makes no autograd function with a `compiled_fw`")
    for function in made:
        if not require(function, "maybe_subclass_metadata"):  # AOTAutograd cannot unwrap a subclass that is absent.
            _keep_gradients_absent(function)


def _keep_gradients_absent(function: Any) -> None:
    stock = function.forward

    def forward(context: Any, *inputs: Any) -> Any:
        context.set_materialize_grads(False)
        return stock(context, *inputs)

    function.forward = staticmethod(forward)


with probe():
    from torch.nn.modules.module import _global_buffer_registration_hooks

    @contextmanager
    def export_hooks_removed() -> Iterator[None]:
        """A failed export in PyTorch 2.11 leaves its hook on all modules, which then breaks Dynamo's graphs."""
        earlier = set(_global_buffer_registration_hooks)
        try:
            yield
        finally:
            for key in _global_buffer_registration_hooks.keys() - earlier:
                if getattr(_global_buffer_registration_hooks[key], "__module__", "").startswith("torch."):
                    del _global_buffer_registration_hooks[key]
