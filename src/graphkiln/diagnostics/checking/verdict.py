"""The result of `graphkiln.check`, and the comparisons that lead to it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from graphkiln.compat.pickling import VERSION_KEY, public, with_version, without_version
from graphkiln.diagnostics.checking.comparison import Coarsening, Difference, Results, compare, distances, has_fault
from graphkiln.diagnostics.checking.faults import Culprit, recording_runs
from graphkiln.ir.text import printable
from graphkiln.runtime.observers import Execute, Lap, observing
from graphkiln.runtime.plan import is_collective
from graphkiln.runtime.program import BoundProgram

_ROWS_SHOWN = 8
SHARED_BY_RANKS = "check repeats a call as often as it needs, so it cannot take one that ranks make together."


@public
@dataclass(frozen=True, repr=False)
class Verdict:
    """The result of `graphkiln.check`. It is true if every difference is rounding error."""

    differences: list[Difference]  # nearest to a fault first
    culprit: Culprit | None
    reference: str  # what stood for eager: "eager", or the "interpreter" of the captured graphs
    # For a session with a `precision`: each output's distance from the original model's, as a share of its 2-norm.
    precision_errors: dict[str, float] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.culprit is None

    def __getstate__(self) -> dict[str, Any]:
        return with_version(asdict(self) | {"culprit": self.culprit and self.culprit._asdict()})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"precision_errors": {}} | without_version(state))
        if VERSION_KEY in state:
            differences, culprit = [Difference(**row) for row in state["differences"]], state["culprit"]
            vars(self).update(differences=differences, culprit=culprit and Culprit(**culprit))

    def __repr__(self) -> str:
        rows = self.differences[:_ROWS_SHOWN]
        lines = [f"A fault in {self.culprit}." if self.culprit else "No fault: any difference is rounding.", ""]
        lines += [f"{'error against float64:':>36}", f"{'compiled':>10}{self.reference:>13}{'allowed':>13}  result"]
        lines += [
            f"{x.compiled_error:10.1e}{x.eager_error:13.1e}{x.allowed_error:13.1e}  {x.name}{'  <- fault' * x.is_fault}"
            for x in rows
        ]
        lines += [f"{'':38}and {more} more"] if (more := len(self.differences) - len(rows)) else []
        if self.precision_errors:
            lines += ["", "error against the original model:"]
            lines += [f"{error:10.1e}  {name}" for name, error in self.precision_errors.items()]
        return "\n".join(map(printable, lines))


class Trial(Protocol):
    """One call, which can be made again and again from the same state."""

    def compiled(self) -> Results: ...

    def eager(self, way: Coarsening | None) -> tuple[Results, Results] | None:
        """Its results and those of its float64 run, or None if they cannot be compared with the compiled ones."""


def verdict_on(trial: Trial) -> Verdict:
    """Compares with eager PyTorch, or with the interpreter if eager's results are not comparable."""
    if not (eager := trial.eager(None)):
        return verdict_against_interpreter(trial.compiled)
    with _requiring_a_run():
        compiled = trial.compiled()
    differences = _worst_first(compare(compiled, *eager, functools.partial(_moved_by, trial, eager[1])))
    del compiled, eager
    if not has_fault(differences):
        return Verdict(differences, None, "eager")
    return Verdict(differences, verdict_against_interpreter(trial.compiled).culprit or Culprit("capture"), "eager")


def verdict_against_interpreter(call: Callable[[], object]) -> Verdict:
    """Compares each program that the call runs with the interpreter's results for the program's graph."""
    with _requiring_a_run(), recording_runs() as runs:
        call()
    differences, culprit = list[Difference](), None
    for run in runs:
        differences += run.differences()
        if has_fault(differences):
            culprit = run.culprit()
            break
    return Verdict(_worst_first(differences), culprit, "interpreter")


@contextmanager
def _requiring_a_run() -> Iterator[None]:
    seen: list[BoundProgram] = []

    def note(bound: BoundProgram, execute: Execute, *arguments: Any) -> Sequence[Lap]:
        if any(map(is_collective, bound.program.plan.steps)):
            raise ValueError(SHARED_BY_RANKS)
        seen.append(bound)
        return execute(*arguments)

    with observing(note):
        yield
    if not seen:
        raise ValueError("The call ran no compiled program, so there is nothing to check. `explain` tells why.")


def _moved_by(trial: Trial, exact: Results, way: Coarsening) -> dict[str, float]:
    return distances(coarse[1], exact) if (coarse := trial.eager(way)) else {}


def _worst_first(differences: list[Difference]) -> list[Difference]:
    return sorted(differences, key=lambda x: (not x.is_fault, -x.compiled_error / (x.allowed_error or 1)))
