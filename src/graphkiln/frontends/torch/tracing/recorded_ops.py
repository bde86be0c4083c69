"""The list of ATen calls that recording produces and the importer consumes."""

from dataclasses import dataclass
from typing import Any

import torch

from graphkiln.compat import tensors
from graphkiln.frontends.torch.aten.layouts import geometry_of
from graphkiln.frontends.torch.aten.schemas import Overload, leaves


class Snapshot:
    """A fake tensor's metadata at one moment. In-place views can change the tensor's own later.

    A complex tensor is seen as real pairs.
    """

    __slots__ = ("device", "dtype", "fake", "offset", "shape", "strides")

    def __init__(self, fake: torch.Tensor) -> None:
        self.fake = fake  # Holding it keeps its id from being reused.
        self.shape, self.strides = geometry_of(fake)
        self.dtype, self.device = fake.dtype.to_real(), str(fake.device)
        self.offset = 2 * fake.storage_offset() if fake.is_complex() else fake.storage_offset()

    @property
    def storage(self) -> int:
        """Equal for views of one tensor."""
        return int(tensors.storage_id(self.fake.untyped_storage()))


@dataclass(frozen=True, slots=True)
class RecordedOp:
    """One use of an op, with snapshots in place of fake tensors, and recordings in place of bodies."""

    op: Overload
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[Any]  # flattened
    source: str | None
    on_host: bool = False  # even if the op has a lowering


@dataclass(frozen=True, slots=True)
class Assumption:
    """A condition on data-dependent numbers that PyTorch assumes from here on, and that the program must check."""

    condition: Any  # a SymPy expression


@dataclass(frozen=True, eq=False)
class Recording:
    """The calls of a function, or of the body of a branch or loop, in order."""

    inputs: list[Any]
    calls: list[RecordedOp | Assumption]
    results: list[Any]

    def all_calls(self) -> list[RecordedOp]:
        """Those of its bodies too."""
        calls = [call for call in self.calls if isinstance(call, RecordedOp)]
        bodies = [leaf for call in calls for leaf in leaves(call.args) if isinstance(leaf, Recording)]
        return calls + [call for body in bodies for call in body.all_calls()]
