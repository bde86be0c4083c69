"""Finds the steps of a dot whose left operand is all zeros, which add nothing as long as the right one is finite.

Masked keys, padded taps and the gradients of padding tokens all show up as such steps. Leaving them out changes no
sum, so the result does not depend on which rows share a tile.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from graphkiln.codegen.cpu.emitter import Function, Pointer, Register, Variable
from graphkiln.ir.dtypes import DType

STRETCH = 16  # steps, which are skipped together or not at all
_MOST_SPANS = 64
_STEPS_CHECKED_PER_STEP = 3  # Checking the right operand costs a third of multiplying a tile by it.
_FINITE, _NOT_FINITE = -1, -2


class LiveSpans:
    """Ranges of steps that cover all that matter below `steps`.

    `left(k)` lazily loads a stretch of the left operand, and `right()` loops over the right one. `verdict` is a word
    that the caller zeroes for each right operand: it counts the steps forgone until a check is worth its cost.
    """

    def __init__(
        self,
        steps: Register,
        left: Callable[[Register], Iterator[Register]],
        right: Callable[[], AbstractContextManager[list[Register]]],
        verdict: Pointer,
    ) -> None:
        function = self._function = steps.function
        self._edges = function.allocate(f"[{2 * _MOST_SPANS + 2} x i64]")
        self._count, start, skipped = (Variable(function.constant(0)) for _ in range(3))
        with function.loop(0, (steps & -STRETCH).intrinsic("smin", 2 * STRETCH * _MOST_SPANS), STRETCH) as k:
            vectors = left(k)
            with function.when(~next(vectors).differs(0).any()), function.when(~_any_nonzero(vectors)):
                self._append(start.get(), k)
                start.set(k + STRETCH)
                skipped.set(skipped.get() + STRETCH)
        with function.when(skipped.get() > 0):
            with function.when(verdict.load(DType.I64) >= 0):
                verdict.store(forgone := verdict.load(DType.I64) + skipped.get())
                with function.when(forgone * _STEPS_CHECKED_PER_STEP >= steps):
                    verdict.store(_all_finite(function, right).select(function.constant(_FINITE), _NOT_FINITE))
            with function.when(verdict.load(DType.I64).differs(_FINITE)):
                self._count.set(0)
                start.set(0)
        self._append(start.get(), steps)

    def _append(self, start: Register, stop: Register) -> None:
        count = self._count.get()
        self._edges.offset(count, DType.I64).store(start)
        self._edges.offset(count + 1, DType.I64).store(stop)
        self._count.set((start < stop).select(count + 2, count))

    @contextmanager
    def each(self) -> Iterator[tuple[Register, Register]]:
        with self._function.loop(0, self._count.get(), 2) as number:
            start, stop = (self._edges.offset(number + end, DType.I64).load(DType.I64) for end in (0, 1))
            yield start, stop


def _any_nonzero(vectors: Iterator[Register]) -> Register:
    found = next(vectors).differs(0)
    for vector in vectors:
        found |= vector.differs(0)
    return found.any()


def _all_finite(function: Function, right: Callable[[], AbstractContextManager[list[Register]]]) -> Register:
    is_finite = Variable(function.constant(True, DType.BOOL))
    with right() as vectors:
        # A sum that overflows only forgoes the skipping.
        total = sum(vectors[1:], vectors[0])
        is_finite.set(is_finite.get() & ~(total - total).is_nan().any())
    return is_finite.get()
