"""`graphkiln run`, `compile`, `explain` and `bench`."""

import logging
import time
import zipfile
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from tqdm import tqdm

from graphkiln.cli.inputs import made_up_inputs, read_inputs
from graphkiln.diagnostics.tensor_dumps import add_array
from graphkiln.diagnostics.timeline import profile
from graphkiln.frontends.errors import InputError
from graphkiln.ir.interpreter import Array
from graphkiln.ir.text import printable
from graphkiln.runtime.files import saving
from graphkiln.serving.kiln.container import is_container
from graphkiln.serving.session import Session

_PATIENCE_SECONDS = 1
_PROFILED_RUNS = 5


@contextmanager
def _progress(doing: str) -> Iterator[None]:
    """Counts the compiler's stages on standard error, once the work has proved long."""
    log = logging.getLogger("graphkiln")
    with tqdm(desc=doing, bar_format="{desc}: {n} stages, {elapsed}", delay=_PATIENCE_SECONDS, mininterval=0.5) as bar:

        def count(_: logging.LogRecord) -> bool:
            bar.update()
            return False

        level = log.level
        log.addFilter(count)
        log.setLevel(logging.DEBUG)
        try:
            yield
        finally:
            log.removeFilter(count)
            log.setLevel(level)


def _open(options: Namespace, sizes: Mapping[str, int] | None = None) -> Session:
    with _progress(f"Compiling {options.model.name}"):
        return Session(options.model, sizes=sizes, precision=options.precision, threads=options.threads)


def _first_run(session: Session, feed: Mapping[str, Array], names: list[str] | None = None) -> list[Array]:
    with _progress("Compiling for these inputs"):
        return session.run(names, feed)


def _feed(session: Session, options: Namespace) -> dict[str, Array]:
    if not options.inputs:
        return made_up_inputs(session.get_inputs(), dict(options.size))
    return read_inputs(session.get_inputs(), options.inputs, options.cast)


def _require_room(path: Path, names: list[str]) -> None:
    if path.suffix.lower() == ".npy" and len(names) != 1:
        raise InputError(f"A .npy file holds one of the outputs {names}. Pick it with --only, or write a .npz file.")


def _described(name: str, array: Array) -> str:
    return f"{printable(name)}: {array.dtype}{list(array.shape)}"


def _print_arrays(title: str, arrays: Mapping[str, Array]) -> None:
    for name, array in arrays.items():
        print(f"{title:8}{_described(name, array)}")


def run(options: Namespace) -> None:
    session = _open(options)
    names = options.only or [port.name for port in session.get_outputs()]
    if options.output:
        _require_room(options.output, names)
    feed = read_inputs(session.get_inputs(), options.inputs, options.cast)
    outputs = dict(zip(names, _first_run(session, feed, names), strict=True))
    if not options.output:
        for name, array in outputs.items():
            print(_described(name, array), array, sep="\n")
        return
    save_outputs(options.output, outputs)


def save_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    _require_room(path, list(outputs))
    with saving(path) as file:
        if path.suffix.lower() == ".npy":
            np.save(file, next(iter(outputs.values())))
        else:
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in outputs.items():
                    add_array(archive, name, array)
    _print_arrays("wrote", outputs)


def _print_precision_errors(session: Session, samples: list[str]) -> None:
    ports = session.get_inputs()
    try:
        feed = read_inputs(ports, samples, casts=False) if samples else made_up_inputs(ports, {})
        with _progress("Comparing with the original"):
            errors = session.errors_against_original((), feed)
    except (InputError, IndexError) as error:
        if samples:
            raise
        print(printable(f"The error is not measured, since the model refuses made-up inputs: {error} Give --sample."))
        return
    print(
        f"Error against the original, as a share of each output's norm, on {'your' if samples else 'made-up'} inputs:"
    )
    for name, share in errors.items():
        print(f"{share:10.1e}  {printable(name)}")


def compile(options: Namespace) -> None:
    session, target = _open(options, dict(options.size)), options.output
    if options.precision and not target and is_container(options.model):
        raise OSError(f"Narrowing {options.model} in place would lose its weights. Give -o a name.")
    if not target and is_container(options.model):
        print(f"Compiled {options.model} into the cache.")
        return
    target = target or options.model.with_suffix(".kiln")
    if target.exists() and target.samefile(options.model) and (options.precision or not is_container(target)):
        raise OSError(f"{target} is the model itself. Give -o another name.")
    if options.precision:
        _print_precision_errors(session, options.sample)
    session.save(target)
    del session
    _open(Namespace(model=target, precision=None, threads=options.threads))  # Checks it, and caches its plan.
    print(f"Wrote {target} ({target.stat().st_size:,} bytes), and compiled it into the cache.")


def explain(options: Namespace) -> None:
    if any(path and path.exists() and path.samefile(options.model) for path in (options.output, options.trace)):
        raise OSError(f"{options.model} is the model itself. Give the output another name.")
    session = _open(options)
    for title, ports in (("input", session.get_inputs()), ("output", session.get_outputs())):
        for port in ports:
            print(f"{title:8}{printable(f'{port.name}: {port}')}")
    is_timed = options.profile or options.trace is not None
    if options.inputs or options.size or is_timed:
        _first_run(session, feed := _feed(session, options))
        _print_arrays("ran on", feed)
        with profile(options.trace):
            for _ in range(_PROFILED_RUNS * is_timed):
                session.run(None, feed)
    print(f"\n{(report := session.report())}")
    if options.output:
        report.save(options.output)
    for path in filter(None, (options.output, options.trace)):
        print(f"{'wrote':8}{path}")


def bench(options: Namespace) -> None:
    start = time.perf_counter()
    session = _open(options)
    opened = time.perf_counter() - start
    _first_run(session, feed := _feed(session, options))
    _print_arrays("input", feed)
    times: list[float] = []
    began = time.perf_counter()
    with tqdm(desc="Timing", total=options.seconds, bar_format="{l_bar}{bar}|", leave=False, disable=None) as bar:
        while (start := time.perf_counter()) - began < options.seconds or not times:
            session.run(None, feed)
            times.append(time.perf_counter() - start)
            bar.update(min(start - began, options.seconds) - bar.n)
    print(f"{'open':8}{opened:.3f} s\n{'runs':8}{len(times)}")
    for title, percent in (("fastest", 0), ("median", 50), ("p99", 99)):
        print(f"{title:8}{np.percentile(times, percent) * 1e3:.4g} ms")
