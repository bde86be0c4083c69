"""`python -m benchmarks.distributed`."""

import argparse
import os

from benchmarks.distributed import jobs
from benchmarks.distributed.costs import Link, added_seconds
from benchmarks.distributed.jobs import ALONE, OURS, PEERS, SHARDED, WRAPPED, Timing, launch
from benchmarks.workloads import TRAINING

ENGINES = OURS, SHARDED, ALONE, *WRAPPED
JOBS = "check", "time", "memory"
NETWORKS = {"10 Gbit/s, 50 us": (50e-6, 1.25e9), "100 Gbit/s, 10 us": (10e-6, 12.5e9)}
PROJECTED_RANKS = 2, 8, 16, 32, 64


def print_times(timings: dict[str, Timing]) -> None:
    best = min((timings[peer].seconds for peer in PEERS if peer in timings), default=None)
    print(f"{'engine':20}{'step ms':>9}{'vs best peer':>14}{'collectives':>13}{'MB':>7}{'their ms':>10}{'hidden':>8}")
    for engine, (step, traffic, _) in timings.items():
        line = f"{engine:20}{step * 1e3:9.1f}{f'{best / step:.2f}x' if best else '':>14}"
        if traffic:
            count, nbytes, busy, hidden = traffic
            line += f"{count:13.0f}{nbytes / 1e6:7.1f}{busy * 1e3:10.1f}{hidden / busy:8.0%}"
        print(line)


def print_costs(ours: Timing, without_exchange: Timing, ranks: int) -> None:
    (alone, _, (model, link)), collectives = without_exchange, ours.traffic.collectives
    print(f"\nloopback: {link.latency * 1e6:.0f} us, {link.bandwidth / 1e9:.2f} GB/s; memory {link[2] / 1e9:.1f} GB/s")
    # With no core to spare, a hidden collective still takes its time from the kernels.
    predicted = alone + sum(added_seconds(model, link, ranks, collectives))
    print(f"cost model: {predicted * 1e3:.1f} ms, against {ours.seconds * 1e3:.1f} ms measured")
    print("\nA PROJECTION, not a measurement: ms a step, with all of the exchange hidden and with none")
    print(f"{'ranks':20}" + "".join(f"{count:>14}" for count in PROJECTED_RANKS))
    for name, network in NETWORKS.items():
        costs = (added_seconds(model, Link(*network, link[2]), count, collectives) for count in PROJECTED_RANKS)
        spans = (
            f"{1e3 * max(alone + stores, sends):.0f} to {1e3 * (alone + stores + sends):.0f}" for stores, sends in costs
        )
        print(f"{name:20}" + "".join(f"{span:>14}" for span in spans))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distributed")
    parser.add_argument("--ranks", type=int, choices=range(2, 65), default=2, metavar="N")
    parser.add_argument("--workload", choices=sorted(set(TRAINING) - {"recurrent"}), default="bert-mini")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--steps", type=int, default=25, help="timed steps of each engine")
    parser.add_argument("--unpinned", action="store_true", help="leave cores and scheduling at the system's defaults")
    options = parser.parse_args()
    if not options.unpinned:
        # Each rank then keeps to one core, and no thread that wakes pushes another aside: Gloo would spin on its lock.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    ranks, name, engines = options.ranks, options.workload, options.engines
    print(f"{name} on {ranks} ranks of one thread each\n")
    if "check" in options.jobs:
        launch(ranks, jobs.check, name, [engine for engine in engines if engine not in (ALONE, *PEERS)])
        print("The losses and weights are those of DistributedDataParallel.\n")
    if "time" in options.jobs:
        print_times(timings := {engine: launch(ranks, jobs.time, name, engine, options.steps) for engine in engines})
        if OURS in engines and ALONE in engines:
            print_costs(timings[OURS], timings[ALONE], ranks)
    if "memory" in options.jobs:
        print(f"\n{'MB on rank 0':20}{'resident':>10}{'state':>10}{'workspace':>10}")
        for engine in engines:
            print(
                f"{engine:20}" + "".join(f"{x / 1e6:10.0f}" for x in launch(ranks, jobs.memory, name, engine).values())
            )


if __name__ == "__main__":
    main()
