"""Whether an exported graph also holds where a dynamic size is one.

PyTorch takes such a size to be at least two, so it records no guard for `if len(x) == 1`. Nearly all such branches are
shortcuts to the same result, and a batch of one is too common to refuse. So they are noted, and then put to the test.
"""

import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import sympy
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from graphkiln.frontends.torch.fx_graphs import example_of
from graphkiln.ir.symbolic import evaluate, symbols_of
from graphkiln.saved.model import Condition, Model

aten = torch.ops.aten
_MOST_TESTED_SIZES = 4
_truth_of: Callable[[Any], bool] = torch.SymBool.__bool__
_watching = threading.RLock()


@contextmanager
def watching_branches() -> Iterator[list[Any]]:
    """Lists what the model's own code finds true of sizes."""
    found, thread = list[Any](), threading.get_ident()

    def watched(condition: torch.SymBool) -> bool:
        is_true = _truth_of(condition)
        if threading.get_ident() == thread and not sys._getframe(1).f_globals.get("__name__", "").startswith("torch."):
            found.append(condition.node.expr if is_true else ~condition.node.expr)
        return is_true

    with _watching, mock.patch.object(torch.SymBool, "__bool__", watched):
        yield found


def unsqueezed(program: ExportedProgram) -> Iterator[Any]:
    """That each dynamic size which a `squeeze` has kept differs from one. Other ops mean the same at one, or fail."""
    for node in program.graph.nodes:
        if getattr(node.target, "overloadpacket", None) in (aten.squeeze, aten.squeeze_):
            shape = example_of(node.args[0]).shape
            sizes = [shape[axis] for axis in pytree.tree_leaves(node.args[1:]) or range(len(shape))] if shape else ()
            yield from (sympy.Ne(each.node.expr, 1) for each in sizes if isinstance(each, torch.SymInt))


class Doubts(NamedTuple):
    conditions: Sequence[Condition]  # Each holds for sizes from two on.
    sizes: Mapping[str, int]  # of the examples
    module: Callable[..., Any]
    examples: Any  # arguments and keyword arguments

    def upheld(self, model: Model, compiled: Callable[..., Any]) -> list[Condition]:
        """The conditions without which the graph differs from eager PyTorch."""
        names = sorted({each.name for slack, _ in self.conditions for each in symbols_of(slack)})
        if len(names) > _MOST_TESTED_SIZES:
            return list(self.conditions)
        needed: list[Condition] = []
        for ones in itertools.product((False, True), repeat=len(names)):
            sizes = {**self.sizes, **dict.fromkeys(itertools.compress(names, ones), 1)}
            broken = [each for each in self.conditions if evaluate(each.slack, sizes) < 0]
            if broken and not set(broken) & set(needed) and not self._agrees(model, compiled, sizes):
                needed += broken
        return needed

    def _agrees(self, model: Model, compiled: Callable[..., Any], sizes: Mapping[str, int]) -> bool:
        shapes, generator = (each.shape for each in model.inputs), torch.Generator().manual_seed(0)

        def shrunk(example: torch.Tensor) -> torch.Tensor:
            """Examples are often zeros, on which different formulas agree."""
            part = example[tuple(slice(evaluate(size, sizes)) for size in next(shapes))]
            return torch.rand(part.shape, generator=generator).to(part) if part.is_floating_point() else part.clone()

        args, kwargs = pytree.tree_map_only(torch.Tensor, shrunk, self.examples)
        try:
            actual = compiled(*(each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)))
            with torch.no_grad(), torch.random.fork_rng([]):
                expected = [each for each in pytree.tree_leaves(self.module(*args, **kwargs)) if each is not None]
            for ours, theirs in zip(pytree.tree_leaves(actual), map(torch.as_tensor, expected), strict=True):
                slack = torch.finfo(ours.dtype).eps ** 0.5 if ours.is_floating_point() else 0
                scale = float(theirs.double().nan_to_num(0, 0, 0).abs().max()) if theirs.numel() else 0
                torch.testing.assert_close(ours, theirs.to(ours), rtol=0, atol=slack * scale, equal_nan=True)
        except Exception:  # The model's own code may raise anything at such a size.
            return False
        return True
