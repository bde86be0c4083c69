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

from graphkiln.commands.inputs import made_up_inputs, read_inputs
from graphkiln.diagnostics.timeline import profile
from graphkiln.frontends.sessions.session import Session
from graphkiln.ir.interpreter import Array
from graphkiln.runtime.files import saving
from graphkiln.saved.container import is_container
from graphkiln.saved.errors import InputError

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


def _open(path: Path, sizes: Mapping[str, int] | None = None) -> Session:
    with _progress(f"Compiling {path.name}"):
        return Session(path, sizes=sizes)


def _first_run(session: Session, feed: Mapping[str, Array], names: list[str] | None = None) -> list[Array]:
    with _progress("Compiling for these inputs"):
        return session.run(names, feed)


def _feed(session: Session, options: Namespace) -> dict[str, Array]:
    if not options.inputs:
        return made_up_inputs(session.get_inputs(), dict(options.size))
    return read_inputs(session.get_inputs(), options.inputs, options.cast)


def _printable(text: str) -> str:
    """A name in a model must not steer the terminal."""
    return text if text.isprintable() else repr(text)


def _described(name: str, array: Array) -> str:
    return f"{_printable(name)}: {array.dtype}{list(array.shape)}"


def _print_arrays(title: str, arrays: Mapping[str, Array]) -> None:
    for name, array in arrays.items():
        print(f"{title:8}{_described(name, array)}")


def run(options: Namespace) -> None:
    session = _open(options.model)
    names = options.only or [each.name for each in session.get_outputs()]
    is_archive = options.output and options.output.suffix.lower() != ".npy"
    if options.output and not is_archive and len(names) > 1:
        raise InputError(f"A .npy file holds one of the outputs {names}. Pick it with --only, or write a .npz file.")
    feed = read_inputs(session.get_inputs(), options.inputs, options.cast)
    outputs = dict(zip(names, _first_run(session, feed, names), strict=True))
    if not options.output:
        for name, array in outputs.items():
            print(_described(name, array), array, sep="\n")
        return
    with saving(options.output) as file:
        if is_archive:
            with zipfile.ZipFile(file, "w") as archive:  # `numpy.savez` reserves some names.
                for name, array in outputs.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
        else:
            np.save(file, outputs[names[0]])
    _print_arrays("wrote", outputs)


def compile(options: Namespace) -> None:
    session, target = _open(options.model, dict(options.size)), options.output
    if not target and is_container(options.model):
        print(f"Compiled {options.model} into the cache.")
        return
    target = target or options.model.with_suffix(".kiln")
    if target.exists() and target.samefile(options.model) and not is_container(target):
        raise OSError(f"{target} is the model itself. Give -o another name.")
    session.save(target)
    del session
    _open(target)  # Checks the file, and leaves its plan in the cache.
    print(f"Wrote {target} ({target.stat().st_size:,} bytes), and compiled it into the cache.")


def explain(options: Namespace) -> None:
    session = _open(options.model)
    for title, ports in (("input", session.get_inputs()), ("output", session.get_outputs())):
        for port in ports:
            print(f"{title:8}{_printable(f'{port.name}: {port}')}")
    if options.inputs or options.size or options.profile:
        _first_run(session, feed := _feed(session, options))
        _print_arrays("ran on", feed)
        with profile():
            for _ in range(_PROFILED_RUNS * options.profile):
                session.run(None, feed)
    print(f"\n{session.report()}")


def bench(options: Namespace) -> None:
    start = time.perf_counter()
    session = _open(options.model)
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
