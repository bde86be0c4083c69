"""A program's arguments: their descriptions, and the values that each call gets."""

import math
import random
import zlib
from typing import NamedTuple

import torch

from fuzzing.guard_pages import guarded_tensor

CALLS = 3
LAYOUTS = "dense", "permuted", "sliced", "expanded"


class Input(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple  # Each size is a number, or a tuple with one for each call.
    layout: str = "dense"
    fill: str = "normal"  # or "small", "special", "index", "signed index", "stray index"
    limit: object = None  # the size that an index is for
    grad: bool = False
    window_of: str | None = None  # an earlier input of the same description, whose buffer this one shares


class Number(NamedTuple):
    name: str
    values: tuple  # one for each call


def size_in(size, call):
    return size if isinstance(size, int) else size[call]


def size_of(sizes):
    """The description of one size for each call."""
    return sizes[0] if len(set(sizes)) == 1 else tuple(sizes)


def _special_values(dtype):
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        return torch.tensor([limits.min, limits.max, limits.min + 1, limits.max // 2 + 1, 0, 1], dtype=dtype)
    limits = torch.finfo(dtype)
    extremes = [limits.max, limits.min, limits.tiny, -limits.tiny / 4, math.inf, -math.inf, math.nan]
    return torch.tensor([*extremes, 0.0, -0.0, 0.0, -0.0, 1, -1, 0.1, 0.5, 2.5, 100, -1000], dtype=dtype)


def _values(spec, count, call, generator):
    def integers(low, high):
        return torch.randint(low, high, (count,), generator=generator)

    if spec.fill.endswith("index"):
        limit = size_in(spec.limit, call)
        values = integers(-limit if spec.fill == "signed index" else 0, max(limit, 1))
        if spec.fill == "stray index" and call == 1 and count:
            strays = torch.tensor([limit, -1, -limit - 1, torch.iinfo(spec.dtype).max])
            values[integers(0, count)[0]] = strays[integers(0, 4)[0]]
        return values
    if spec.dtype is torch.bool:
        return integers(0, 2)
    if spec.fill == "small":
        return integers(-4, 5) / 2 if spec.dtype.is_floating_point else integers(-3, 4)
    normal = torch.randn(count, generator=generator, dtype=torch.float64)
    values = (normal if spec.dtype.is_floating_point else (normal * 50).long()).to(spec.dtype)
    if spec.fill == "special":
        special = _special_values(spec.dtype)
        return torch.where(integers(0, 3 + 8 * call) == 0, special[integers(0, len(special))], values)
    return values


def _placement(spec, shape):
    """Strides, an offset, and the length of a buffer that holds them."""
    rng, order = random.Random(spec.window_of or spec.name), list(range(len(shape)))
    if spec.layout == "permuted":
        order = order[::-1] if rng.random() < 0.5 else order[-1:] + order[:-1]
    is_sliced = spec.layout == "sliced"
    repeated = rng.choice(order) if spec.layout == "expanded" and order else None
    strides, step = [0] * len(shape), rng.choice([1, 1, 2, 3]) if is_sliced else 1
    for axis in reversed(order):
        if axis != repeated:
            strides[axis] = step
            step *= max(shape[axis], 1) + is_sliced * rng.choice([0, 1, 3])
    return strides, 3 * is_sliced, step + 3 * is_sliced


def make_inputs(specs, call, made=None):
    """Returns each argument with its whole buffer, by name. The values depend on the description and the call alone."""
    made = {} if made is None else made
    for spec in specs:
        if isinstance(spec, Number):
            made[spec.name] = spec.values[call], None
            continue
        shape = [size_in(size, call) for size in spec.shape]
        strides, offset, length = _placement(spec, shape)
        if spec.window_of in made:
            buffer, offset = made[spec.window_of][1], offset * (call % 2)
        else:
            generator = torch.Generator().manual_seed(zlib.crc32(spec.name.encode()) + call)
            buffer = guarded_tensor([length], [1], spec.dtype, at_end=call != 1)
            buffer.copy_(_values(spec, length, call, generator))
        tensor = torch.empty(0, dtype=spec.dtype).set_(buffer.untyped_storage(), offset, shape, strides)
        made[spec.name] = tensor.requires_grad_(spec.grad), buffer
    return made
