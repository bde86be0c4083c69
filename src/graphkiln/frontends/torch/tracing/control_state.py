"""Turns the tensors that a branch or loop mutates into variables of the builder, which carries them through it."""

from collections.abc import Mapping, Sequence

from graphkiln.frontends.torch.aten.schemas import by_name, leaves, written_names
from graphkiln.frontends.torch.tracing.aliases import Alias
from graphkiln.frontends.torch.tracing.recorded_ops import Recording, Snapshot
from graphkiln.ir import Builder, Node


class BodyState:
    """The outer storages that one op's bodies use. The mutated ones become variables, and the rest are `fixed`."""

    def __init__(
        self, bodies: Sequence[Recording], aliases: Mapping[Snapshot, Alias], builder: Builder, known: dict[int, Node]
    ) -> None:
        """`known` keeps each storage's variable, which must stay the same when an outer body is built again."""
        self._builder = builder
        self._variables: dict[Alias, Node] = {}
        calls = [(call.op, by_name(call.op, call.args, call.kwargs), call) for x in bodies for call in x.all_calls()]
        written = {
            x.storage for op, named, _ in calls for name in written_names(op) for x in leaves(named.get(name)) if x
        }
        used = (x for _, _, call in calls for x in leaves([call.args, call.kwargs]) if isinstance(x, Snapshot))
        roots = {tensor.storage: aliases[tensor].root for tensor in used if tensor in aliases}
        for storage in filter(written.__contains__, roots):
            if storage not in known:
                known[storage] = builder.variable(roots[storage].read().tensor)
            self._variables[roots[storage]] = known[storage]
        self.fixed = set(roots.values()).difference(self._variables)

    def store(self) -> None:
        for root, variable in self._variables.items():
            self._builder.assign(variable, root.read())

    def fetch(self) -> None:
        for root, variable in self._variables.items():
            root.write(self._builder.load(variable))
