"""`python -m conformance.zoo`: exits with 1 if any result is wrong."""

import argparse
import fnmatch
import sys

import transformers

from conformance.sweep import add_options, sweep
from conformance.verdicts import FAULTS
from conformance.zoo.running import ROUTES, Case, judge
from conformance.zoo.table import page
from conformance.zoo.tasks import SIZES, TASKS


def main():
    parser = argparse.ArgumentParser(
        prog="python -m conformance.zoo", description=sys.modules["conformance.zoo"].__doc__
    )
    parser.add_argument("--only", nargs="+", default=["*"], metavar="NAME", help="model types, such as 'qwen*'")
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=list(TASKS))
    parser.add_argument("--routes", nargs="+", default=list(ROUTES), choices=list(ROUTES))
    parser.add_argument("--calls", type=int, default=len(SIZES), help="each has other sizes, so 1 is the quickest")
    add_options(parser, "zoo")
    options = parser.parse_args()

    def routes_of(task):
        return [route for route in options.routes if route != "generate" or TASKS[task].generates]

    groups = [
        (name, task)
        for task in options.tasks
        for name in TASKS[task].architectures
        if routes_of(task)
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in options.only)
    ]
    if not groups:
        parser.error(f"no model type matches {options.only}")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    verdicts = sweep(
        groups,
        lambda name, task: [Case(name, task, route, SIZES[: options.calls], options.seed) for route in routes_of(task)],
        judge,
        options,
    )
    if options.table:
        options.table.write_text(page(verdicts, options))
    return any(verdict.status in FAULTS for verdict in verdicts.values())


sys.exit(main())
