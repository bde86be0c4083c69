"""Checks and times sessions beside their peers. Each engine has a process of its own, and they take turns."""

import argparse
import importlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from benchmarks.agreement import Tolerances
from benchmarks.deploy import engines, quantizers
from benchmarks.deploy.engines import OURS, PEERS
from benchmarks.deploy.pretrained import CASES

SUITES = {
    "yardstick": ["mlp", "minilm-1x16", "minilm-8x128", "bert-base-1x128", "resnet50"],
    "others": ["vit-tiny", "regnet-y", "llama-prompt", "whisper-encoder", "unet"],
    "pretrained": list(CASES),
    "opening": ["bert-base-1x128"],
}
ROUNDS = 5
# One quantised value that rounds the other way changes every later layer, so two right runtimes differ. Each is as far
# from the float model as the other.
QUANTISED_EXCESS = 1.1


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.deploy", description=__doc__)
    parser.add_argument("--suite", choices=SUITES, default="yardstick")
    parser.add_argument("--workloads", nargs="+", metavar="NAME", help="default: the whole suite")
    parser.add_argument("--engines", nargs="+", choices=OURS + PEERS, default=OURS + PEERS)
    narrow = "bfloat16", "int8", "int4", "qdq"
    parser.add_argument("--precision", choices=narrow, help="qdq gives every engine one statically quantised file")
    parser.add_argument("--seconds", type=float, default=2, help="how long to time each engine")
    parser.add_argument("--folder", type=Path, help="keeps the models' files and the compilers' caches")
    parser.add_argument("--reuse", action="store_true", help="take the files in the folder as they are")
    options = parser.parse_args()
    if unknown := set(options.workloads or ()) - set(SUITES[options.suite]):
        parser.error(f"no workload named {min(unknown)}: choose from {', '.join(SUITES[options.suite])}")
    if options.suite == "pretrained":
        options.engines = ["graphkiln-onnx", "onnxruntime", *({"openvino"} & set(options.engines))]
    if options.precision:
        peers = ["onnxruntime"] * (options.precision != "bfloat16") + ["openvino"]
        options.engines = ["graphkiln-onnx", *peers]
    return options


def process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def compare(options: argparse.Namespace, name: str, folder: Path) -> dict[str, float]:
    """Prints a row, and gives each of graphkiln's speed-ups over the best peer."""
    with ExitStack() as stack:
        workers = {engine: stack.enter_context(process()) for engine in options.engines}
        loading = {
            engine: worker.submit(engines.load, engine, name, folder, options.precision)
            for engine, worker in workers.items()
        }
        errors = {
            engine: future.result() for engine, future in loading.items() if engine in OURS or not future.exception()
        }
        allowed = Tolerances().results
        if options.precision or "int8" in name:
            allowed += QUANTISED_EXCESS * max(errors.get(peer, 0) for peer in PEERS)
        if not all(errors.get(engine, 0) <= allowed for engine in OURS):
            sys.exit(f"{name}: the results differ: {errors}")
        rounds: dict[str, list[float]] = {engine: [] for engine in errors}
        for _ in range(ROUNDS):
            for engine, times in rounds.items():
                time.sleep(0.05)  # The last engine's threads may still spin.
                times.append(workers[engine].submit(engines.seconds_per_call, options.seconds / ROUNDS).result())
    medians = {engine: statistics.median(times) for engine, times in rounds.items()}
    best = min((medians[engine] for engine in PEERS if engine in medians), default=None)
    gains = {engine: best / medians[engine] for engine in OURS if best and engine in medians}
    cells = (f"{medians[engine] * 1e3:.4g}" if engine in medians else "fails" for engine in options.engines)
    remarks = [*(f"{gain:.2f}x" for gain in gains.values()), *(f"{error:.2g}" for error in errors.values())]
    print(f"{name:20}{''.join(f'{cell:>18}' for cell in cells)}  {' '.join(remarks)}", flush=True)
    return gains


def compare_opening(folder: Path) -> None:
    def seconds(engine: str, cache: str) -> float:
        with process() as worker:
            return worker.submit(engines.seconds_to_open, engine, folder, cache).result()

    rows: dict[str, list[float]] = {}
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            rows.setdefault("ONNX, empty cache", []).append(seconds("graphkiln-onnx", cache))
            rows.setdefault("ONNX, warm cache", []).append(seconds("graphkiln-onnx", cache))
            seconds("graphkiln-export", cache)
            rows.setdefault(".kiln, warm cache", []).append(seconds("graphkiln-export", cache))
            rows.setdefault("ONNX Runtime", []).append(seconds("onnxruntime", cache))
    print(*(f"{title:20}{statistics.median(times):.2f} s" for title, times in rows.items()), sep="\n")


def main() -> None:
    options, gains = parse_options(), []
    with tempfile.TemporaryDirectory() as scratch:
        root = options.folder or Path(scratch)
        os.environ |= {
            "GRAPHKILN_CACHE_DIR": str(root / "graphkiln"),
            "TORCHINDUCTOR_CACHE_DIR": str(root / "inductor"),
        }
        if options.suite != "opening":
            print(f"{'ms':20}{''.join(f'{engine:>18}' for engine in options.engines)}  speed-ups, then errors")
        for name in options.workloads or SUITES[options.suite]:
            (folder := root / options.suite.replace("opening", "yardstick") / name).mkdir(parents=True, exist_ok=True)
            if not options.reuse:
                maker = importlib.import_module(
                    f"benchmarks.deploy.{'pretrained' if options.suite == 'pretrained' else 'models'}"
                )
                with process() as worker:
                    worker.submit(maker.write_files, name, folder).result()
            if options.precision and not (options.reuse and (folder / f"{options.precision}.onnx").exists()):
                with process() as worker:
                    worker.submit(quantizers.write_quantized, folder, options.precision).result()
            if options.suite == "opening":
                compare_opening(folder)
            elif options.precision == "int4" and not quantizers.has_int4_weights(folder):
                print(f"{name:20}ONNX Runtime's quantiser leaves this model in float32")
            else:
                gains.append(compare(options, name, folder))
    for engine in gains[0] if gains else ():
        ratios = [row[engine] for row in gains]
        print(f"{engine}: geometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
