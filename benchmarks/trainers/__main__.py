"""Prints the step times of stock trainers, and of each optimizer. Run it with `python -m benchmarks.trainers`."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from benchmarks.trainers import optimizers
from benchmarks.trainers.jobs import ENGINES, JOBS, run


def _seconds(*arguments: object) -> float:
    """Accelerate keeps its settings for as long as its process lives."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(run, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=[*JOBS, "optimizers"], default=[*JOBS, "optimizers"])
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--optimizers", nargs="+", help="names of classes, such as NAdam")
    parser.add_argument("--steps", type=int, default=8, help="in each of the two epochs; at least 3")
    parser.add_argument("--layers", type=int, help="cuts the transformers short, for a quick run")
    parser.add_argument("--seconds", type=float, default=0.3, help="for which each optimizer is timed")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    settings = parser.parse_args()
    if jobs := [job for job in JOBS if job in settings.parts]:
        columns = ["job", *(f"{engine}, ms" for engine in ENGINES), "over Inductor", "share of `train_step`'s speed"]
        print(f"| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|")
    for job in jobs:
        times = {x: _seconds(job, x, settings.steps, settings.device, settings.layers) for x in settings.engines}
        cells = [f"{1e3 * times[engine]:.1f}" if engine in times else "" for engine in ENGINES]
        for peer, form in (("inductor", "{:.2f}x"), ("train_step", "{:.0%}")):
            has_both = peer in times and "compile_trainer" in times
            cells.append(form.format(times[peer] / times["compile_trainer"]) if has_both else "")
        print(f"| {job} | {' | '.join(cells)} |", flush=True)
    if "optimizers" in settings.parts:
        print()
        for row in optimizers.rows(settings.optimizers, settings.device, settings.seconds):
            print(row, flush=True)


if __name__ == "__main__":
    main()
