"""Measures a GPU's peak arithmetic rate and memory bandwidth, for the report's roofline."""

from collections.abc import Callable

import torch

_SIDE = 8192


def _best_seconds(work: Callable[[], object]) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
    for event in events:
        work()
        event.record()
    events[-1].synchronize()
    return float(min(map(torch.cuda.Event.elapsed_time, events, events[1:]))) / 1e3


def peak_rates(index: int) -> tuple[float, float]:
    """The operations of a bfloat16 matrix product, and the bytes read and written by a copy, each second."""
    with torch.cuda.device(index):
        a = torch.arange(_SIDE * _SIDE, device="cuda").view(_SIDE, _SIDE).sin().bfloat16()
        b = torch.empty_like(a)
        product_seconds, copy_seconds = _best_seconds(lambda: torch.mm(a, a, out=b)), _best_seconds(lambda: b.copy_(a))
        return 2 * _SIDE**3 / product_seconds, 2 * a.nbytes / copy_seconds
