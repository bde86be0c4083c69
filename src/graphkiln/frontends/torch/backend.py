"""The `torch.compile` backend: each graph goes through `trace`, once AOTAutograd has split off any backward."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx

from graphkiln.compat import aot_autograd, dynamo, operators, tensors
from graphkiln.compat.dispatch import FakeTensor, autocast_disabled
from graphkiln.compat.dynamo import compile_lock
from graphkiln.compat.probes import IncompatibleTorchError
from graphkiln.compat.pytrees import tree_leaves
from graphkiln.frontends.fallbacks import Fallback
from graphkiln.frontends.torch.aot import unused_outputs
from graphkiln.frontends.torch.aot.output_strides import keep_output_strides
from graphkiln.frontends.torch.aot.partition import partition
from graphkiln.frontends.torch.aot.second_derivatives import refuse_create_graph
from graphkiln.frontends.torch.aot.sparse_gradients import split_sparse_end
from graphkiln.frontends.torch.aten.devices import Options, parse_options
from graphkiln.frontends.torch.aten.fallbacks import as_unsupported
from graphkiln.frontends.torch.aten.fx_graphs import body_of, example_of
from graphkiln.frontends.torch.aten.naming import input_names
from graphkiln.frontends.torch.capture import dynamo_events
from graphkiln.frontends.torch.capture.eviction import note_compiled
from graphkiln.frontends.torch.capture.prepare import prepare
from graphkiln.frontends.torch.capture.review import review
from graphkiln.frontends.torch.capture.usage import CompiledParts, compiled_parts, note_use
from graphkiln.frontends.torch.tracing.eager_checks import require_accepted_writes, require_distinct_outputs
from graphkiln.frontends.torch.tracing.eager_dtypes import give_eager_dtypes
from graphkiln.frontends.torch.tracing.executable import Binding
from graphkiln.frontends.torch.tracing.trace import Executable, Unsupported, examples_of, graph_key, run_graph, trace

__all__ = ["CompiledParts", "compile_graph", "compiled_parts"]

_MAX_SPECIALISATIONS = 16
_RESPECIALISED = Fallback(
    "a graph was compiled again", "its inputs have sizes or strides that no trace of it holds for"
)
_STATEMENTS = operators.print_op, operators.check, torch.ops.aten._assert_scalar.default


def compile_graph(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """With `options={"strict": True}`, anything that would run through PyTorch is an error."""
    settings = parse_options(options)
    if mode not in (None, "default"):
        raise ValueError(f"graphkiln has no mode {mode!r}. Leave `mode` out.")
    verdict = review(gm, settings.strict)
    if verdict.refusal:
        return functools.partial(_refuse, str(_forbidden(verdict.refusal)))
    return verdict.completed(_compile(gm, example_inputs, settings), gm, _forbidden)


def _forbidden(eager_code: Fallback) -> Unsupported:
    why = f"{eager_code.why} (at {eager_code.source})"
    return Unsupported(f"{why}. Without 'strict' and 'fullgraph', that code would run eagerly.")


def _compile(gm: fx.GraphModule, example_inputs: Sequence[Any], settings: Options) -> Callable[..., Any]:
    parts = CompiledParts(graph_breaks=dynamo_events.graph_breaks(gm), recompiles=dynamo_events.recompiles(gm))
    if translator := dynamo.translator_of(gm):
        note_compiled(translator.f_code, parts)
    dynamo.guard_module_hooks()
    prepared = prepare(gm)
    names = input_names(prepared)

    def fall_back(error: Unsupported) -> None:
        if settings.strict:
            raise Unsupported(f"{error}. The option 'strict' forbids falling back to PyTorch.") from error
        if str(error) not in parts.eager_reasons:
            parts.eager_reasons.append(str(error))

    def compile_forward(module: fx.GraphModule, _: Any) -> Callable[..., Any]:
        aot_autograd.donate_no_buffers()  # No program overwrites a saved tensor.
        return aot_autograd.boxed(_Specialisations(module, names, settings, parts, guarded_by_dynamo=True).run)

    def compile_backward(module: fx.GraphModule, _: Any) -> Callable[..., Any]:
        return aot_autograd.boxed(unused_outputs.pruned_on_demand(module, compile_gradients))

    def compile_gradients(module: fx.GraphModule) -> Callable[[list[Any]], Any]:
        dense, make_sparse = split_sparse_end(module)
        backward = _Specialisations(dense, names, settings, parts, guarded_by_dynamo=False)

        def run_backward(inputs: list[Any]) -> Any:
            refuse_create_graph()
            if make_sparse:
                fall_back(Unsupported("its last ops build a sparse gradient, though the ops before them are compiled"))
            try:
                results = backward.run(inputs)
                return make_sparse(results) if make_sparse else results
            except Unsupported as error:
                fall_back(error)
            return module.forward(*inputs)

        return run_backward

    if _needs_no_autograd(gm):
        direct = _Specialisations(prepared, names, settings, parts, guarded_by_dynamo=True, from_aot=False)
        return _with_fallback(lambda *inputs: direct.run(inputs), gm, parts, fall_back)

    tensor_inputs = {position: x for position, x in enumerate(examples_of(gm)) if isinstance(x, torch.Tensor)}
    written = {position: x for position, x in tensor_inputs.items() if not x.is_inference() and tensors.version_of(x)}
    # AOTAutograd copies into these after the program has run, so the program cannot check them for overlap.
    written_later = [position for position, x in written.items() if x.requires_grad]
    try:
        require_accepted_writes(prepared)
        require_distinct_outputs(prepared)
        keep_output_strides(prepared)
        # AOTAutograd drops a cast that its fake tensors call needless. Dynamo makes this mode for one graph's backend.
        if mode := aot_autograd.detect_fake_mode():
            give_eager_dtypes(mode)
        unused_outputs.tie_custom_gradients(prepared)
        with (
            aot_autograd.backward_outside_autocast(),
            aot_autograd.scalars_left_alone() if any(map(_looks_like_float, written.values())) else nullcontext(),
            aot_autograd.absent_gradients_passed(partition) as split,
        ):
            compiled = aot_autograd.make_backend(
                fw_compiler=compile_forward,
                bw_compiler=compile_backward,
                partition_fn=split,
                keep_inference_input_mutations=True,
            )(prepared, example_inputs)
    except (dynamo.TorchDynamoException, IncompatibleTorchError):
        raise  # Some ask Dynamo to start again.
    except Exception as error:
        compiled = functools.partial(_refuse, str(as_unsupported(error)))

    has_run = False

    def run_checked(*inputs: Any) -> Any:
        nonlocal has_run
        for position in written_later:
            _require_own_storage(inputs, position)
        if has_run:
            return compiled(*inputs)
        with compile_lock:  # AOTAutograd's first call enters a dispatch mode, which must not interleave with a trace.
            try:
                return compiled(*inputs)
            finally:
                has_run = True

    return _with_fallback(run_checked, gm, parts, fall_back)


def _refuse(reason: str, *_: Any) -> Any:
    raise Unsupported(reason)


def _needs_no_autograd(module: fx.GraphModule) -> bool:
    """Nothing takes a gradient, and every call gives a value: one that does not may change PyTorch's global state."""
    computed = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
    computed = [node for node in computed if node.target not in _STATEMENTS and body_of(node) is None]
    # An assignment gives no value, so its operands stand for it.
    computed = [x for node in computed for x in (node.all_input_nodes if node.target is operator.setitem else [node])]
    leaves = [leaf for node in computed for leaf in tree_leaves([example_of(node)])]
    is_plain = all(type(leaf) in (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool) for leaf in leaves)
    return is_plain and not any(getattr(leaf, "requires_grad", False) for leaf in leaves)


