"""How the CPUs share cores, caches and memory, and what follows for the number and the places of threads."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class HardwareThread(NamedTuple):
    """What the system calls a CPU. Those with equal numbers share a core, a last-level cache or a NUMA node."""

    number: int
    core: int
    cache_group: int = 0
    node: int = 0
    speed: float = 1  # only relative to the others


def useful_cores(cpus: Sequence[HardwareThread]) -> int:
    """Hyperthreads share their core's vector units, so a core counts once, unless it is the only one.

    A short kernel is cut evenly and waits for its slowest thread, so slow cores count only if there are enough of them.
    """
    speeds = sorted({cpu.core: cpu.speed for cpu in cpus}.values(), reverse=True)
    best = max(range(1, len(speeds) + 1), key=lambda count: count * speeds[count - 1])
    return best if len(speeds) > 1 else len(cpus)


def in_pinning_order(cpus: Sequence[HardwareThread], spread: bool) -> list[int]:
    """Fast cores come first, and a core's second hyperthread after all cores.

    Neighbouring threads exchange the most data, so they fill a cache group and then a node. With `spread`, they go
    round the cache groups instead, for the most cache and bandwidth.
    """
    on_core, in_group, ranks = Counter[int](), Counter[tuple[int, ...]](), {}
    for cpu in sorted(cpus):
        group = on_core[cpu.core], cpu.node, cpu.cache_group
        ranks[cpu.number] = on_core[cpu.core], -cpu.speed, in_group[group] * spread, cpu.node, cpu.cache_group
        on_core[cpu.core] += 1
        in_group[group] += 1
    return sorted(ranks, key=ranks.__getitem__)
