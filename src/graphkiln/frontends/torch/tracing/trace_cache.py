"""Caches traces in memory and on disk, keyed by the FX graph, its inputs' metadata and PyTorch's global state."""

import hashlib
import inspect
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from graphkiln.compat import autograd, dispatch, operators, settings
from graphkiln.compat.operators import OperatorBase, OpOverload, OpOverloadPacket
from graphkiln.compat.probes import TORCH_VERSION, IncompatibleTorchError
from graphkiln.compiler.extensions import is_from
from graphkiln.frontends.torch.aten.fx_graphs import body_of
from graphkiln.frontends.torch.aten.layouts import DEVICE_TYPES
from graphkiln.frontends.torch.aten.naming import source_of
from graphkiln.frontends.torch.lowerings import LOWERINGS, VIEWS
from graphkiln.frontends.torch.lowerings.registry import FOREIGN_LOWERINGS
from graphkiln.frontends.torch.tracing.control_ops import CONTROL_OPS
from graphkiln.frontends.torch.tracing.fake_inputs import size_hint, varying_slots
from graphkiln.frontends.torch.tracing.importer import Imported
from graphkiln.frontends.torch.tracing.signature import Slot
from graphkiln.runtime import cache

_BUILT_IN_PACKAGES = ("torch", "_operator", "operator", "builtins", "math", "graphkiln")
_BUILT_IN_NAMESPACES = ("aten", "prims", "graphkiln")
_PLAIN_ARGUMENTS = (fx.Node, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.layout,
                    torch.memory_format)  # fmt: skip
_TRACED_KEYS = re.compile("Autograd|Autocast|Composite")  # of the dispatcher, whose kernels run on fake tensors
_MAX_SPECIALISATIONS = 8  # A lookup reads through all that share a key.
_MAX_IN_MEMORY = 64
_in_memory: dict[str, Imported] = {}
# For each number that is symbolic: its expression, and whether that is a bare symbol.
Symbols = Mapping[Slot, tuple[str, bool]]


def _is_built_in(node: fx.Node) -> bool:
    if body := body_of(node):
        return all(map(_is_built_in, body.graph.nodes))
    arguments: list[Any] = []
    fx.node.map_aggregate((node.args, node.kwargs), arguments.append)
    if node.op in ("get_attr", "call_module") or not all(isinstance(x, _PLAIN_ARGUMENTS) for x in arguments):
        return False
    target = node.target
    if isinstance(target, str):
        return node.op != "call_method" or _is_stock(getattr(torch.Tensor, target, None))
    if target in CONTROL_OPS or target is operators.function_apply:  # Their bodies are judged by themselves.
        return True
    if isinstance(target, OpOverload | OpOverloadPacket):
        return str(target).partition(".")[0] in _BUILT_IN_NAMESPACES or _is_lowered_by_name(target)
    if inspect.isfunction(target) and getattr(inspect.getmodule(target), target.__name__, None) is not target:
        return False  # A closure's name does not tell what it does.
    return not isinstance(target, OperatorBase) and _is_stock(target)


def _is_lowered_by_name(op: Any) -> bool:
    return f"{str(op).removesuffix('.default')}.default" in FOREIGN_LOWERINGS


def _is_stock(code: Any) -> bool:
    return is_from(code, *_BUILT_IN_PACKAGES)


def _is_extended() -> bool:
    """Whether a user's code may run in a trace of PyTorch's own ops."""
    table: list[tuple[Any, Any]] = list(operators.decomposition_table.items())
    decompositions = (code for op, code in table if op.namespace in _BUILT_IN_NAMESPACES)
    modes = *dispatch.function_modes(), *dispatch.dispatch_modes()
    kernels = (name.split("/") for name in list(operators.python_registrations))
    return (
        not all(map(_is_stock, {*LOWERINGS.values(), *VIEWS.values(), *decompositions, *map(type, modes)}))
        or any(namespace == "aten" and _TRACED_KEYS.match(key) for namespace, _, key in kernels)
        or bool(torch.is_grad_enabled() and autograd.saved_tensors_hooks(False))
    )


