"""Writes the page on models from a sweep's verdicts."""

import re
import textwrap
from collections import Counter, defaultdict

import torch
import transformers

from conformance.comparing import ERROR_MULTIPLE
from conformance.verdicts import COMPILED, FALLBACK, FAULTS, NOT_CAPTURED, SKIPPED
from conformance.zoo.running import TOLERANCE
from conformance.zoo.tasks import SIZES, TASKS

_EXPORT = """
## Export

"Not exported" counts the models that `torch.export` cannot trace, or traces for only some of the sizes.

{}
"""
_GENERATE = """
## Generation

A `Generator` must give exactly the greedy tokens of transformers' `generate`, eight for each row of a padded batch. The
weights are scaled up so that the tokens vary. A fallback is an op in PyTorch, or having no cache.

{}
"""
_PAGE = """\
# Hugging Face models

`make zoo` writes this page. It shrinks a stock model of each architecture that transformers {transformers} lists for
these tasks, and compares graphkiln with eager PyTorch {torch}.{sample}

## Training

"One program" means that `train_step` compiled the forward pass, the backward pass and the update with no fallback.
A model with a fallback still gives eager's result.

{train}
{export}{generate}
## Method

- A model is 64 wide where its configuration allows that, and keeps one layer of each kind. Its weights are random.
- Dropout, LayerDrop, SpecAugment and router jitter are off, so that both runs can be compared.
- Each batch size and length gets one call: {sizes}. Text has a padded row.
- Losses, logits, buffers and each weight's gradient must be within {tolerance:.1%} of eager's, by their norms.
  Beyond that, the error against float64 may be {multiple} times eager's own. A mismatch counts if it repeats with new
  weights, since rounding can flip a single ReLU or routing decision.
- Left out are the architectures that do not run in eager when they are shrunk by these rules, for some task:{skipped}

| option, as in `make zoo ARGS="..."` | effect |
| --- | --- |
| `--only 'qwen*' bert`, `--tasks causal`, `--routes train`, `--one-in 10` | Runs a part, and leaves this page alone. |
| `--calls 1` | Uses one size, which is about three times as quick. |
| `--resume` | Runs only what failed or was not reached. |
"""


def _names(names):
    return ", ".join(f"`{name}`" for name in sorted(set(names)))


def _markdown(titles, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (titles, ["---"] * len(titles), *rows))


def _cause(detail):
    """The first, without the line."""
    cause = re.sub(r" \(at .*|^the step runs [a-z ]+: ", "", detail.partition("; ")[0])
    return textwrap.shorten(cause, 120, placeholder=" ...").replace("|", "/").replace("`", "")


def _section(verdicts, route, columns):
    counts, causes = defaultdict(Counter), defaultdict(list)
    for (name, task, label), (status, detail) in verdicts.items():
        if label == route and status != SKIPPED:
            for title in (TASKS[task].title, "all"):
                counts[title][status] += 1
            if status != COMPILED:
                causes[_cause(detail)].append(name)
    rows = []
    for title, found in sorted(counts.items(), key=lambda item: item[0] == "all"):
        others = (sum(found[status] for status in statuses) for statuses in columns.values())
        rows.append((title, found.total(), f"{found[COMPILED]} ({found[COMPILED] / found.total():.1%})", *others))
    listed = [(f"`{cause}`", _names(names)) for cause, names in sorted(causes.items(), key=lambda item: -len(item[1]))]
    tables = [_markdown(("task", "architectures", "one program", *columns), rows)]
    return "\n\n".join(tables + [_markdown(("first cause", "model types"), listed)] * bool(listed))


def page(verdicts, options):
    outcomes = {"with a fallback": [FALLBACK], "not exported": [NOT_CAPTURED], "wrong": FAULTS}
    refusals = {"with a fallback": [FALLBACK], "refused": [NOT_CAPTURED], "wrong": FAULTS}
    part = (
        f"--one-in {options.one_in} --seed {options.seed} --calls {options.calls} --routes {' '.join(options.routes)}"
    )
    skipped = _names(name for (name, *_), verdict in verdicts.items() if verdict.status == SKIPPED)
    return _PAGE.format(
        sample=f"\nThis run took a seeded sample: `{part}`." * (options.one_in > 1),
        transformers=transformers.__version__,
        torch=torch.__version__.partition("+")[0],
        train=_section(verdicts, "train", {"with a fallback": [FALLBACK], "wrong": FAULTS}),
        export=_EXPORT.format(_section(verdicts, "export", outcomes)) if "export" in options.routes else "",
        generate=_GENERATE.format(_section(verdicts, "generate", refusals)) if "generate" in options.routes else "",
        sizes=", ".join(f"{count} x {length}" for count, length in SIZES[: options.calls]),
        tolerance=TOLERANCE,
        multiple=ERROR_MULTIPLE,
        skipped="\n" + textwrap.indent(textwrap.fill(f"{skipped or 'none'}.", 118, break_on_hyphens=False), "  "),
    )
