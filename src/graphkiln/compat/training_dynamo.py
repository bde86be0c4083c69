"""The parts of Dynamo that `train_step` needs: its frame evaluation, its settings, its caches and places to patch."""

import functools
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import CodeType, FrameType
from typing import Any

import torch

from graphkiln.compat import dynamo_cache
from graphkiln.compat.patches import configured, patch_point, patched
from graphkiln.compat.probes import TORCH_VERSION, probe, require

# PyTorch 2.11 tries to write `ignore_logging_functions` into its own metrics, and prints a traceback when it cannot.
logging.getLogger("torch._dynamo.metrics_context").addFilter(lambda entry: "_lru_cache_wrap" not in str(entry.exc_info))

with probe():
    from torch._C._dynamo.eval_frame import set_eval_frame
    from torch._dynamo import eval_frame

    require(eval_frame, "_stance")
    # What `torch.compiler.set_stance` has set. Steady calls read it, so it is no Python function.
    current_stance = functools.partial(getattr, eval_frame, "_stance")
with probe():
    from torch._dynamo import graph_break_hints

    USER_ERROR_HINT = graph_break_hints.USER_ERROR[0]
with probe():
    from torch._dynamo import config

    def complete_guards() -> AbstractContextManager[Any]:
        """Without these settings, Dynamo misses a module hook that is added, or a parameter that is cast or frozen."""
        settings = {"skip_nnmodule_hook_guards": False, "skip_tensor_guards_with_matching_dict_tags": False}
        return configured(config, settings)

    def whole_step_settings(loaded_frames: int) -> AbstractContextManager[Any]:
        loggers = {getattr(logging.Logger, name, None) for name in ("warning_once", "info_once")} - {None}
        settings = {
            "trace_autograd_ops": True,
            "allow_rnn": True,
            "allow_unspec_int_on_nn_module": True,  # Or a module that counts its calls would compile at each.
            "record_runtime_overhead": False,
            "ignore_logging_functions": config.ignore_logging_functions | loggers,
            # Varying sizes alone can take five compilations.
            "recompile_limit": max(2 * config.recompile_limit - loaded_frames, 0),
        }
        return configured(config, settings)


with probe():
    from torch._dynamo import eval_frame

    _fullgraph_calls: list[None] = []

    @contextmanager
    def fullgraph_call() -> Iterator[None]:
        """Surrounds a call with `fullgraph=True`, for which PyTorch 2.11 switches Dynamo off in the whole process.

        Each call puts back what it found, so two that overlap would leave it off.
        """
        _fullgraph_calls.append(None)
        try:
            yield
        finally:
            _fullgraph_calls.pop()
            if TORCH_VERSION < "2.12" and not _fullgraph_calls:
                require(eval_frame, "set_eval_frame_override")(require(eval_frame, "_EvalFrameOverride").NONE)


with probe():
    from torch._dynamo import config
    from torch._dynamo.variables.builder import VariableBuilder

    def _wrap_number(stock: Any, builder: Any, *args: Any, **kwargs: Any) -> Any:
        is_attribute = "." in builder.source.name
        with configured(config, {"assume_static_by_default": True} if is_attribute else {}):
            return stock(builder, *args, **kwargs)

    _NUMBER_WRAPPERS = patch_point(VariableBuilder, "wrap_symint"), patch_point(VariableBuilder, "wrap_symfloat")

    @contextmanager
    def attributes_static_until_changed() -> Iterator[None]:
        """Under `dynamic=True`, a head's width and every other setting of a model would be a symbol too."""
        with _NUMBER_WRAPPERS[0](_wrap_number), _NUMBER_WRAPPERS[1](_wrap_number):
            yield


with probe():
    from torch._dynamo.output_graph import OutputGraph

    patch_new_graph = patch_point(OutputGraph, "__init__")
with probe():
    from torch._dynamo.variables import TensorVariable, builtin

    # PyTorch 2.13 gave it a class. The shared class caches its `call_setattr`, so a patch there may never be seen.
    SETATTR: tuple[type, str] = getattr(builtin, "SetAttrBuiltinVariable", builtin.BuiltinVariable), "call_function"
    patch_setattr = patch_point(*SETATTR)
    patch_tensor_method = patch_point(TensorVariable, "call_method")

    def mark_requires_grad(variable: TensorVariable) -> None:
        require(variable, "requires_grad")
        variable.requires_grad = True


with probe():
    from torch._dynamo import trace_rules

    trace_rules.add(patched.__module__)  # These patches stand in the way of code that Dynamo is compiling.
    patch_autograd_engine = patch_point(torch.autograd, "_engine_run_backward")
    patch_loss_scaling = patch_point(torch.amp.GradScaler, "scale")
    patch_first_loss_scaling = patch_point(torch.amp.GradScaler, "_lazy_init_scale_growth_tracker")
with probe():
    from torch._dynamo import convert_frame, utils
    from torch._dynamo.resume_execution import ContinueExecutionCache

    def is_dynamos(frame: FrameType) -> bool:
        """Whether the frame compiles code, or runs a function under `torch.compile`."""
        return frame.f_code.co_name == dynamo_cache.WRAPPER_NAME or frame.f_globals is vars(convert_frame)

    def with_continuations(code: CodeType) -> list[CodeType]:
        """Dynamo makes a function for what follows each graph break."""
        continuations = ContinueExecutionCache.cache.get(code, {}).values()
        return [code, *(member for continuation in continuations for member in with_continuations(continuation))]

    def original_code(code: CodeType) -> CodeType:
        """The user's function, of which `code` may be a continuation."""
        resumed = ContinueExecutionCache.generated_code_metadata.get(code)
        original: CodeType = resumed.code if resumed else code
        return original

    def forget_continuations(code: CodeType) -> None:
        utils.guard_failures.pop(code, None)
        ContinueExecutionCache.cache._remove_id(id(code))

    def remove_added_globals(rewritten: CodeType) -> None:
        """A graph lies among the user's globals until the rewritten code goes, which Dynamo's tracebacks prevent."""
        if rewritten in utils.CleanupManager.instance:
            utils.CleanupManager.instance._remove_id(id(rewritten))
