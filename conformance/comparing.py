"""Compares everything that a caller can see of two runs."""

import functools
import itertools
from typing import NamedTuple

import torch

ERROR_MULTIPLE = 4


class Mismatch(AssertionError):
    pass


class Seen(NamedTuple):
    """What a caller can observe of one run."""

    results: list
    gradients: list
    inputs: list  # as the call left them

    def named(self):
        return {f"{part}[{i}]": x for part, values in self._asdict().items() for i, x in enumerate(values)}


def _require_equal(name, what, ours, theirs):
    if ours != theirs and not (ours != ours and theirs != theirs):
        raise Mismatch(f"{name} has the {what} {ours}, not {theirs}")


def compare(actual, expected, case, has_values, reference):
    """`reference(nudge, dtype=float64)` runs eager again, and is called only if the bits differ."""
    ours, theirs = actual.named(), expected.named()
    _require_equal("the call", "values", list(ours), list(theirs))
    references = functools.cache(lambda *how: reference(*how).named())
    placed = []
    for name, eager in theirs.items():
        x = ours[name]
        _require_equal(name, "type", torch.is_tensor(x) or type(x), torch.is_tensor(eager) or type(eager))
        if not torch.is_tensor(eager):
            _require_equal(name, "value", x, eager)
            continue
        for what in ("dtype", "shape", "layout", *["requires_grad"] * (not case.way.one_program)):
            _require_equal(name, what, getattr(x, what), getattr(eager, what))
        if has_values and not x.is_meta:
            _compare_values(name, _plain(x), _plain(eager), case.way.name == "extremes", references)
        # Autograd promises nothing about where a gradient lies.
        if not name.startswith("gradients") and x.layout is torch.strided and x.numel():
            _require_equal(name, "strides", moving_strides(x), moving_strides(eager))
            placed.append(name)
    for a, b in itertools.combinations(placed, 2):
        _require_equal(a, f"distance to {b} of", distance(ours[a], ours[b]), distance(theirs[a], theirs[b]))


def _plain(x):
    x = x.detach().to_dense().resolve_conj()
    return torch.view_as_real(x) if x.is_complex() else x


def moving_strides(x):
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def distance(a, b):
    shared = a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
    return a.data_ptr() - b.data_ptr() if shared else None


def _same(a, b):
    return (a == b) | (a.isnan() & b.isnan())


def _compare_values(name, ours, eager, each_alone, references):
    right = _same(ours, eager)
    if ours.is_floating_point() and not right.all():
        right |= _within_rounding(ours, eager, each_alone, lambda *how: _plain(references(*how)[name]).double())
    if not right.all():
        at = tuple((~right).nonzero()[0].tolist())
        count = f"{int((~right).sum())} of {right.numel()}"
        raise Mismatch(f"{name} differs at {count} places: at {at} it is {ours[at].item()}, not {eager[at].item()}")


def _within_rounding(ours, eager, each_alone, reference):
    """The error against float64 may be a small multiple of eager's own, or of one rounding where eager was lucky.

    In float32 and float64, one rounding of each input counts too, since sums cancel.
    """
    limits, exact = torch.finfo(ours.dtype), reference(0)
    errors = [eager.double() - exact, limits.eps / 2 * (exact.abs().clamp(min=1) if each_alone else exact)]
    if limits.bits >= 32:
        errors += [reference(limits.eps * share) - exact for share in (0.5, 0.75, 1)]
    if limits.bits == 64 and not each_alone:  # Eager is the reference, so only float32 can show its own error.
        errors.append((reference(0, torch.float32) - exact) * (limits.eps / torch.finfo(torch.float32).eps))
    error = torch.stack(errors).abs().nan_to_num(0, 0).amax(0).clamp(min=limits.tiny * limits.eps)
    allowed = ERROR_MULTIPLE * (error if each_alone else error.max())
    return ((ours.double() - exact).abs() <= allowed) | _same(ours, exact.to(ours.dtype))
