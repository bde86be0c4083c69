"""Functionalization: turns views and in-place writes into pure values.

Each storage has a current value. A view is a chain of steps from it, and a write runs that chain backwards.
"""

from graphkiln.frontends.torch.aten.layouts import Layout
from graphkiln.frontends.torch.lowerings.views import View, reshaped, scattered, transposed
from graphkiln.ir import Node, ops
from graphkiln.ir.symbolic import dot, product


def strided(layout: Layout) -> View:
    """From a flat storage."""
    return scattered(lambda x: ops.remap(x, layout.shape, lambda *at: [layout.offset + dot(at, layout.strides)]))


class Alias:
    """One tensor during functionalization. A root holds its storage's value, and any other is a view of its parent."""

    def __init__(self, value: Node, layout: Layout, parent: "tuple[Alias, View] | None" = None) -> None:
        self.layout = layout
        self.root: Alias = parent[0].root if parent else self
        self.writes: int = self.root.writes if parent else 0  # how many of the storage's writes `_value` shows
        self._value, self._parent = value, parent

    @staticmethod
    def over(memory: Node, layout: Layout) -> "Alias":
        """A tensor in a new storage, whose content has the type `layout.physical`."""
        order = layout.memory_order
        view = strided(layout) if order is None else transposed(ops.inverse_order(order))
        return Alias(memory, Layout.row_major(memory.tensor)).viewed(view, layout)

    @staticmethod
    def holding(value: Node, layout: Layout) -> "Alias":
        """A tensor in a new storage."""
        if layout.offset == 0 and layout.memory_order is not None:
            return Alias(value, layout)
        memory = ops.constant(0, layout.dtype, [layout.offset + layout.span])
        alias = Alias(memory, Layout.row_major(memory.tensor)).viewed(strided(layout), layout)
        alias.write(value)
        return alias

    def viewed(self, view: View, layout: Layout) -> "Alias":
        return Alias(view.read(self.read()), layout, (self, view))

    def memory(self) -> "Alias":
        """The whole storage, with its axes in memory order."""
        order = self.root.layout.memory_order
        assert order is not None
        return self.root.viewed(transposed(order), Layout.row_major(self.root.layout.physical))

    def restrided(self, layout: Layout) -> "Alias":
        memory = self.memory()
        return memory.viewed(reshaped((product(memory.layout.shape),)), layout).viewed(strided(layout), layout)

    def read(self) -> Node:
        stale, alias = [], self
        while alias._parent and alias.writes != self.root.writes:
            stale.append((alias, alias._parent[1]))
            alias = alias._parent[0]
        value = alias._value
        for alias, view in reversed(stale):
            value = view.read(value)
            alias._value, alias.writes = value, self.root.writes
        return value

    @property
    def has_repeating_base(self) -> bool:
        """A write cannot run backwards through such a base, whose unchanged repeats would undo it."""
        alias = self._parent[0] if self._parent else self
        while alias._parent and not alias._parent[1].may_repeat:
            alias = alias._parent[0]
        return alias._parent is not None

    def write(self, value: Node) -> None:
        self.read()
        alias, writes = self, self.root.writes + 1
        while alias._parent:
            alias._value, alias.writes = value, writes
            alias, view = alias._parent
            value = view.write(alias._value, value)
        alias._value, alias.writes = value, writes