def graph_key(module: fx.GraphModule, *also: object) -> str | None:
    """Names a graph for `trace`, or gives None if its meaning depends on code outside PyTorch.

    The texts of `also` must tell apart the different functions that the caller makes of one graph.
    """
    nodes = list(module.graph.nodes)
    if not all(map(_is_built_in, nodes)):
        return None
    numbers = {node: number for number, node in enumerate(nodes)}  # Dynamo's names vary between runs.

    def describe(node: fx.Node) -> object:
        if node.op == "placeholder":
            return None
        if body := body_of(node):
            return graph_key(body)
        arguments = fx.node.map_arg((node.args, node.kwargs), lambda operand: {"node": numbers[operand]})
        return node.op, operators.target_name(node.target), arguments, source_of(node)

    return hashlib.sha256(repr(([describe(node) for node in nodes], also)).encode()).hexdigest()


def _global_state() -> object:
    attention = torch.backends.cuda  # These flags steer the CPU's attention too.
    return (
        TORCH_VERSION,
        torch.version.git_version,
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_anomaly_enabled(),
        [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in DEVICE_TYPES],
        torch.is_autocast_cache_enabled(),
        torch.backends.cudnn.enabled,
        torch.cuda.is_initialized() and (torch.cuda.current_device(), torch.cuda.get_device_capability()),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        settings.fills_uninitialized_memory(),
        torch.backends.mkldnn.enabled,
        settings.is_nnpack_enabled(),
        torch.backends.opt_einsum.enabled and torch.backends.opt_einsum.strategy,
        settings.attention_priority_order(),
        torch.backends.cpu.get_cpu_capability(),
        attention.flash_sdp_enabled(),
        attention.math_sdp_enabled(),
        attention.mem_efficient_sdp_enabled(),
        attention.cudnn_sdp_enabled(),
        attention.fp16_bf16_reduction_math_sdp_allowed(),
    )


def cacheable_state() -> object:
    """None if a trace may depend on something that its key cannot hold."""
    try:
        return None if _is_extended() else _global_state()
    except IncompatibleTorchError:
        return None


def symbols_of(inputs: Sequence[Any], examples: Sequence[Any]) -> Symbols:
    slots = varying_slots(inputs, examples).items()
    return {slot: (str(expression), expression.is_Symbol) for slot, expression in slots if expression is not None}


def _input_metadata(inputs: Sequence[Any], symbols: Symbols) -> object:
    """What is constant about the inputs, and which of their sizes are the same symbol."""
    names: dict[str, int] = {}

    def number(slot: Slot) -> object:
        if slot not in symbols:
            return slot.read(inputs)
        expression, is_symbol = symbols[slot]
        return names.setdefault(expression, len(names)), is_symbol and size_hint(slot.read(inputs))

    def describe(position: int, given: Any) -> object:
        if not isinstance(given, torch.Tensor):
            return number(Slot(position, "value"))
        numbers = [number(Slot(position, part, i)) for part in ("size", "stride") for i in range(given.ndim)]
        return given.dtype, given.device, given.requires_grad, numbers

    return list(itertools.starmap(describe, enumerate(inputs)))


def cached(key: str | None, inputs: Sequence[Any], symbols: Symbols, make: Callable[[], Imported]) -> Imported:
    """The first stored specialisation whose guards hold, or else a new one."""
    if key is None or not (state := cacheable_state()):
        return make()
    circumstances = repr((state, _input_metadata(inputs, symbols)))
    number = 0
    while stored := _stored(name := cache.cache_key(key, circumstances, str(number))):
        if stored.signature.sizes_for(inputs) is not None:
            return stored
        number += 1
    imported = make()
    if number < _MAX_SPECIALISATIONS:
        cache.write("traces", name, imported.to_json().encode())
        _remember(name, imported)
    return imported


def _stored(name: str) -> Imported | None:
    if not (imported := _in_memory.get(name)) and (text := cache.read("traces", name)):
        _remember(name, imported := Imported.from_json(text.decode()))
    return imported


def _remember(name: str, imported: Imported) -> None:
    if len(_in_memory) >= _MAX_IN_MEMORY:
        _in_memory.clear()
    _in_memory[name] = imported
