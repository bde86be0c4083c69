"""The `torch.compile` backend: AOTAutograd splits forward from backward, and each graph goes through `trace`."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from graphkiln.frontends.torch.executable import Binding
from graphkiln.frontends.torch.prepare import prepare
from graphkiln.frontends.torch.tracing import Executable, Unsupported, examples_of, graph_key, run_graph, trace
from graphkiln.frontends.torch.usage import CompiledParts, compiled_parts, note_use

__all__ = ["CompiledParts", "compile_graph", "compiled_parts"]

_MAX_SPECIALISATIONS = 16


class _CompiledGraph:
    """One of AOTAutograd's graphs, with a program for each specialisation that its calls have needed."""

    _boxed_call = True  # AOTAutograd passes the inputs as one list.

    def __init__(self, module: fx.GraphModule, strict: bool, parts: CompiledParts, is_forward: bool) -> None:
        self._module, self._strict, self._parts = module, strict, parts
        self._examples = examples_of(module)
        self._is_forward = is_forward
        self._executables: list[Executable] = []
        self._refusal: str | None = None
        self._tracing = threading.Lock()

    def __call__(self, boxed: list[Any]) -> Sequence[Any]:
        if self._is_forward:
            note_use(self._parts)
        try:
            executable, binding = self._find(boxed) or self._specialise(boxed)
            return executable.run(binding, boxed)
        except Unsupported as error:
            if self._strict:
                raise Unsupported(f"{error}. Without strict, this runs through PyTorch.") from error
            if str(error) not in self._parts.eager_reasons:
                self._parts.eager_reasons.append(str(error))
        results: Sequence[Any] = self._module(*boxed)
        return results

    def _find(self, inputs: list[Any]) -> tuple[Executable, Binding] | None:
        for executable in self._executables:
            # Dynamo checks a forward graph's inputs, and nothing checks a backward graph's.
            also = () if self._is_forward else tuple(map(_metadata, executable.tensors_of(inputs)))
            if binding := executable.binding_for(inputs, also):
                return executable, binding
        return None

    def _specialise(self, inputs: list[Any]) -> tuple[Executable, Binding]:
        with self._tracing:
            if found := self._find(inputs):
                return found
            if self._refusal:
                raise Unsupported(self._refusal)
            if len(self._executables) >= _MAX_SPECIALISATIONS:
                raise Unsupported(f"a graph needs more than {_MAX_SPECIALISATIONS} specialisations")
            try:
                executable = self._compile(inputs)
            except Unsupported as error:
                self._refusal = str(error)
                raise
            self._executables.append(executable)
            self._parts.executables.append(executable)
            if found := self._find(inputs):
                return found
            raise Unsupported("a trace does not hold for the inputs that it was made from")

    def _compile(self, inputs: list[Any]) -> Executable:
        # The graph holds autocast's casts and its own derivatives already.
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            traced = trace(
                lambda *fakes: run_graph(self._module, *fakes), inputs, self._examples, key=graph_key(self._module)
            )
        executable = traced.finish()
        if self._strict and executable.fallbacks:
            raise Unsupported("; ".join(map(str, executable.fallbacks)))
        return executable


def _metadata(tensor: torch.Tensor) -> Any:
    return type(tensor), tensor.stride()


def compile_graph(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """With `options={"strict": True}`, anything that would run through PyTorch is an error."""
    if unknown := sorted(set(options or ()) - {"strict"}):
        raise ValueError(f"graphkiln has no option {unknown[0]!r}. Its one option is 'strict'.")
    if mode not in (None, "default"):
        raise ValueError(f"graphkiln has no mode {mode!r}. Leave `mode` out.")
    strict, parts = bool((options or {}).get("strict")), CompiledParts()
    compiled: Callable[..., Any] = aot_autograd(
        fw_compiler=lambda module, _: _CompiledGraph(module, strict, parts, is_forward=True),
        bw_compiler=lambda module, _: _CompiledGraph(module, strict, parts, is_forward=False),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )(prepare(gm), example_inputs)
    return compiled
