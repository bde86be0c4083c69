"""Runs one case eagerly and through graphkiln, and gives a verdict."""

import copy
import functools

import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch.testing._internal.common_utils import noncontiguous_like, set_default_dtype
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from conformance.comparing import Mismatch, Seen, compare
from conformance.verdicts import COMPILED, FALLBACK, NOT_CAPTURED, REFUSED, SKIPPED, Verdict, summary
from graphkiln.frontends.torch.backend import CompiledParts, compile_graph, compiled_parts
from graphkiln.frontends.torch.capture.prepare import prepare
from graphkiln.frontends.torch.tracing.eager_checks import phase_checked_calls
from graphkiln.frontends.torch.tracing.trace import Unsupported, examples_of, run_graph, trace


def judge(case, symbolic):
    state, expected, refusal = torch.get_rng_state(), None, None
    try:
        expected = _observe(case, case.function)
    except NotImplementedError as error:
        return Verdict(SKIPPED, summary(error))
    except Exception as error:
        refusal = error
    is_random = not torch.equal(state, torch.get_rng_state())
    whole, calls = CompiledParts(), []

    def graphkiln(graph, examples):  # The name gets Dynamo's first trace corrected.
        run = _as_one_program(graph, whole) if case.way.one_program else compile_graph(graph, examples)
        return lambda *inputs: calls.append(graph) or run(*inputs)

    function = _with_gradients(case) if case.way.one_program else case.function
    compiled = torch.compile(function, backend=graphkiln, fullgraph=True, dynamic=symbolic)
    try:
        with torch._dynamo.config.patch(allow_rnn=True, trace_autograd_ops=case.way.one_program):
            actual = _observe_one_program(case, compiled) if case.way.one_program else _observe(case, compiled)
    except Exception as error:
        if isinstance(error, Unsupported):
            return Verdict(REFUSED) if refusal else Verdict(FALLBACK, str(error))  # `train_step` goes on in pieces.
        if type(error) is type(refusal):
            return Verdict(REFUSED)
        if not calls and not isinstance(error, BackendCompilerFailed):
            return Verdict(NOT_CAPTURED, summary(error))
        raise Mismatch(f"raised {summary(error)}" + (f", not {summary(refusal)}" if refusal else "")) from error
    if isinstance(refusal, TypeError):
        return Verdict(NOT_CAPTURED, "Dynamo rewrites a call that Python refuses")
    if refusal:
        raise Mismatch(f"gave a result, not {summary(refusal)}")
    compare(actual, expected, case, case.has_values and not is_random, functools.partial(_reference, case))
    parts = whole if case.way.one_program else compiled_parts(compiled)
    fallbacks = {fallback.name for executable in parts.executables for fallback in executable.fallbacks}
    reasons = [*sorted(fallbacks), *parts.eager_reasons]
    return Verdict(FALLBACK, "; ".join(reasons)) if reasons else Verdict(COMPILED)


def _tensors(arguments):
    """Those of a module too."""
    found = []
    for leaf in tree_leaves(arguments):
        found += [*leaf.parameters(), *leaf.buffers()] if isinstance(leaf, torch.nn.Module) else [leaf]
    return [leaf for leaf in found if torch.is_tensor(leaf)]


def _fresh(case):
    """A copy of the arguments with the same strides and sharing."""

    def leaf(x):
        return x.detach().requires_grad_(x.requires_grad and case.way.backward)

    def copied(x):
        return x.detach().clone() if torch.is_tensor(x) and x.layout is not torch.strided else copy.deepcopy(x, memo)

    arguments, memo = tree_map_only(torch.Tensor, functools.cache(leaf), case.arguments), {}
    arguments = tree_map_only((torch.Tensor, torch.nn.Module), copied, arguments)
    if isinstance(arguments[0], torch.nn.Module):
        arguments[0].requires_grad_(case.way.backward)
    return arguments


def _gradients(results, inputs):
    """Of a weighted sum of the results. The weights are exact in every dtype."""
    results = [x for x in results if torch.is_tensor(x) and x.requires_grad and x.layout is torch.strided]
    inputs = [x for x in inputs if x.requires_grad]
    if not results:
        return []
    weights = [((torch.arange(x.numel()) % 7 - 2.5) / 4).reshape(x.shape).to(x.dtype) for x in results]
    weights = [x * (1 + 0.5j) if x.is_complex() else x for x in weights]
    return list(torch.autograd.grad(results, inputs, weights, materialize_grads=True))


def _observe(case, function, arguments=None):
    arguments = arguments or _fresh(case)
    inputs = _tensors(arguments)
    results = tree_leaves(function(*arguments))
    return Seen(results, _gradients(results, inputs), inputs)


def _with_gradients(case):
    def forward_and_backward(arguments, inputs):
        results = tree_leaves(case.function(*arguments))
        return [x.detach() if torch.is_tensor(x) and x.requires_grad else x for x in results], _gradients(
            results, inputs
        )

    return forward_and_backward


def _as_one_program(graph, parts):
    """What `train_step` does with Dynamo's graph, but for the optimizer."""
    prepared, refused = prepare(graph), phase_checked_calls(graph)

    def run(*inputs):
        if refused:  # `train_step` refuses these when it reviews Dynamo's graph.
            raise Unsupported(next(iter(refused.values())))
        parts.executables.append(trace(functools.partial(run_graph, prepared), inputs, examples_of(prepared)).finish())
        return parts.executables[-1](inputs)

    return run


def _observe_one_program(case, compiled):
    arguments = _fresh(case)
    inputs = _tensors(arguments)
    return Seen(*compiled(arguments, inputs), inputs)


def _reference(case, nudge, dtype=torch.float64):
    """Eager's results in `dtype`, for inputs that are each up to twice `nudge` of themselves nearer to zero."""

    def widened(value):
        if isinstance(value, torch.dtype):
            return dtype if value.is_floating_point else dtype.to_complex() if value.is_complex else value
        if isinstance(value, torch.nn.Module):
            return value.to(widened(next((x.dtype for x in value.parameters()), dtype)))
        if torch.is_tensor(value) and (value.is_floating_point() or value.is_complex()):
            wide = value.detach().to(widened(value.dtype)).requires_grad_(value.requires_grad)
            # Eager's vector code for fmod gives NaN where a quotient overflows, and its code for strides does not.
            return noncontiguous_like(wide) if case.way.name == "extremes" else wide
        return value

    arguments, chance = tree_map(widened, _fresh(case)), torch.Generator().manual_seed(hash(nudge))
    for x in _tensors(arguments) if nudge else ():
        if x.is_floating_point() or x.is_complex():
            x.data = x.data * (1 - nudge * torch.randint(3, x.shape, generator=chance).double())
    with set_default_dtype(dtype):
        return _observe(case, case.function, arguments)
