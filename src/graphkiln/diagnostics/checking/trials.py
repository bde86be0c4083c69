"""Runs one call of PyTorch code both compiled and eagerly, for `graphkiln.check`, and undoes its side effects."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from graphkiln.compat import dynamo_cache, pytrees
from graphkiln.diagnostics.checking.comparison import Coarsening, Results, precision_errors
from graphkiln.diagnostics.checking.shadow_execution import Shadow
from graphkiln.diagnostics.checking.verdict import Verdict, verdict_against_interpreter, verdict_on
from graphkiln.frontends.torch.aten.arrays import to_array, to_tensor
from graphkiln.frontends.torch.aten.layouts import is_plain
from graphkiln.frontends.torch.eager_control_flow import PlainControl
from graphkiln.frontends.torch.reachability import reachable_modules

Tensors = dict[str, torch.Tensor]


def named_tensors(prefix: str, tree: Any) -> Tensors:
    leaves = pytrees.tree_leaves_with_path(tree)
    return {prefix + pytrees.keystr(path): leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor)}


def module_tensors(*roots: Any) -> Tensors:
    """The parameters and buffers that a call may use, by their names in the outermost modules."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for module in reachable_modules(*roots):
        for name, tensor in (*module.named_parameters(), *module.named_buffers()):
            found.setdefault(id(tensor), (dynamo_cache.unwrapped_name(name), tensor))
    named: Tensors = {}
    for name, tensor in found.values():
        named[f"{name}#{len(named)}" if name in named else name] = tensor
    return named


def _generator_states() -> list[bytes]:
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [state.numpy().tobytes() for state in (torch.get_rng_state(), *on_gpus)]


def _copies(tensors: Tensors, of: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.detach) -> Results:
    return {name: to_array(of(tensor)).copy() for name, tensor in tensors.items() if is_plain(tensor)}


class TorchTrial:
    """A `Trial` of PyTorch code. Call `eager` first: it records the memory that `compiled` must restore."""

    def __init__(
        self,
        compiled: Callable[[], Tensors],
        eager: Callable[[], Tensors],
        keeping: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._compiled, self._eager, self._keeping = compiled, eager, keeping
        self._shadow = Shadow(None)

    @contextmanager
    def _undone(self) -> Iterator[None]:
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        with torch.random.fork_rng(gpus), self._keeping():
            try:
                yield
            finally:
                self._shadow.undo()
                self._shadow.forget_shadows()

    def compiled(self) -> Results:
        with self._undone():
            return _copies(self._compiled())

    def eager(self, way: Coarsening | None) -> tuple[Results, Results] | None:
        shadow = self._shadow = Shadow(way)
        with self._undone():
            before = _generator_states()
            with torch.compiler.set_stance("force_eager"), PlainControl(), shadow:
                results = self._eager()
            if before != _generator_states() or not shadow.is_comparable:
                return None  # Compiled code draws other random numbers.
            return _copies(results), _copies(results, shadow.of)


def refuse_eager_argument(eager: object) -> None:
    if eager is not None:
        raise TypeError("`eager` is for sessions. Compiled PyTorch code is its own eager form.")


def check_callable(compiled: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Verdict:
    """The results are what it returns, the buffers and inputs that it may change, and gradients where it has any."""

    def call() -> Tensors:
        # A write can put an input into the autograd graph, so each call gets an alias of its own.
        aliases = {id(x): x.detach() for x in named_tensors("", (args, kwargs)).values() if not x.requires_grad}
        given, named = pytrees.tree_map(lambda leaf: aliases.get(id(leaf), leaf), (args, kwargs))
        results = named_tensors("result", compiled(*given, **named))
        inputs = named_tensors("args", args) | named_tensors("kwargs", kwargs)
        inputs |= module_tensors(compiled, dynamo_cache.wrapped_function(compiled), args, kwargs)
        outputs = [tensor for tensor in results.values() if tensor.requires_grad]
        trained = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
        if outputs and trained:
            cotangents = list(map(_pattern, outputs))
            gradients = torch.autograd.grad(outputs, list(trained.values()), cotangents, allow_unused=True)
            results |= {f"{name}/grad": grad for name, grad in zip(trained, gradients, strict=True) if grad is not None}
        return results | {name: tensor for name, tensor in inputs.items() if not isinstance(tensor, torch.nn.Parameter)}

    return verdict_on(TorchTrial(call, call))


def _pattern(like: torch.Tensor) -> torch.Tensor:
    """Uneven numbers that take nothing from a generator. Ones would cancel in the gradient of a softmax."""
    steps = torch.arange(like.numel(), device=like.device).view(like.shape)
    return ((steps * 37 + 11) % 101 - 50).to(like.dtype) / 64


def check_against_module(
    session: Callable[..., Any],
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    is_narrowed: bool,
) -> Verdict:
    """Narrowed weights are meant to differ from the module's, so their error is measured and is not a fault."""
    args, kwargs = pytrees.tree_map_only(np.ndarray, lambda leaf: to_tensor(leaf.copy()), (args, dict(kwargs)))

    @torch.no_grad()
    def outputs(function: Callable[..., Any]) -> Tensors:
        given = (leaf for leaf in pytrees.tree_leaves(function(*args, **kwargs)) if leaf is not None)
        return {f"output {number}": torch.as_tensor(tensor) for number, tensor in enumerate(given)}

    trial = TorchTrial(lambda: outputs(session), lambda: outputs(model))
    if not is_narrowed or not (original := trial.eager(None)):
        return verdict_on(trial)
    verdict = verdict_against_interpreter(trial.compiled)
    return replace(verdict, precision_errors=precision_errors(trial.compiled(), original[0]))
