"""Zero skipping: finds the steps of a GEMM's inner loop that can be left out without hiding a NaN or an infinity.

Steps in which the left operand is all zeros add nothing. Masked keys, padded taps and the gradients of padding tokens
all show up as such. Leaving them out changes no sum, so the result does not depend on which rows share a tile.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from graphkiln.backends.cpu.codegen.emitter import LlvmFunction, Pointer, Register, Variable
from graphkiln.ir.dtypes import DType

NOTE_WORDS = 2
_STRETCH = 16  # steps, which are skipped together or not at all
_CHECKED_TOGETHER = 4  # steps
_MOST_SPANS = 64
_MODERATE = 2.0**32
_STEPS_CHECKED_PER_STEP = 3  # Checking the right operand costs a third of multiplying a tile by it.
_PASSED, _FAILED = -1, -2


class LiveSpans:
    """For each panel, ranges of steps that cover all that matter below `steps`.

    `left(k, count)` lazily loads some steps of the left operand, and `right(panel, k, count)` of the right one.
    Skipping is safe only if the right operand is finite, and checking that has a cost. So the first word of `note`,
    which the caller zeroes for each right operand, counts the steps that could have been skipped until they would have
    paid for a check, and then holds its outcome. The second word is how many panels are not wholly masked.
    """

    def __init__(
        self,
        steps: Register,
        panels: Register,
        left: Callable[[Register, int], Iterator[Register]],
        right: Callable[[Register, Register, int], Iterator[Register]],
        note: Pointer,
    ) -> None:
        function = self._function = steps.function
        self._edges = function.allocate(f"[{2 * _MOST_SPANS + 2} x i64]")
        self._count, start, zeros = (Variable(function.constant(0)) for _ in range(3))
        with function.loop(0, (steps & -_STRETCH).intrinsic("smin", 2 * _STRETCH * _MOST_SPANS), _STRETCH) as k:
            vectors = left(k, _STRETCH)
            with function.when(~next(vectors).differs(0).any()), function.when(~_magnitude(vectors).differs(0).any()):
                self._append(start.get(), k)
                start.set(k + _STRETCH)
                zeros.set(zeros.get() + _STRETCH)
        self._unmasked = Variable(note.offset(1, DType.I64).load(DType.I64).intrinsic("smin", panels))
        with function.when(self._unmasked.get() < panels), function.loop(0, steps, _CHECKED_TOGETHER) as k:
            self._unmasked.set(_is_moderate(left(k, _CHECKED_TOGETHER)).select(self._unmasked.get(), panels))
        saved = zeros.get() * panels + (panels - self._unmasked.get()) * steps
        with function.when(saved > 0):
            with function.when(note.load(DType.I64) >= 0):
                note.store(forgone := note.load(DType.I64) + saved)
                with function.when(forgone * _STEPS_CHECKED_PER_STEP >= steps * panels):
                    note.store(_check(function, steps, panels, right))
            with function.when(note.load(DType.I64).differs(_PASSED)):
                self._count.set(0)
                start.set(0)
                self._unmasked.set(panels)
        self._append(start.get(), steps)

    def _append(self, start: Register, stop: Register) -> None:
        count = self._count.get()
        self._edges.offset(count, DType.I64).store(start)
        self._edges.offset(count + 1, DType.I64).store(stop)
        self._count.set((start < stop).select(count + 2, count))

    @contextmanager
    def of_panel(self, panel: Register) -> Iterator[tuple[Register, Register]]:
        with self._function.loop(0, (panel < self._unmasked.get()).select(self._count.get(), 0), 2) as number:
            start, stop = (self._edges.offset(number + end, DType.I64).load(DType.I64) for end in (0, 1))
            yield start, stop


def _magnitude(vectors: Iterator[Register]) -> Register:
    first, *others = map(abs, vectors)
    return sum(others, first)


def _is_moderate(vectors: Iterator[Register]) -> Register:
    return ~(~(_magnitude(vectors) < _MODERATE)).any()


def _check(
    function: LlvmFunction,
    steps: Register,
    panels: Register,
    right: Callable[[Register, Register, int], Iterator[Register]],
) -> Register:
    outcome = Variable(function.constant(_PASSED))
    with function.loop(0, panels) as panel, function.loop(0, steps, _CHECKED_TOGETHER) as k:
        outcome.set(_is_moderate(right(panel, k, _CHECKED_TOGETHER)).select(outcome.get(), _FAILED))
    return outcome.get()
