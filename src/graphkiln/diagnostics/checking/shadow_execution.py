"""Shadow execution: repeats each op of an eager PyTorch run in float64, with no change to the model or its code."""

import weakref
from contextlib import suppress
from typing import Any

import torch

from graphkiln.compat.dispatch import TorchDispatchMode
from graphkiln.compat.operators import HigherOrderOperator
from graphkiln.compat.pytrees import tree_leaves, tree_map
from graphkiln.diagnostics.checking.comparison import Coarsening, coarsened
from graphkiln.frontends.torch.aten.layouts import is_plain
from graphkiln.frontends.torch.aten.schemas import by_name, written_names


def _tensors(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor) and is_plain(leaf)]


def _whole(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


class Shadow(TorchDispatchMode):
    """Each storage has a shadow with the same strides and offsets, so views and writes in place carry over.

    Python's control flow follows eager's own values. An op with no float64 form passes on eager's result.
    """

    supports_higher_order_operators = True

    def __init__(self, way: Coarsening | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_comparable = True
        self._way = way
        self._shadows = weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Any, torch.Tensor]]()
        self._seen = weakref.WeakSet[torch.UntypedStorage]()
        self._originals: list[tuple[torch.UntypedStorage, torch.Tensor]] = []

    def undo(self) -> None:
        """Gives all memory that the run found in place its first contents again."""
        for storage, original in self._originals:
            if storage.nbytes() == len(original) and not torch.equal(now := _whole(storage, torch.uint8), original):
                now.copy_(original)

    def forget_shadows(self) -> None:
        self._shadows.clear()

    def of(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return torch.float64 if value.is_floating_point else value
        if not isinstance(value, torch.Tensor) or not is_plain(value):
            return value
        storage = value.untyped_storage()
        form, shadow = self._shadows.get(storage, (None, value))
        if form != (value.dtype, storage.nbytes()):
            shadow = self._rounded(_whole(storage, value.dtype).to(self.of(value.dtype), copy=True), value.dtype)
            self._shadows[storage] = (value.dtype, storage.nbytes()), shadow
        return shadow.as_strided(value.shape, value.stride(), value.storage_offset())

    def _rounded(self, wide: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if not self._way or not dtype.is_floating_point or wide.dtype is not torch.float64:
            return wide
        bits: torch.Tensor = coarsened(wide.view(torch.int64), str(dtype).removeprefix("torch."), self._way)
        return bits.view(torch.float64)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = _tensors((args, kwargs))
        for storage in map(torch.Tensor.untyped_storage, given):
            if storage not in self._seen:
                self._seen.add(storage)
                self._originals.append((storage, _whole(storage, torch.uint8).clone()))
        # A body's ops are not seen, and a generator of the user's cannot be set back.
        has_generator = any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values()))
        self.is_comparable &= not (isinstance(op, HigherOrderOperator) or has_generator)
        if not self.is_comparable or op.is_view or torch.Tag.inplace_view in op.tags:
            return self._noted(op(*args, **kwargs))
        wide_args, wide_kwargs = tree_map(self.of, (args, kwargs))
        result = self._noted(op(*args, **kwargs))
        written = _tensors([by_name(op, args, kwargs).get(name) for name in written_names(op)])
        if op.namespace in ("aten", "prims"):  # Another op may have effects of its own.
            with suppress(RuntimeError, IndexError):
                self._keep(result, op(*wide_args, **wide_kwargs), given, written)
                return result
        for tensor in written if op.namespace == "aten" else given:
            self._shadows.pop(tensor.untyped_storage(), None)
        return result

    def _noted(self, result: Any) -> Any:
        self._seen.update(tensor.untyped_storage() for tensor in _tensors(result))
        return result

    def _keep(self, result: Any, wide: Any, given: list[torch.Tensor], written: list[torch.Tensor]) -> None:
        storages = {tensor.untyped_storage() for tensor in given}
        for real, exact in zip(_tensors(result), _tensors(wide), strict=False):
            if real.untyped_storage() not in storages and real.shape == exact.shape:
                self.of(real).copy_(self._rounded(exact, real.dtype))
        for real in written if self._way else ():
            self.of(real).copy_(self._rounded(self.of(real), real.dtype))
