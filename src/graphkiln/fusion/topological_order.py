"""An incremental topological order, which rejects any new dependency that would make a cycle."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

_SEARCH_LIMIT = 256  # keeps each merge's cost bounded; past it the merge is refused


@dataclass(eq=False)
class Ordered:
    """A vertex of the dependency graph. Sorting by `position` puts each after all that it `needs`."""

    position: tuple[float, ...] = ()
    needs: dict["Ordered", None] = field(default_factory=dict)


class Order:
    """Assigns positions to vertices, and repairs them as edges are added."""

    def __init__(self) -> None:
        self._counter = itertools.count()

    def append(self, member: Ordered, needs: Iterable[Ordered]) -> None:
        member.position = (next(self._counter), math.inf)
        member.needs.update(dict.fromkeys(needs))

    def add_needs(self, member: Ordered, needs: Iterable[Ordered]) -> bool:
        """Moves the new needs, and theirs, ahead of `member`. Refuses if one of them needs `member`."""
        direct = [need for need in needs if need is not member]
        late = {need for need in direct if need.position > member.position}
        pending = list(late)
        while pending:
            for ancestor in pending.pop().needs:
                if ancestor is member or len(late) > _SEARCH_LIMIT:
                    return False
                if ancestor.position > member.position and ancestor not in late:
                    late.add(ancestor)
                    pending.append(ancestor)
        for moved in sorted(late, key=lambda moved: moved.position):
            moved.position = (*member.position[:-1], next(self._counter), math.inf)
        member.needs.update(dict.fromkeys(direct))
        return True
