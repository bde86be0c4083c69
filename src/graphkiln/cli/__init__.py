"""The `graphkiln` command."""

import argparse
import importlib.util
import math
import os
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path

import graphkiln
from graphkiln.frontends.errors import InputError, ModelError

_EXIT_CODES = (
    "exit codes: 0 success, 1 a failed run or file, 2 bad arguments, 3 a bad model, 4 bad inputs, 130 interrupted"
)
# What a model's own checks, the machine's memory, a file or a missing package can raise.
_FAILURES = OSError, ImportError, MemoryError, IndexError, RuntimeError, ValueError, ZeroDivisionError


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _threads(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)


def _size(text: str) -> tuple[str, int]:
    name, _, value = text.rpartition("=")
    if not name or not value.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=NUMBER, such as batch=8")
    return name, int(value)


def _add_session_options(command: argparse.ArgumentParser) -> None:
    narrow = "bfloat16", "int8", "int4"
    command.add_argument("--precision", choices=narrow, help="narrow the weights (default: the model's own)")
    command.add_argument("--threads", type=_threads, metavar="N", help="default: OMP_NUM_THREADS, or every core")


def _add_model_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    def add(name: str, summary: str, takes_inputs: bool = True, sizes: str | None = None) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, epilog=_EXIT_CODES)
        command.set_defaults(run=f"models:{name}")
        command.add_argument("model", type=Path, help="an ONNX or .kiln file")
        _add_session_options(command)
        if takes_inputs:
            forms = "NAME=FILE.npy, a .npy file for the next input, or a .npz file of named arrays"
            command.add_argument("inputs", nargs="*", metavar="input", help=forms)
            command.add_argument("--cast", action="store_true", help="convert inputs to the model's dtypes")
        if sizes:
            command.add_argument("--size", type=_size, action="append", default=[], metavar="NAME=N", help=sizes)
        return command

    made_up = "a free size for the inputs that are made up when no file is given; can be repeated"
    run = add("run", "run a model, and print or save its outputs")
    run.add_argument("-o", "--output", type=Path, metavar="FILE", help="a .npz file, or a .npy file for one output")
    run.add_argument("--only", action="append", metavar="NAME", help="an output to keep; can be repeated")
    build = add(
        "compile", "save a model as a .kiln file, and fill the cache", False, "fix a free size; can be repeated"
    )
    sample = "an input, as for run, on which to measure the error of --precision (default: made up); can be repeated"
    build.add_argument("--sample", action="append", default=[], metavar="INPUT", help=sample)
    build.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: the model's name with .kiln")
    explain = add("explain", "show a model's inputs, outputs, kernels and memory", sizes=made_up)
    explain.add_argument("--profile", action="store_true", help="run the model, and time each kernel")
    explain.add_argument("--trace", type=Path, metavar="FILE", help="also write those runs as a Chrome trace")
    explain.add_argument("-o", "--output", type=Path, metavar="FILE", help="write the report as an HTML page")
    bench = add("bench", "time a model", sizes=made_up)
    bench.add_argument("--seconds", type=_seconds, default=3, help="how long to run (default: %(default)s)")


def _add_generate_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "stream a language model's answer to a prompt"
    command = commands.add_parser("generate", help=summary, description=summary, epilog=_EXIT_CODES)
    command.add_argument("model", help="a name on the Hugging Face hub, a folder or a .kiln file")
    command.add_argument("prompt")
    command.add_argument("--raw", action="store_true", help="continue the prompt, with no chat template")
    command.add_argument("--tokenizer", metavar="NAME", help="a name or a folder (default: the model's)")
    command.add_argument("--save", type=Path, metavar="FILE", help="also write the generator as a .kiln file")
    command.add_argument("--max-length", type=_positive, metavar="N", help="the most tokens, prompt included")
    command.add_argument("--max-new-tokens", type=_positive, metavar="N", help="default: until the model stops")
    command.add_argument("--temperature", type=float, metavar="T", help="0 is greedy (default: the model's)")
    command.add_argument("--top-k", type=int, metavar="N")
    for name in ("--top-p", "--min-p", "--repetition-penalty"):
        command.add_argument(name, type=float, metavar="X")
    _add_session_options(command)
    command.set_defaults(run="generate:generate")


def _add_kernel_command(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "run one kernel's JSON on its own, time it and check it against float64"
    kernel = commands.add_parser("kernel", help=summary, description=summary, epilog=_EXIT_CODES)
    kernel.add_argument("file", type=Path, help="a kernel's JSON, from an IR dump or the report")
    kernel.add_argument("inputs", nargs="*", metavar="input", help="its operands, as for run (default: made up)")
    kernel.add_argument("-o", "--output", type=Path, metavar="FILE", help="a .npz file for its results")
    targets = "cpu", "cuda", "triton"
    kernel.add_argument("--target", choices=targets, default="cpu", help="triton is Triton's interpreter")
    kernel.set_defaults(run="kernel:run_kernel")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="graphkiln", description=graphkiln.__doc__)
    parser.add_argument("--version", action="version", version=f"graphkiln {graphkiln.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    demo = commands.add_parser("demo", help="train a small encoder, and compare with eager PyTorch")
    demo.add_argument("--steps", type=_positive, default=300, help="training steps (default: %(default)s)")
    demo.set_defaults(run="demo:run_demo")

    _add_model_commands(commands)
    _add_generate_command(commands)
    _add_kernel_command(commands)

    plan = commands.add_parser("plan", help="give each buffer of a CSV file an offset in one arena")
    plan.add_argument("file", type=Path, help="a CSV file with the columns id, lower, upper and size")
    plan.add_argument("--capacity", type=_positive, help="stop at this height; exit with 1 if it is missed")
    plan.set_defaults(run="plan:run_plan")

    cache = commands.add_parser("cache", help="show, list or clear the compiled code on disk")
    cache.add_argument("action", nargs="?", choices=("info", "list", "clear"), default="info")
    cache.set_defaults(run="cache:manage")

    options, left = parser.parse_known_args(arguments)
    if "inputs" in options and not any(word.startswith("-") for word in left):
        options.inputs += left  # They may follow an option.
    elif left:
        parser.error(f"unrecognized arguments: {' '.join(left)}")
    if getattr(options, "inputs", None) and getattr(options, "size", None):
        parser.error("--size is for made-up inputs, and files have their own sizes")
    _run(options)


def _run(options: argparse.Namespace) -> None:
    """Imports only the chosen command's module, since some take seconds to import."""
    if options.run.startswith("demo") and importlib.util.find_spec("torch") is None:
        raise SystemExit("graphkiln demo needs PyTorch, which is not installed. Run: pip install torch")
    try:
        pkgutil.resolve_name(f"{__name__}.{options.run}")(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python would fail to flush at its exit.
        raise SystemExit(1) from None
    except _FAILURES as error:
        from graphkiln.ir.text import printable

        notes = "".join(f" ({note})" for note in getattr(error, "__notes__", ()))
        print(printable(f"graphkiln: {error}{notes}"), file=sys.stderr)
        raise SystemExit(3 if isinstance(error, ModelError) else 4 if isinstance(error, InputError) else 1) from None
