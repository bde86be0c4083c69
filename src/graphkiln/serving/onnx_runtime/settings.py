"""Reads ONNX Runtime's `SessionOptions`, providers and `RunOptions`. What cannot be honoured warns once."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from graphkiln.runtime.observers import on_pause

Result = TypeVar("Result")
CPU = "CPUExecutionProvider"
_HARMLESS_PROVIDERS = CPU, "AzureExecutionProvider"  # The second is in every usual list, and runs only remote calls.
_USUAL_OPTIONS = {
    "enable_cpu_mem_arena": True,
    "enable_mem_pattern": True,
    "enable_mem_reuse": True,
    "enable_profiling": False,
    "optimized_model_filepath": "",
    "execution_mode": "ORT_SEQUENTIAL",
    "execution_order": "DEFAULT",
    "graph_optimization_level": "ORT_ENABLE_ALL",
}
# Entries cannot be listed, so these are asked for by name.
_ENTRIES = (
    "optimization.disable_specified_optimizers",
    "optimization.enable_gelu_approximation",
    "session.disable_prepacking",
    "session.disable_quant_qdq",
    "session.intra_op.allow_spinning",
    "session.intra_op_thread_affinities",
    "session.qdq_matmulnbits_accuracy_level",
    "session.set_denormal_as_zero",
)


@functools.cache
def warn_once(setting: str) -> None:
    warnings.warn(f"graphkiln cannot honour {setting}, and runs the model without it.", stacklevel=2)


def _unhonoured(options: Any) -> Iterator[str]:
    for name, usual in _USUAL_OPTIONS.items():
        if getattr(value := getattr(options, name), "name", value) != usual:
            yield f"SessionOptions.{name}"
    if options.inter_op_num_threads > 1:
        yield "SessionOptions.inter_op_num_threads"
    for entry in _ENTRIES:
        with suppress(RuntimeError):  # It is not set.
            options.get_session_config_entry(entry)
            yield f"the session config entry {entry}"


def threads_of(options: Any, threads: int | None) -> int | None:
    """The thread count that was asked for, if any. Warns of the other options."""
    if threads is not None and (type(threads) is not int or threads < 1):
        raise ValueError(f"threads must be a positive whole number or None, not {threads!r}")
    if options is None:
        return threads
    if not hasattr(options, "intra_op_num_threads"):
        raise TypeError(f"sess_options must be an onnxruntime.SessionOptions, not a {type(options).__name__}")
    for setting in _unhonoured(options):
        warn_once(setting)
    return threads or max(options.intra_op_num_threads, 0) or None


def review_providers(providers: Sequence[Any] | None) -> None:
    for provider in [providers] if isinstance(providers, str) else providers or ():
        if (name := provider if isinstance(provider, str) else provider[0]) not in _HARMLESS_PROVIDERS:
            warn_once(f"the provider {name}")


def unless_terminated(run_options: Any, run: Callable[[], Result]) -> Result:
    """Looks at the flag before the run, and whenever the run pauses for signals."""

    def check() -> None:
        if run_options.terminate:
            raise RuntimeError("Exiting due to terminate flag being set to true.")  # Clients look for these words.

    check()
    token = on_pause.set(check)
    try:
        return run()
    finally:
        on_pause.reset(token)
