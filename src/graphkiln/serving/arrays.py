"""Turns what a caller passes into arrays that a program can read."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphkiln.frontends.errors import InputError
from graphkiln.frontends.model import Port
from graphkiln.ir.interpreter import Array


def in_order(ports: Sequence[Port], positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    names = [port.name for port in ports]
    if not isinstance(named, Mapping):
        problem = f"The inputs must be a dict from names to arrays, not a {type(named).__name__}"
    elif len(positional) > len(names):
        problem = f"The call has {len(positional)} inputs"
    elif unknown := [name for name in named if name not in names]:
        problem = f"There is no input {unknown[0]!r}"
    elif twice := [name for name in names[: len(positional)] if name in named]:
        problem = f"Input {twice[0]!r} is given twice"
    elif missing := [name for name in names[len(positional) :] if name not in named]:
        problem = f"Input {missing[0]!r} is missing"
    else:
        return [*positional, *map(named.__getitem__, names[len(positional) :])]
    raise InputError(f"{problem}. The model takes {', '.join(f'{x.name!r}: {x}' for x in ports) or 'no inputs'}.")


def without_absent(named: Mapping[str, Any]) -> Mapping[str, Any]:
    """None stands for an input that is left out, even one that the model does not have."""
    return {name: value for name, value in named.items() if value is not None} if isinstance(named, Mapping) else named


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def gpu_of(values: Sequence[Any]) -> str | None:
    """The first GPU that any of them lies on."""
    return next((str(value.device) for value in values if getattr(value, "is_cuda", False)), None)


def as_array(port: Port, value: Any) -> Array:
    """Python's numbers and lists take the input's dtype if that keeps their values. An array keeps its own.

    Any array of one element may stand for a scalar.
    """
    wanted = port.dtype.numpy
    is_ready = type(value) is np.ndarray and value.dtype == wanted and value.flags.c_contiguous and value.flags.aligned
    if is_ready and (port.shape != [] or not value.ndim):
        return value  # type: ignore[no-any-return]
    try:
        if is_tensor(value):
            from graphkiln.frontends.torch.aten.arrays import to_array

            value = to_array(value)
        array = np.asarray(value.numpy() if type(value).__name__ == "OrtValue" else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"Input {port.name!r} is not an array ({error}), and the model expects {port}.") from None
    if type(value) in (list, tuple, int, float) and array.dtype.kind in "iuf":
        with np.errstate(all="ignore"):
            converted = array.astype(wanted)
        array = converted if port.dtype.is_float or np.array_equal(converted, array) else array
    array = array.reshape(()) if port.shape == [] and array.size == 1 else array
    return np.require(array, array.dtype.newbyteorder("="), ["C", "A"])
