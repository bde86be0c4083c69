"""Prints two Markdown tables: published files beside ONNX Runtime, and client packages' results on both."""

import argparse
import os
import pkgutil
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.agreement import Tolerances, relative_error
from benchmarks.deploy.__main__ import QUANTISED_EXCESS, process
from benchmarks.deploy.engines import THREADS
from benchmarks.deploy.published import engines

# These two import ONNX Runtime, which the engines' processes must not get by importing this module.
_FILES, _CLIENTS = "benchmarks.deploy.published.files", "benchmarks.deploy.published.clients"
_ROUNDS = 3
_CHAOTIC_EXCESS = 1.5  # ONNX Runtime's distance from itself varies this much between inputs.
_FRAME = 1024  # samples


def parse_options() -> argparse.Namespace:
    files, clients = pkgutil.resolve_name(f"{_FILES}:FILES"), pkgutil.resolve_name(f"{_CLIENTS}:CLIENTS")
    parser = argparse.ArgumentParser(prog="python -m benchmarks.deploy.published", description=__doc__)
    parser.add_argument("--files", nargs="*", choices=files, default=list(files), help="default: all")
    parser.add_argument("--clients", nargs="*", choices=clients, default=list(clients), help="default: all")
    parser.add_argument("--seconds", type=float, default=0.9, help="how long to time each engine on each file")
    parser.add_argument("--threads", type=int, default=THREADS)
    parser.add_argument("--folder", type=Path, default=Path("build/published"), help="keeps the files and the cache")
    return parser.parse_args()


def _once(function: Any, *arguments: Any) -> Any:
    with process() as worker:
        return worker.submit(function, *arguments).result()


def _spectrum(audio: Any) -> Any:
    """The mean log magnitude at each frequency, which neither phases nor a frame more or less change."""
    frames = audio.ravel()[: audio.size // _FRAME * _FRAME].reshape(-1, _FRAME)
    return np.log(abs(np.fft.rfft(frames * np.hanning(_FRAME))) + 1e-5).mean(0)


def _distance(name: str, result: Any, expected: Any) -> float:
    """Kokoro takes the sines of huge float32 phases, so no two runs of it agree sample by sample."""
    if name.startswith("kokoro"):
        return float(abs(_spectrum(result) - _spectrum(expected)).mean())
    return relative_error(result, expected)


def _allowed_error(name: str, peer_error: float) -> float:
    if name.endswith("fp16"):  # graphkiln rounds after each op, where ONNX Runtime's CPU kernels stay in float32.
        return 4 * float(np.finfo(np.float16).eps)
    return Tolerances().results + (_CHAOTIC_EXCESS if name.startswith("kokoro") else QUANTISED_EXCESS) * peer_error


def compare_file(options: argparse.Namespace, name: str) -> tuple[float, bool]:
    """Prints a row, and gives the speed-up and whether the results agree."""
    files = sys.modules[_FILES]

    def arguments(engine: str, file: str = name) -> tuple[Any, ...]:
        path = files.prepare(file, options.folder)
        return engines.load, engine, path, options.folder / f"{file}.npz", options.threads

    _once(*arguments("graphkiln"))  # It fills the cache.
    with process() as ours, process() as theirs:
        mine = ours.submit(*arguments("graphkiln")).result()
        peer = theirs.submit(*arguments("onnxruntime")).result()
        rounds: list[list[float]] = [[], []]
        for _ in range(_ROUNDS):
            for worker, times in zip((ours, theirs), rounds, strict=True):
                time.sleep(0.05)  # The last engine's threads may still spin.
                times.append(worker.submit(engines.seconds_per_call, options.seconds / _ROUNDS).result())
    expected, peer_error = peer.result, 0.0
    if (original := files.FILES[name].original) or name == "kokoro":
        expected = _once(*arguments("onnxruntime" if original else "unoptimised", original or name)).result
        peer_error = _distance(name, peer.result, expected)
    error, (own, other) = _distance(name, mine.result, expected), map(statistics.median, rounds)
    cells = [
        *(f"{seconds * 1e3:.3g}" for seconds in (own, other)),
        f"{other / own:.2f}x",
        f"{error:.1e}" + f", {peer_error:.1e}" * bool(peer_error),
        ", ".join(f"{(x.resident_bytes - x.imported_bytes) / 1e6:.0f}" for x in (mine, peer)),
        ", ".join(f"{x.resident_bytes / 1e6:.0f}" for x in (mine, peer)),
        ", ".join(f"{(x.resident_bytes + x.code_bytes) / 1e6:.0f}" for x in (mine, peer)),
        ", ".join(f"{x.seconds:.2f}" for x in (mine, peer)),
    ]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return other / own, error <= _allowed_error(name, peer_error)


def compare_client(folder: Path, name: str) -> bool:
    expected, result = (
        _once(sys.modules[_CLIENTS].results_of, name, folder, is_switched) for is_switched in (False, True)
    )
    error = relative_error(result, expected) if result.shape == expected.shape else np.inf
    print(f"| {name} | {error:.1e} |", flush=True)
    return error <= Tolerances().results


def main() -> None:
    options, gains, differing = parse_options(), [], []
    options.folder.mkdir(parents=True, exist_ok=True)
    os.environ["GRAPHKILN_CACHE_DIR"] = str(options.folder / "graphkiln")
    if options.files:
        memory = "model's MB | process's MB | with mapped code"
        print(f"| file | graphkiln, ms | ONNX Runtime, ms | speed-up | error | {memory} | warm open, s |")
        print("| --- |" + " ---: |" * 8)
    for name in options.files:
        gain, agrees = compare_file(options, name)
        gains.append(gain)
        differing += [name] * (not agrees)
    if gains:
        print(f"\nThe geometric mean is {statistics.geometric_mean(gains):.2f}x, and the least {min(gains):.2f}x.\n")
    if options.clients:
        print("| package | difference from its results on ONNX Runtime |\n| --- | ---: |")
    differing += [name for name in options.clients if not compare_client(options.folder, name)]
    if differing:
        sys.exit(f"The results differ: {', '.join(differing)}")


if __name__ == "__main__":
    main()
