"""Lets a checkpointed region set an outer object's attribute, provided that it puts the old value back.

Dynamo refuses such writes, because its recomputation would not repeat them. Those that are undone need no repeating.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from graphkiln.compat import dynamo


class _Region(NamedTuple):
    """A checkpoint that is being traced."""

    outer_tracer: Any
    originals: dict[tuple[Any, str], Any]  # of the attributes that it has set, by object and name


def _is_same(a: Any, b: Any) -> bool:
    a, b = a.realize(), b.realize()
    if isinstance(a, dynamo.ConstantVariable) and isinstance(b, dynamo.ConstantVariable):
        return repr(a.value) == repr(b.value)
    return a is b


class RestoredWrites:
    """Follows the checkpoints of one trace."""

    def __init__(self) -> None:
        self._regions: list[_Region] = []

    def call_checkpoint(self, stock: Callable[..., Any], variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        effects = tx.output.side_effects
        pending = {(item, name) for item, names in effects.store_attr_mutations.items() for name in names}
        self._regions.append(region := _Region(tx.output.current_tracer, {}))
        try:
            result = stock(variable, tx, args, kwargs)
        finally:
            self._regions.pop()
        for (item, name), original in region.originals.items():
            if not _is_same(effects.store_attr_mutations[item][name], original):
                why = f"a checkpointed region changes `{name}`, and its recomputation must do so again"
                dynamo.break_graph(why)
            if (item, name) not in pending:
                dynamo.forget_attribute_store(effects, item, name)
        return result

    def store_attr(
        self, stock: Callable[..., None], effects: Any, item: Any, name: str, *args: Any, **kwargs: Any
    ) -> None:
        tx = dynamo.current_translator().output.current_tx
        region = self._regions[-1] if self._regions else None
        is_old_object = isinstance(item, dynamo.UserDefinedObjectVariable) and item.source is not None
        is_set = is_old_object and name in getattr(item.value, "__dict__", ())
        if not (region and is_set and tx.output.current_tracer.parent is region.outer_tracer):
            return stock(effects, item, name, *args, **kwargs)
        if (item, name) not in region.originals:
            region.originals[item, name] = dynamo.traced_attribute(tx, item, name)
        with dynamo.side_effects_allowed(tx):
            return stock(effects, item, name, *args, **kwargs)
