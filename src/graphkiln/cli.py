"""The `graphkiln` command."""

import argparse
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import graphkiln


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _demo(options: argparse.Namespace) -> None:
    if importlib.util.find_spec("torch") is None:
        raise SystemExit("graphkiln demo needs PyTorch, which is not installed. Run: pip install torch")
    from graphkiln.frontends.torch.demo import run_demo

    run_demo(options.steps)


def _plan(options: argparse.Namespace) -> None:
    from graphkiln.plan_command import run_plan

    run_plan(options.file, options.capacity)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="graphkiln", description=graphkiln.__doc__)
    parser.add_argument("--version", action="version", version=f"graphkiln {graphkiln.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    demo = commands.add_parser("demo", help="train a small encoder, and compare with eager PyTorch")
    demo.add_argument("--steps", type=_positive, default=300, help="training steps (default: %(default)s)")
    demo.set_defaults(run=_demo)

    plan = commands.add_parser("plan", help="give each buffer of a CSV file an offset in one arena")
    plan.add_argument("file", type=Path, help="a CSV file with the columns id, lower, upper and size")
    plan.add_argument("--capacity", type=_positive, help="stop at this height; exit with 1 if it is missed")
    plan.set_defaults(run=_plan)

    options = parser.parse_args(arguments)
    options.run(options)
