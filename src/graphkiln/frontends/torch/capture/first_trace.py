"""Corrections that must be in force from a frame's first trace, since they cannot wait until a backend is called."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from graphkiln.compat import dynamo
from graphkiln.compat.collector import collector_paused
from graphkiln.compiler.progress import showing
from graphkiln.frontends.torch.aten.ctc_loss import ctc_loss
from graphkiln.frontends.torch.capture.custom_functions import apply_whole_if_transformed
from graphkiln.frontends.torch.capture.restored_writes import RestoredWrites

_BACKEND_NAMES = "graphkiln", "compile_graph", "graphkiln_train_step", "_compile_piece"


def _fake_value(stock: Callable[..., Any], node: fx.Node, *args: Any, **kwargs: Any) -> Any:
    if node.op == "call_function" and node.target is functional.ctc_loss:
        node.target = ctc_loss
    try:
        return dynamo.unobserved(stock, node, *args, **kwargs)
    except dynamo.FAKE_FAILURES:  # Eager raises the op's own error, where the program's handlers can catch it.
        if dynamo.current_translator().one_graph:
            raise
    dynamo.break_graph("an op fails on the shapes or dtypes of its operands")


def _call_torch(stock: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if function.value is torch.backends.cudnn.flags and not args and kwargs.keys() <= {"enabled"}:
        return dynamo.NullContextVariable()  # It only picks among PyTorch's kernels, as is usual around a CTC loss.
    return stock(function, tx, args, kwargs)


def _call_hook_handle(stock: Callable[..., Any], handle: Any, *args: Any, **kwargs: Any) -> Any:
    if dynamo.is_hook_in_graph(handle):
        dynamo.break_graph("a hook is removed from a tensor that the graph computes")
    return stock(handle, *args, **kwargs)


def _method_has(stock: Callable[..., Any], method: Any, tx: Any, name: str) -> Any:
    """Dynamo asks the method's function instead."""
    return dynamo.ConstantVariable.create(True) if name in ("__func__", "__self__") else stock(method, tx, name)


def _patch_frame(backend_name: str | None) -> None:
    if backend_name in _BACKEND_NAMES:
        for context in (showing("tracing the Python code"), collector_paused(), dynamo.debug_texts_skipped()):
            dynamo.enter_until_compiled(context)
        writes = RestoredWrites()
        dynamo.patch_until_compiled(dynamo.patch_checkpoint_call, writes.call_checkpoint)
        dynamo.patch_until_compiled(dynamo.patch_attribute_store, writes.store_attr)
        dynamo.patch_until_compiled(dynamo.patch_function_apply, apply_whole_if_transformed)
        dynamo.patch_until_compiled(dynamo.patch_fake_value, _fake_value)
        dynamo.patch_until_compiled(dynamo.patch_torch_call, _call_torch)
        dynamo.patch_until_compiled(dynamo.patch_method_hasattr, _method_has)
        dynamo.patch_until_compiled(dynamo.patch_hook_handle_call, _call_hook_handle)
        dynamo.follow_attribute_writes()
    if backend_name == "_compile_piece":
        dynamo.leave_unread_items_unguarded()


dynamo.call_before_each_frame(_patch_frame)
