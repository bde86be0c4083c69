"""Measures the offset solver on a folder of CSV problems, and on buffers like those of a training step."""

import argparse
import random
import time
from pathlib import Path

from graphkiln.cli.plan import read_table, solve
from graphkiln.memory.checker import check_placement
from graphkiln.memory.offsets import Buffer, lower_bound, place


def training_buffers(generator: random.Random, layers: int) -> list[Buffer]:
    """Each layer saves a value for its backward step, and has short-lived values in both directions."""
    lifetimes = []
    for forward in range(0, 2 * layers, 2):
        backward = 4 * layers - forward
        lifetimes.append((forward, backward))
        lifetimes += [(step, step + generator.randint(1, 4)) for step in (forward + 1, backward - 1, backward)]
    return [Buffer(generator.choice([1, 64, 64, 256]) << 12, *lifetime) for lifetime in lifetimes]


def _measure_file(path: Path) -> None:
    buffers = read_table(path).buffers
    stated = path.stem.rpartition(".")[2]
    capacity = int(stated) if "." in path.stem and stated.isdecimal() else lower_bound(buffers)
    start = time.perf_counter()
    height = solve(buffers, capacity).height
    seconds = time.perf_counter() - start
    print(f"| {path.name} | {len(buffers)} | {height / max(capacity, 1):.4f} | {seconds:.2f} |", flush=True)


def _measure_training_step(count: int) -> None:
    buffers = training_buffers(random.Random(0), count // 4)
    start = time.perf_counter()
    placement = place(buffers)
    seconds = time.perf_counter() - start
    check_placement(buffers, placement)
    ratio = placement.height / lower_bound(buffers)
    print(f"{count:,} buffers at default effort: {ratio:.4f} of the lower bound in {seconds:.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planner", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds NAME.CAPACITY.csv, or NAME.csv to aim at the bound")
    folder = parser.parse_args().folder
    paths = sorted(folder.glob("*.csv"))
    if not paths:
        parser.error(f"there are no CSV files in {folder}")
    print("| problem | buffers | height / capacity | seconds |\n| --- | ---: | ---: | ---: |")
    for path in paths:
        _measure_file(path)
    print()
    for count in (600, 20_000):
        _measure_training_step(count)


if __name__ == "__main__":
    main()
