"""A trace's input signature: the tensor layouts and Python numbers that the trace is valid for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from graphkiln.frontends.size_constraints import Guard, SizeConstraints, SymbolSource
from graphkiln.frontends.torch.aten.layouts import TORCH_DTYPES, Layout, geometry_of, is_plain
from graphkiln.ir.symbolic import Size


class Slot(NamedTuple):
    """The place of a size, a stride or a scalar among the inputs, whose value may differ between calls."""

    position: int
    part: str  # "size", "stride", "value" for a Python number, or "item" for the number in a 0-d tensor
    axis: int = 0

    def read(self, inputs: Sequence[Any]) -> Any:
        given = inputs[self.position]
        if self.part == "size":
            return given.shape[self.axis]
        if self.part == "stride":
            return given.stride(self.axis)
        value = given.item() if self.part == "item" else given
        return value if type(value) is int else repr(value)  # The text tells 0.0 from -0.0, and NaN equals it.


class Signature(NamedTuple):
    layouts: tuple[Layout | None, ...]  # None for an input that is not a tensor
    slots: tuple[Slot, ...]
    symbols: tuple[str | None, ...]  # for each slot, the symbol that it binds
    expected: tuple[Size | str, ...]  # for each slot, what it must equal
    guards: tuple[Guard, ...]

    @staticmethod
    def from_tuples(layouts: Any, slots: Any, *rest: Any) -> "Signature":
        return Signature(tuple(layout and Layout(*layout) for layout in layouts), tuple(map(Slot._make, slots)), *rest)

    def sizes_for(self, inputs: Sequence[Any]) -> dict[str, int] | None:
        """The symbols' values, or None if the trace does not hold for these inputs."""
        values = [slot.read(inputs) for slot in self.slots]
        sources = {name: SymbolSource(position) for position, name in enumerate(self.symbols) if name}
        if any(type(values[source.position]) is not int for source in sources.values()):
            return None
        constraints = SizeConstraints(sources, self.expected, self.guards)
        sizes = constraints.solve(values)
        if constraints.failed_guard(sizes) is not None or any(constraints.mismatches(values, sizes)):
            return None
        tensors = zip(inputs, self.layouts, strict=True)
        return sizes if all(_fits(tensor, layout, sizes) for tensor, layout in tensors if layout) else None


def _fits(tensor: torch.Tensor, layout: Layout, sizes: dict[str, int]) -> bool:
    shape, strides, _ = layout.evaluated(sizes)
    if not is_plain(tensor) or str(tensor.device) != layout.device:
        return False
    if (tensor.is_complex(), tensor.is_conj()) != (layout.is_complex, layout.is_conjugate):
        return False
    given_shape, given_strides = geometry_of(tensor)
    if tensor.dtype.to_real() != TORCH_DTYPES[layout.dtype] or given_shape != shape:
        return False
    return 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, strides, given_strides, strict=True))
