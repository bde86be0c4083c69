"""`python -m conformance`: exits with 1 if any result is wrong."""

import argparse
import fnmatch
import sys

from conformance.cases import DTYPES, ENTRIES, ERRORS, cases_of, supports
from conformance.running import judge
from conformance.sweep import add_options, sweep
from conformance.table import page
from conformance.verdicts import FAULTS


def main():
    parser = argparse.ArgumentParser(prog="python -m conformance", description=sys.modules["conformance"].__doc__)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="NAME", help="ops or modules, such as 'fft.*'")
    parser.add_argument("--dtypes", nargs="+", default=[*DTYPES, ERRORS], choices=[*DTYPES, ERRORS])
    parser.add_argument("--samples", type=int, default=4, help="for float32; other dtypes get a quarter as many")
    parser.add_argument("--all", action="store_true", help="every sample in every way, which takes many hours")
    parser.add_argument("--symbolic", action="store_true", help="compile with dynamic=True")
    add_options(parser, "conformance")
    options = parser.parse_args()
    names = [name for name in ENTRIES if any(fnmatch.fnmatchcase(name, pattern) for pattern in options.only)]
    if not names:
        parser.error(f"no op or module matches {options.only}")

    def count(dtype):
        if options.all or dtype == ERRORS:
            return None
        return options.samples if dtype == "float32" else max(options.samples // 4, 1)

    verdicts = sweep(
        [(name, dtype) for dtype in options.dtypes for name in names if supports(name, dtype)],
        lambda name, dtype: cases_of(name, dtype, count(dtype), options.seed),
        lambda case: judge(case, options.symbolic),
        options,
    )
    if options.table:
        options.table.write_text(page(verdicts, options.samples, options.seed))
    return any(verdict.status in FAULTS for verdict in verdicts.values())


sys.exit(main())
