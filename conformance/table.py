"""Writes the coverage page from a sweep's verdicts."""

import platform
import textwrap
from collections import Counter, defaultdict

import torch

from conformance.cases import MODULES, OPS
from conformance.comparing import ERROR_MULTIPLE
from conformance.verdicts import COMPILED, FALLBACK, FAULTS, NOT_CAPTURED, REFUSED, SKIPPED

_PAGE = """\
# Coverage

`make conformance` writes this page. It runs PyTorch's own test databases, OpInfo ({ops} ops) and ModuleInfo
({modules} modules), through graphkiln and compares each case with eager PyTorch.
This run had the seed {seed}, on one thread of {machine} CPU with PyTorch {version}.

## Results

"Captured" counts the entries of which Dynamo handed at least one valid case to the backend. Such an entry has
"no fallback" if every one of those cases, gradients included, ran wholly in generated code.
The other columns count cases.

{table}

A case "raises" when eager refuses it and graphkiln raises the same type of exception. The `errors` rows are the
databases' own invalid inputs, most of which Dynamo refuses before any backend is called. Left out are {skipped} cases
for which eager has no kernel, and the CUDA-only `jiterator` ops.

## Method

- Each entry gets {samples} seeded samples in float32, and a quarter as many in each other dtype that it supports. An
  elementwise op on real numbers also gets one case of NaN, infinities, zeros, subnormals and the largest numbers.
- Each sample runs in one of eight ways: forward only, in place, with `torch.compile`'s backward, or with forward and
  backward in one program as `train_step` traces them; each on contiguous or strided inputs.
- Results and changed inputs must have eager's dtypes, shapes, strides and sharing of storage, and gradients its dtypes
  and shapes. Integers must be equal, and NaN and infinity must stand where eager or float64 has them.
- A float's error against eager in float64 may be {multiple} times the largest of these in its tensor: eager's own
  error, one rounding, and in float32 and float64 the effect of rounding the inputs. For a float64 case, eager's own
  error is its error in float32, scaled by the ratio of the two precisions.
- The values of random and uninitialised results are not compared, and `topk` and unstable sorts get no ties.
- Under other seeds, a few sums that cancel can exceed that bound by rounding alone, where eager's own error is lucky.

| option, as in `make conformance ARGS="..."` | effect |
| --- | --- |
| `--only 'fft.*' nn.Linear`, `--dtypes float32` | Runs a part. Only a run without `ARGS` rewrites this page. |
| `--samples N`, `--seed N`, `--all` | Runs other samples, or every sample in every way. |
| `--symbolic` | Makes all sizes symbolic. |
| `--resume` | Runs only what failed or was not reached. A crash or hang fails its own case, and the run goes on. |

## What falls back in float32

{fallbacks}

## What Dynamo does not capture in float32

{uncaptured}
"""
_CAPTURED = {COMPILED, FALLBACK, *FAULTS}


def _names(names):
    """Entries of one namespace share a list item."""
    groups = defaultdict(list)
    for name in sorted(names):
        space = next(
            (x for x in ("nn.functional", "nn", "fft", "linalg", "special") if name.startswith(f"{x}.")), "torch"
        )
        groups[space].append(name.removeprefix(f"{space}."))
    items = (f"- **{space}**: " + ", ".join(f"`{name}`" for name in group) for space, group in sorted(groups.items()))
    return "\n".join(textwrap.fill(item, 120, subsequent_indent="  ", break_on_hyphens=False) for item in items)


def _row(kind, dtype, entries):
    cases = sum(entries.values(), Counter())
    captured = [counts for counts in entries.values() if _CAPTURED & set(counts)]
    whole = sum(_CAPTURED & set(counts) == {COMPILED} for counts in captured)
    shares = (len(captured), f"{whole} ({whole / len(captured):.1%})") if captured and dtype != "errors" else ("", "")
    counts = [cases[status] for status in (COMPILED, FALLBACK, REFUSED, NOT_CAPTURED)]
    return kind, dtype, len(entries), *shares, *counts, sum(cases[status] for status in FAULTS)


def page(verdicts, samples, seed):
    groups = defaultdict(lambda: defaultdict(Counter))
    for (entry, dtype, _), verdict in verdicts.items():
        groups["ops" if entry in OPS else "modules", dtype][entry][verdict.status] += 1
    titles = (
        "",
        "dtype",
        "entries",
        "captured",
        "no fallback",
        "compiled",
        "fell back",
        "raises",
        "not captured",
        "wrong",
    )
    rows = [_row(*key, groups[key]) for kind in ("ops", "modules") for key in groups if key[0] == kind]
    in_float32 = groups["ops", "float32"] | groups["modules", "float32"]
    return _PAGE.format(
        ops=len(OPS),
        modules=len(MODULES),
        seed=seed,
        machine=f"an {platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        version=torch.__version__.partition("+")[0],
        table="\n".join(f"| {' | '.join(map(str, row))} |" for row in (titles, ["---"] * len(titles), *rows)),
        skipped=sum(verdict.status == SKIPPED for verdict in verdicts.values()),
        samples=samples,
        multiple=ERROR_MULTIPLE,
        fallbacks=_names(name for name, counts in in_float32.items() if counts[FALLBACK]),
        uncaptured=_names(
            name for name, counts in in_float32.items() if counts[NOT_CAPTURED] and not _CAPTURED & set(counts)
        ),
    )
