"""Times one kernel, or the library's product in its place, on made-up operands."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

from graphkiln.backends.gpu.codegen.contraction import Product
from graphkiln.backends.gpu.codegen.launches import Source
from graphkiln.backends.gpu.executor import contexts
from graphkiln.backends.gpu.executor.contexts import Action, ExecutionContext
from graphkiln.backends.gpu.executor.library import call_routine
from graphkiln.compat import dispatch
from graphkiln.ir import DType, Graph, Tensor
from graphkiln.ir.symbolic import evaluate

Result = TypeVar("Result")
_RUNS = 7
_LONG = 1 << 20  # as an integer operand: a gather clamps it, and attention takes it for a mask that hides nothing


class Trial:
    def __init__(self, body: Graph, sizes: Mapping[str, int], context: ExecutionContext) -> None:
        self._body, self._sizes, self._context = body, sizes, context
        self._generator = torch.Generator(context.device)  # The user's random numbers stay as they were.
        self._arguments = [
            self._made_up(node.type if isinstance(node.type, Tensor) else Tensor(DType.I64, ()))
            for node in (*body.parameters, *body.outputs)
        ]

    def _made_up(self, tensor: Tensor) -> torch.Tensor:
        shape = [evaluate(size, self._sizes) for size in tensor.shape]
        empty = torch.empty(shape, dtype=getattr(torch, tensor.dtype.value), device=self._context.device)
        if not tensor.dtype.is_float:
            return empty.fill_(min(_LONG, tensor.dtype.highest))
        return empty.uniform_(0.01, 1, generator=self._generator)

    def _seconds(self, issue: Callable[[int, bool], None]) -> float:
        return min(self._context.timed(Action(issue), [Action(issue)] * _RUNS))

    def time_kernel(self, source: Source, launch: Mapping[str, object]) -> float:
        addresses = [argument.data_ptr() for argument in self._arguments]
        table = torch.tensor([0, 0, *addresses, *self._sizes.values()], device=self._context.device)
        if not (units := evaluate(source.units, self._sizes)):
            return 0
        return self._seconds(self._context.kernel(dict(launch), bool(launch["wide"]), units, table, [0, units, 1]))

    def time_library(self) -> float:
        product = Product(self._body)
        shapes = (product.height, product.width), (product.height, product.depth), (product.depth, product.width)
        matrices = []
        for side, shape in enumerate(shapes, -1):
            is_transposed = side >= 0 and (matrix := product.matrix(side)) and matrix.is_transposed
            made = self._made_up(Tensor(product.dtype, (product.batch, *shape[:: -1 if is_transposed else 1])))
            matrices.append(made.mT if is_transposed else made)
        call_routine("matmul", matrices, ())  # The first call makes a handle.
        return self._seconds(lambda *_: call_routine("matmul", matrices, ()))


def tried(
    body: Graph, sizes: Mapping[str, int], index: int | None, measure: Callable[[Trial], Result]
) -> Result | None:
    """None if the card has no room for the operands."""
    context = contexts.lease(index)
    try:
        with context.driver_context, dispatch.modes_disabled():
            return measure(Trial(body, sizes, context))
    except torch.OutOfMemoryError:
        return None
    finally:
        contexts.release(context)
