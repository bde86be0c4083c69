"""What code generation needs to know about a GPU, and about how it may compute."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    """The defaults are an H100's."""

    capability: int = 90
    multiprocessors: int = 132
    shared_bytes: int = 227 * 1024  # the most that one block can have
    allows_tf32: bool = False
    deterministic: bool = False

    @property
    def has_tma(self) -> bool:
        """Whether the tensor memory accelerator can copy whole tiles to shared memory."""
        return self.capability >= 90

    @property
    def has_fast_float64(self) -> bool:
        return self.capability in (80, 90, 100)

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start while the one before it ends."""
        return self.capability >= 90


def power_of_two(least: int, low: int = 1, high: int = 1 << 62) -> int:
    """The first at or above `least`, kept between `low` and `high`."""
    return max(low, min(high, 1 << max(least - 1, 0).bit_length()))
