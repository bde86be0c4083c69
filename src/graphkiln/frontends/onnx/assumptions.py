"""Shape guards: assumptions about the inputs' sizes, which are checked whenever a call brings new sizes.

A symbol's hint is its size in the example call, if there is one, and otherwise a typical size. A requirement holds for
every valid call. A guess holds for the hints, and specialises the graph to their case.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from graphkiln.frontends.model import Condition, Premise
from graphkiln.ir.graph import require
from graphkiln.ir.symbolic import (
    Size,
    Symbol,
    at_most,
    ceil_divide,
    evaluate,
    hint_of,
    maximum,
    of_atom,
    substitute,
    symbols_of,
    terms_of,
)

_SEARCHED_HINTS = 1 << 16


class NeedsHints(Exception):
    """The model cannot take the typical sizes. `hints` holds some that suit it better, if there are any."""

    def __init__(self, reason: str, hints: dict[Symbol, int]) -> None:
        super().__init__(reason)
        self.hints = hints


def suitable_hints(slack: Size, smallest: int = 2) -> dict[Symbol, int]:
    """The nearest one value for the sizes that are largest now, such as an image's height and width, or for one."""
    symbols = sorted(symbols_of(slack), key=lambda atom: atom.name)
    hints = {atom.name: atom.hint for atom in symbols}
    groups = [[atom for atom in symbols if atom.hint >= least] for least in sorted(hints.values())[::-1]]
    for chosen in (*groups, *([atom] for atom in symbols)):
        trials = np.arange(max(smallest, *(symbol.low for symbol in chosen)), _SEARCHED_HINTS, dtype=float)
        allowed = trials[evaluate(slack, hints | {symbol.name: trials for symbol in chosen}) >= 0]
        if allowed.size:
            # A least size is seldom typical, and later layers would ask for more.
            wanted = 4 * allowed[0] if allowed[0] > chosen[0].hint else chosen[0].hint
            return dict.fromkeys(chosen, int(allowed[abs(allowed - wanted).argmin()]))
    return {}


class Assumptions:
    """Collects the guards of one import. With `is_general`, it guesses only where the graph's structure needs it."""

    def __init__(
        self, symbols: Collection[Symbol], has_example: bool, is_general: bool, flags: Mapping[int, int]
    ) -> None:
        """`flags` are the hints for inputs of one integer or bool, by position."""
        self._symbols, self._has_example, self.is_general = frozenset(symbols), has_example, is_general
        self._may_not_run = False
        self.guesses: dict[Size, None] = {}  # the slack of each comparison that was decided by the hints
        self._reasons: dict[Size, str] = {}
        self.learned: dict[Symbol, Size] = {}  # tighter symbols or equal sizes, with which a second import is simpler
        self.flags, self.premises = dict(flags), dict[Premise, None]()
        self.place = ""  # what is being imported

    @property
    def conditions(self) -> tuple[Condition, ...]:
        return tuple(map(Condition._make, self._reasons.items()))

    @contextmanager
    def trial(self, may_not_run: bool = False) -> Iterator[None]:
        """An error takes back what was assumed inside. What may not run cannot ask for other sizes than the hints."""
        before, outer = (dict(self._reasons), dict(self.learned)), self._may_not_run
        self._may_not_run |= may_not_run
        try:
            yield
        except Exception:
            self._reasons, self.learned = before
            raise
        finally:
            self._may_not_run = outer

    def hint(self, size: Size) -> int:
        return hint_of(substitute(size, self.learned))

    def covers(self, *sizes: Size) -> bool:
        """Whether the inputs' shapes give these sizes, so that no kernel has to run first."""
        return all(symbols_of(size) <= self._symbols for size in sizes)

    def may_guess(self, *sizes: Size) -> bool:
        return not self.is_general and self.covers(*sizes)

    def may_require(self, size: Size) -> bool:
        """To require something for a branch that may not run is to guess that it runs."""
        return self.may_guess(size) if self._may_not_run and not isinstance(size, int) else self.covers(size)

    def require(self, slack: Size, problem: str) -> None:
        """`slack` must not be negative."""
        if at_most(0, slack):
            return
        require(hint_of(slack) >= 0 or not (self._has_example or self._may_not_run or isinstance(slack, int)), problem)
        reason = self._reasons.setdefault(slack, f"at {self.place}, {problem}")
        if self.hint(slack) < 0:
            raise NeedsHints(reason, suitable_hints(slack) or suitable_hints(slack, 1))
        match terms_of(slack):
            case (((Symbol() as atom,), factor), ((), offset)) if factor > 0 and atom not in self.learned:
                low = ceil_divide(-offset, factor)
                assert isinstance(low, int)
                self._learn(atom, of_atom(Symbol(atom.name, low, None, atom.hint)))

    def require_equal(self, left: Size, right: Size, problem: str) -> None:
        difference = substitute(left - right, self.learned)
        for monomial, factor in reversed(terms_of(difference)):
            if len(monomial) == 1 and isinstance(atom := monomial[0], Symbol) and abs(factor) == 1:
                value = of_atom(atom) - difference * factor
                if atom not in symbols_of(value) and at_most(0, value):
                    self._learn(atom, value)
                    break
        self.require(-maximum(left - right, right - left), problem)

    def _learn(self, atom: Symbol, value: Size) -> None:
        self.learned = {symbol: substitute(size, {atom: value}) for symbol, size in self.learned.items()}
        if atom in self._symbols:
            self.learned[atom] = value

    def is_at_most(self, left: Size, right: Size) -> bool:
        holds = self.hint(right - left) >= 0
        self.require(
            self._guessed(right - left if holds else left - right - 1), "sizes compare otherwise than was assumed"
        )
        return holds

    def is_equal(self, left: Size, right: Size) -> bool:
        difference = left - right
        if self.hint(difference) == 0:
            self._guessed(-maximum(difference, -difference))
            self.require_equal(left, right, "sizes differ that were assumed to be equal")
            return True
        if not at_most(1, difference) and not at_most(difference, -1):
            slack = self._guessed(maximum(difference, -difference) - 1)
            self.require(slack, "sizes are equal that were assumed to differ")
        return False

    def decide(self, test: Premise) -> bool:
        """Specialises the graph to the test's outcome for the input's hint. With no hint, the test holds."""
        suitable = test.low if test.is_inside else test.high + 1
        holds = test.holds(self.flags.setdefault(test.position, suitable))
        self.premises[test._replace(is_inside=test.is_inside == holds)] = None
        return holds

    def _guessed(self, slack: Size) -> Size:
        if not at_most(0, slack):
            self.guesses[slack] = None
        return slack
