"""What Dynamo knows of a frame that it has compiled: its guards, and what its trace took for granted without one."""

import functools
import importlib.metadata
import importlib.util
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import torch

from graphkiln.compat.patches import patch_point
from graphkiln.compat.probes import NEWEST_TESTED, TORCH_VERSION, IncompatibleTorchError, probe, require

# Dynamo adds or wraps these in `nn.Module` when it first runs, to learn which modules are new.
TAGGING_MEMBERS = "__init__", "__setstate__", "___needs_generation_tag_patch", "___has_generation_tag_patch"
ADDRESS_ATTRIBUTE = "_torchdynamo_wrapper_id"  # of a function under `torch.compiler.disable`
MARK_PREFIX = "_dynamo_"  # of the attributes that Dynamo gives tensors
GRAPH_PREFIX = "__compiled_fn"  # of the global by which rewritten code calls its graph


def size_marks(tensor: torch.Tensor) -> list[tuple[str, Any]]:
    """What `mark_dynamic` and its like have noted on the tensor."""
    return [(name, mark) for name, mark in vars(tensor).items() if re.fullmatch(rf"{MARK_PREFIX}\w+_indices", name)]


class Guard(NamedTuple):
    kind: str  # the name of Dynamo's method
    source: Any  # Its `name` is an expression in the frame's locals `L` and globals `G`, and may contain its `base`'s.
    arguments: Mapping[str, Any]


@dataclass
class TracedFrame:
    """The latest trace of a frame."""

    guards: list[Guard] = field(default_factory=list)
    size_conditions: list[str] = field(default_factory=list)
    geometries: dict[str, Any] = field(default_factory=dict)  # each tensor's sizes and strides, with None if symbolic
    unguarded: list[Any] = field(default_factory=list)  # sources that Dynamo trusts to stay, such as `os.environ`
    passed_on: list[Any] = field(default_factory=list)  # sources of which only the class matters
    codes: dict[CodeType, dict[str, Any]] = field(default_factory=dict)  # all that were traced, with their globals
    folded_calls: list[tuple[Any, ...]] = field(default_factory=list)  # whose results became constants
    manager: Any = None  # of the guards


