"""Host ops: ops with no lowering, which call back into PyTorch. Each call is described in JSON, so it can be cached."""

import functools
import json
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from graphkiln.compat.dispatch import autocast_disabled
from graphkiln.frontends.torch.aten.fallbacks import Unsupported
from graphkiln.frontends.torch.aten.layouts import TORCH_DTYPES, as_pairs
from graphkiln.frontends.torch.aten.schemas import Overload, leaves, map_leaves, overload_named
from graphkiln.ir import DType
from graphkiln.ir.interpreter import Array
from graphkiln.ir.ops.collectives import PREFIX
from graphkiln.runtime.collectives.calls import run_call

SECOND_HALF = "results"
_first_half = threading.local()


class Given(NamedTuple):
    """An argument known only at run time: a "tensor", "written" tensor or "number" operand, or a "size"."""

    kind: str
    position: int
    device: str = "cpu"
    axes: tuple[int, ...] = ()  # If any, these permute the operand into the tensor.
    strides: tuple[int, ...] = ()  # For a tensor with gaps or repeats, their positions among the sizes.
    is_complex: bool = False  # The operand holds real pairs.


def describe_call(
    op: str, args: Sequence[Any], kwargs: dict[str, Any], kept: Mapping[int, Sequence[int]], late: Sequence[int]
) -> str:
    """The host op gives the flattened results numbered in `kept`, in its orders of axes, then each written operand.

    If data decides the shapes of those in `late`, it gives their sizes, and `SECOND_HALF` then gives the rest.
    """

    def encode(value: Any) -> Any:
        if isinstance(value, Given):
            return {value.kind: value[1:]}
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return {"torch": [str(value).removeprefix("torch."), None, (), ()]}
        if isinstance(value, complex):
            return {"complex": [repr(value), None, (), ()]}
        if isinstance(value, torch.device):
            return str(value)
        if isinstance(value, int | float | str | None):
            return value
        raise Unsupported(f"{op} takes a {type(value).__name__}, which a compiled program cannot hold")

    return json.dumps([op, map_leaves(encode, list(args)), map_leaves(encode, kwargs), [*kept.items()], list(late)])


def _as_tensor(array: Array | torch.Tensor) -> torch.Tensor:
    """The GPU runtime gives tensors."""
    if isinstance(array, torch.Tensor):
        return array
    dtype = TORCH_DTYPES[DType(array.dtype.name)]
    if array.size == 0:
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    array = array if array.flags.writeable else array.copy()
    return torch.from_numpy(array.view("int16") if dtype is torch.bfloat16 else array).view(dtype)


def _permuted(tensor: Any, axes: Sequence[int]) -> Any:
    return tensor.permute(axes) if tensor is not None and len(axes) == tensor.ndim > 1 else tensor


def _with_strides(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """Results can depend on them: `det` factorises the transpose of a contiguous matrix, and its gradient knows it."""
    spread = tensor.new_empty_strided(tensor.shape, strides)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    spread[distinct] = tensor[distinct]
    return spread


def _print(text: str, /, *args: Any, **kwargs: Any) -> None:
    print(text.format(*args, **kwargs))


@functools.lru_cache(maxsize=4096)
def _parsed(call: str) -> Any:
    name, *rest = json.loads(call)
    return _print if name == "print" else overload_named(name), *rest


def run_host_op(call: str, operands: Sequence[Array], sizes: Sequence[int], results: Sequence[Array]) -> None:
    if call.startswith(PREFIX):
        run_call(call, list(map(_as_tensor, operands)), sizes, list(map(_as_tensor, results)))
        return
    # The trace holds autocast's casts already.
    with torch.no_grad(), autocast_disabled():
        op, values = vars(_first_half).pop("results") if call == SECOND_HALF else _results_of(call, operands, sizes)
        for result, value in zip(map(_as_tensor, results), values, strict=True):
            if value is None:  # A backward op leaves out the gradients that nobody asked for.
                result.zero_()
            elif value.shape != result.shape:
                raise Unsupported(f"{op} gave the shape {list(value.shape)}, not {list(result.shape)} as it declares")
            elif value.dtype is not result.dtype:
                raise Unsupported(f"{op} gave the dtype {value.dtype}, not {result.dtype} as it declares")
            else:
                result.copy_(value)


def _results_of(call: str, operands: Sequence[Array], sizes: Sequence[int]) -> tuple[Overload, list[Any]]:
    op, args, kwargs, kept, late = _parsed(call)
    written = []

    def decode(value: Any) -> Any:
        if not isinstance(value, dict):
            return [decode(item) for item in value] if isinstance(value, list) else value
        ((kind, (which, device, axes, strides, *is_complex)),) = value.items()
        if kind == "complex":
            return complex(which)
        if kind in ("torch", "size"):
            return getattr(torch, which) if kind == "torch" else int(sizes[which])
        tensor = _permuted(_as_tensor(operands[which]), axes).to(device)
        if strides:
            tensor = _with_strides(tensor, [int(sizes[place]) for place in strides])
        if kind == "written":
            written.append(tensor := tensor.clone())
        if any(is_complex):
            return torch.view_as_complex(tensor)
        return tensor.item() if kind == "number" else tensor

    made = leaves(op(*decode(args), **{name: decode(item) for name, item in kwargs.items()}))
    flat = [as_pairs(result.resolve_conj()) if isinstance(result, torch.Tensor) else result for result in made]
    values = [*(_permuted(flat[place], axes) for place, axes in kept), *written]
    if not late:
        return op, values
    _first_half.results = op, values
    return op, [torch.tensor(size, device="cpu") for place in late for size in flat[place].shape]
