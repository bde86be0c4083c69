"""Runs a function compiled and eagerly, and compares everything that a caller can see."""

import itertools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves

from conformance.comparing import distance, moving_strides
from graphkiln.frontends.torch.backend import CompiledParts, compiled_parts
from graphkiln.frontends.torch.tracing.trace import trace

# "traced" hands the importer views and in-place ops as they are. "compiled" has AOTAutograd remove them first.
both_routes = pytest.mark.parametrize("route", ["traced", "compiled"])


class Traced:
    """A function that goes straight through `trace`, once for each specialisation."""

    def __init__(self, function, dynamic=False):
        self.function, self.dynamic, self.parts = function, dynamic, CompiledParts()

    def __call__(self, *inputs):
        for executable in self.parts.executables:
            if executable.accepts(inputs):
                return executable(inputs)
        mode = FakeTensorMode(shape_env=ShapeEnv(duck_shape=False), static_shapes=not self.dynamic)
        examples = [mode.from_tensor(each) if torch.is_tensor(each) else None for each in inputs]
        traced = trace(lambda *fakes: tree_leaves(self.function(*fakes)), inputs, examples)
        self.parts.executables.append(traced.finish())
        return self.parts.executables[-1](inputs)


def kilned(function, strict=True, **settings):
    return torch.compile(function, backend="graphkiln", options={"strict": strict}, **settings)


def with_gradients(function):
    """Adds the gradients of each result, separately, so that one op's error cannot hide in another's sum."""

    def forward_and_backward(*inputs):
        results = tree_leaves(function(*inputs))
        leaves = [each for each in inputs if torch.is_tensor(each) and each.requires_grad]
        gradients = []
        for result in results:
            if result.requires_grad:
                weights = (torch.arange(result.numel()) % 7 - 2.5).reshape(result.shape).to(result.dtype) / 4
                gradients += torch.autograd.grad(result, leaves, weights, retain_graph=True, allow_unused=True)
        return [*results, *gradients]

    return forward_and_backward


def assert_matches_eager(
    function, make_inputs, route="traced", sizes=None, backward=False, fallbacks=(), exact=False, **tolerances
):
    """Calls three times with new values, or once for each of `sizes` with symbolic shapes. Returns the parts."""
    reference = with_gradients(function) if backward else function
    if route == "traced":
        compiled = subject = Traced(reference, dynamic=bool(sizes))
    else:
        compiled = kilned(function, strict=not fallbacks, dynamic=True if sizes else None, fullgraph=True)
        subject = with_gradients(compiled) if backward else compiled
    for seed, size in enumerate([(each,) for each in sizes] if sizes else [()] * 3):
        outcomes = []
        for each in (subject, reference):
            torch.manual_seed(seed)
            inputs = make_inputs(*size)
            outcomes.append([*tree_leaves(each(*inputs)), *inputs])
        _assert_same(*outcomes, exact, tolerances, gradient_layouts=not backward or route == "traced")
    parts = compiled.parts if route == "traced" else compiled_parts(compiled)
    assert parts.executables and not parts.eager_reasons
    assert {each.name for executable in parts.executables for each in executable.fallbacks} == set(fallbacks)
    return parts


def _assert_same(actual, expected, exact, tolerances, gradient_layouts):
    tensors = []
    for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if not torch.is_tensor(theirs):
            assert ours == theirs
            continue
        limits = {"rtol": 0, "atol": 0} if exact else tolerances
        torch.testing.assert_close(ours, theirs, equal_nan=True, msg=f"value {position}: {{}}".format, **limits)
        if exact and theirs.is_floating_point():
            assert torch.equal(ours.signbit() | ours.isnan(), theirs.signbit() | theirs.isnan()), position
        if theirs.numel() and (gradient_layouts or theirs.requires_grad):
            assert moving_strides(ours) == moving_strides(theirs), position
            tensors.append((position, ours, theirs))
    for (i, a, eager_a), (j, b, eager_b) in itertools.combinations(tensors, 2):
        assert distance(a, b) == distance(eager_a, eager_b), f"values {i} and {j} alias differently"


def assert_raises_as_eager(compiled, function, make_inputs):
    """The same type of exception, with every input left as it was."""
    with pytest.raises(Exception) as expected, torch.device("cpu"):  # On a GPU, eager ruins the context instead.
        function(*make_inputs())
    inputs = make_inputs()
    before = [each.clone() for each in inputs]
    with pytest.raises(expected.type) as actual:
        compiled(*inputs)
    assert actual.type is expected.type
    torch.testing.assert_close(list(inputs), before, rtol=0, atol=0)


def randn(*shape, dtype=torch.float32):
    """A leaf that takes gradients."""
    return torch.randn(shape).to(dtype).requires_grad_()