with probe():
    from torch._dynamo import config, guards
    from torch._dynamo.eval_frame import _debug_get_cache_entry_list
    from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
    from torch._dynamo.variables import SkipFunctionVariable, TorchInGraphFunctionVariable, functions

    if TORCH_VERSION.split(".")[:2] != NEWEST_TESTED.split(".") and TORCH_VERSION > NEWEST_TESTED:
        raise IncompatibleTorchError("Dynamo may guard in new ways")
    _patch_guard_building = patch_point(guards.CheckFunctionManager, "__init__", "f_code", "output_graph")
    _patch_translator = patch_point(InstructionTranslatorBase, "__init__")
    _patch_torch_call = patch_point(TorchInGraphFunctionVariable, "call_function", "tx", "args", "kwargs")
    _patch_skipped_call = patch_point(SkipFunctionVariable, "call_function", "tx", "args", "kwargs")
    _patch_marked_call = patch_point(functions, "invoke_and_store_as_constant", "tx", "fn", "name", "args", "kwargs")
    _patch_trust = patch_point(guards, "is_from_skip_guard_source")
    _concrete = guards.convert_to_concrete_values

    def _note_guards(
        frame: TracedFrame, stock: Any, manager: Any, code: Any, graph: Any, *args: Any, **kw: Any
    ) -> None:
        stock(manager, code, graph, *args, **kw)
        frame.manager = manager.guard_manager
        for guard in graph.guards:
            kind, arguments = guard.create_fn_name(), getattr(guard.create_fn, "keywords", {})
            source = guard.originating_source
            if kind == "HASATTR" and not arguments:  # In PyTorch 2.11, the source is the attribute itself.
                source, arguments = source.base, {"attr": getattr(source, "member", None)}
            frame.guards.append(Guard(kind, source, arguments))
            if kind == "SHAPE_ENV":
                frame.size_conditions += guard.code_list or ()
        frame.guards += [Guard("KEY_ORDER", source, {}) for source in graph.guard_on_key_order]
        for source, geometry in graph.input_source_to_sizes_strides.items():
            frame.geometries[source.name] = _concrete(geometry["size"]), _concrete(geometry["stride"])

    def _note_trust(frame: TracedFrame, stock: Any, source: Any) -> Any:
        if is_trusted := stock(source):
            frame.unguarded.append(source)
        return is_trusted

    def _note_code(frame: TracedFrame, stock: Any, tx: Any, *args: Any, **kwargs: Any) -> None:
        stock(tx, *args, **kwargs)
        if isinstance(tx, InstructionTranslator):  # Dynamo may have started again.
            frame.codes, frame.unguarded, frame.passed_on = {}, [], []
        frame.codes[tx.f_code] = tx.f_globals

    def _note_call(frame: TracedFrame, function: Any, args: Any, kwargs: Any) -> None:
        values = {name: argument.as_python_constant() for name, argument in kwargs.items()}
        frame.folded_calls.append((function, [argument.as_python_constant() for argument in args], values))

    def _note_torch_call(frame: TracedFrame, stock: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        graph = tx.output.graph
        nodes, result = len(graph.nodes), stock(function, tx, args, kwargs)
        if len(graph.nodes) == nodes and result.is_python_constant():
            package = str(getattr(function.value, "__module__", None))
            is_query = function.can_constant_fold_through() or package.startswith("torch.distributed")
            is_query |= not (args or kwargs) and result.as_python_constant() is not None
            if is_query and package != "math" and all(x.is_python_constant() for x in (*args, *kwargs.values())):
                _note_call(frame, function.value, args, kwargs)
        return result

    def _note_skipped_call(frame: TracedFrame, stock: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        result = stock(function, tx, args, kwargs)
        if function.value is importlib.util.find_spec or function.value is importlib.metadata.version:
            _note_call(frame, function.value, args, kwargs)
        return result

    def _note_marked_call(frame: TracedFrame, stock: Any, tx: Any, fn: Any, name: str, args: Any, kwargs: Any) -> Any:
        """The function may have effects, so only a package's own is called again, and only with constants."""
        is_installed = "-packages" in getattr(getattr(fn, "__code__", None), "co_filename", "")
        if is_installed and all(x.is_python_constant() for x in (*args, *kwargs.values())):
            _note_call(frame, fn, args, kwargs)
        else:
            frame.guards.append(Guard("assume_constant_result", None, {}))
        return stock(tx, fn, name, args, kwargs)

    @contextmanager
    def recording(frame: TracedFrame) -> Iterator[None]:
        """Fills in the record while Dynamo compiles one frame."""
        with (
            _patch_guard_building(functools.partial(_note_guards, frame)),
            _patch_trust(functools.partial(_note_trust, frame)),
            _patch_translator(functools.partial(_note_code, frame)),
            _patch_torch_call(functools.partial(_note_torch_call, frame)),
            _patch_skipped_call(functools.partial(_note_skipped_call, frame)),
            _patch_marked_call(functools.partial(_note_marked_call, frame)),
        ):
            yield

    def rewritten_code(frame: TracedFrame, code: CodeType) -> CodeType | None:
        """What Dynamo runs in place of `code` while the frame's guards hold."""
        return next((x.code for x in _debug_get_cache_entry_list(code) if x.guard_manager is frame.manager), None)

    def dynamo_settings() -> dict[str, Any]:
        settings: dict[str, Any] = require(config, "get_config_copy")()
        del settings["debug_dir_root"]  # It is the working directory.
        return settings | {name: value for name, value in os.environ.items() if name.startswith("TORCHDYNAMO_")}


with probe():
    from torch._C._dynamo.guards import GlobalStateGuard, TensorGuards
    from torch._dynamo import guards
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
    from torch.utils._pytree import SUPPORTED_NODES

    dispatch_keys = torch._C._dispatch_keys
    _count_function_modes = torch._C._len_torch_function_stack

    def source_names() -> dict[str, Any]:
        """What the expressions of sources and of size conditions may use, and `function_mode_count`."""
        return {**SYMPY_INTERP, **require(guards, "_get_closure_vars")(), "function_mode_count": _count_function_modes}

    def is_registry(value: Any) -> bool:
        """Whether it is the large dict that Dynamo guards by its version."""
        return value is SUPPORTED_NODES

    def global_state_check() -> Callable[[], bool]:
        """Tells whether grad mode, autocast and the like are still as they are now."""
        return GlobalStateGuard().check

    def global_state() -> str:
        return str(GlobalStateGuard().__getstate__())

    def tensor_check(tensors: list[torch.Tensor], geometries: list[Any]) -> Callable[..., bool]:
        """Tells whether as many other tensors are distinct, and like these."""
        sizes, strides = ([geometry[part] for geometry in geometries] for part in range(2))
        return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


with probe():
    from torch._dynamo.pgo import CodeId, get_code_state

    def sizes_seen(code: CodeType) -> dict[str, Any]:
        """The live record by which Dynamo makes a size symbolic once it has changed."""
        seen: dict[str, Any] = get_code_state()[CodeId.make(code)].automatic_dynamic
        return seen
