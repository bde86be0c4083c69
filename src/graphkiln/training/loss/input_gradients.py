"""Tensors that need a gradient but no update, such as the points at which a physics-informed network is differentiated.

Dynamo breaks the graph wherever a function starts to require a gradient, because AOTAutograd would lose that. A whole
step is traced without AOTAutograd, so here each way to write it becomes a node.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from graphkiln.compat import dynamo, training_dynamo
from graphkiln.compat.dynamo import ConstantVariable, InstructionTranslatorBase, TensorVariable
from graphkiln.training.loss.graph import LossGraph
from graphkiln.training.optimizers.optimizer_list import OptimizerList


def require_gradient(tensor: torch.Tensor) -> None:
    tensor.requires_grad_()


def _is_true(variable: Any) -> bool:
    return bool(variable.is_python_constant()) and variable.as_python_constant() is True


def _start_requiring(tx: InstructionTranslatorBase, variable: Any) -> bool:
    """Gives False for what stays Dynamo's to decide."""
    variable = variable.realize()
    if type(variable) is not TensorVariable or not tx.output.is_root_tracer():
        return False
    example = variable.as_proxy().node.meta["example_value"]
    if not example.is_floating_point() or not example.is_leaf or variable.python_type() is not torch.Tensor:
        return False
    tx.output.create_proxy("call_function", require_gradient, (variable.as_proxy(),), {})
    example.requires_grad_()
    training_dynamo.mark_requires_grad(variable)
    return True


def _method(stock: Callable[..., Any], tensor: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    sets_flag = name == "requires_grad_" and all(map(_is_true, (*args, *kwargs.values())))
    return tensor if sets_flag and _start_requiring(tx, tensor) else stock(tensor, tx, name, args, kwargs)


def _assignment(stock: Callable[..., Any], builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if builtin.as_python_constant() is setattr and len(args) == 3 and not kwargs:
        owner, name, value = args
        is_flag = name.is_python_constant() and name.as_python_constant() == "requires_grad"
        if is_flag and _is_true(value) and _start_requiring(tx, owner):
            return ConstantVariable.create(None)
    return stock(builtin, tx, args, kwargs)


def _keyword(stock: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if isinstance(function.value, type) or "requires_grad" not in kwargs or not _is_true(kwargs["requires_grad"]):
        return stock(function, tx, args, kwargs)
    made = stock(function, tx, args, {**kwargs, "requires_grad": ConstantVariable.create(False)})
    return made.call_method(tx, "requires_grad_", [], {})


@contextmanager
def gradient_flags_traced() -> Iterator[None]:
    with (
        training_dynamo.patch_tensor_method(_method),
        training_dynamo.patch_setattr(_assignment),
        dynamo.patch_torch_call(_keyword),
    ):
        yield


def _parameter_ids(optimizers: OptimizerList | None) -> set[int]:
    assert optimizers, "only its own step calls this code"
    return set(map(id, optimizers.parameters()))


class InputGradients:
    """The inputs of one graph that the optimizer does not hold. Their gradients go to `grad`, as after `backward`."""

    def __init__(self, graph: LossGraph, inputs: Sequence[Any], optimizers: weakref.ref[OptimizerList]) -> None:
        owned = _parameter_ids(optimizers())
        differentiated = graph.outline.differentiated
        self.candidates = [i for i in differentiated if id(inputs[i]) not in owned or not inputs[i].requires_grad]
        self._graph_for = functools.cache(graph.giving_gradients)
        self._optimizers = optimizers

    def run(self, run: Callable[[LossGraph, Sequence[Any]], Sequence[Any]], inputs: Sequence[Any]) -> Sequence[Any]:
        owned = _parameter_ids(self._optimizers())
        positions = tuple(i for i in self.candidates if id(inputs[i]) not in owned and inputs[i].is_leaf)
        results = run(self._graph_for(positions), inputs)
        count = len(results) - len(positions)
        for position in self.candidates:
            inputs[position].requires_grad_()
        if pairs := [(inputs[i], grad) for i, grad in zip(positions, results[count:], strict=True) if grad is not None]:
            tensors, gradients = zip(*pairs, strict=True)
            torch.autograd.backward(tensors, gradients)
        return results[:count]