def _with_fallback(
    compiled: Callable[..., Any], module: fx.GraphModule, parts: CompiledParts, fall_back: Callable[[Unsupported], None]
) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        note_use(parts)
        try:
            return compiled(*inputs)
        except Unsupported as error:
            fall_back(error)
        return module.forward(*inputs)  # AOTAutograd's graph would not do: it takes the inputs to be separate.

    return run


def _looks_like_float(x: torch.Tensor) -> bool:
    """AOTAutograd takes such an input for a Python float, and would have Dynamo trace again without writes to it."""
    return x.is_cpu and x.dtype is torch.float64 and x.ndim == 0


def _require_own_storage(inputs: Sequence[Any], position: int) -> None:
    storages = [x.untyped_storage() for x in inputs if isinstance(x, torch.Tensor) and x.layout is torch.strided]
    if sum(storage is inputs[position].untyped_storage() for storage in storages) > 1:
        raise Unsupported("an input that is changed in place shares its storage with another input")


class _Specialisations:
    """One FX graph and its compiled programs, one for each set of guards that its calls have needed."""

    def __init__(
        self,
        module: fx.GraphModule,
        names: Sequence[str],
        options: Options,
        parts: CompiledParts,
        guarded_by_dynamo: bool,
        from_aot: bool = True,
    ) -> None:
        self._module, self._options, self._parts = module, options, parts
        self._examples, self._names = examples_of(module), input_names(module, names)
        self._guarded_by_dynamo, self._from_aot = guarded_by_dynamo, from_aot
        self._executables: list[Executable] = []
        self._refusal: str | None = None

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        executable, binding = self._find(inputs) or self._specialise(inputs)
        return executable.run(binding, inputs)

    def _find(self, inputs: Sequence[Any]) -> tuple[Executable, Binding] | None:
        for executable in self._executables:
            also = () if self._guarded_by_dynamo else tuple(map(_metadata, executable.tensors_of(inputs)))
            if binding := executable.binding_for(inputs, also):
                return executable, binding
        return None

    def _specialise(self, inputs: Sequence[Any]) -> tuple[Executable, Binding]:
        with compile_lock:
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
            if self._executables:
                self._parts.recompiles.append(_RESPECIALISED)
            self._executables.append(executable)
            self._parts.executables.append(executable)
            if found := self._find(inputs):
                return found
            raise Unsupported("a trace does not hold for the inputs that it was made from")

    def _compile(self, inputs: Sequence[Any]) -> Executable:
        function = functools.partial(run_graph, self._module)
        # AOTAutograd's graphs hold autocast's casts and their own derivatives already.
        with torch.no_grad(), autocast_disabled() if self._from_aot else nullcontext():
            traced = trace(function, inputs, self._examples, key=graph_key(self._module), names=self._names)
        executable = traced.finish(target=self._options.target)
        if self._options.strict and executable.fallbacks:
            raise Unsupported("; ".join(map(str, executable.fallbacks)))
        return executable


def _metadata(tensor: torch.Tensor) -> Any:
    is_strided = tensor.layout is torch.strided
    return is_strided and (type(tensor), tensor.device, tensor.shape, tensor.stride(), tensor.is_conj())
