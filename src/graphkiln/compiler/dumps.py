"""Numbered IR dumps, for `GRAPHKILN_DUMP_IR`."""

import itertools
import os
import re
from contextlib import suppress
from pathlib import Path

from graphkiln.ir import Graph
from graphkiln.ir.text import to_text
from graphkiln.runtime.listing import Listing
from graphkiln.runtime.plan import KernelStep


class Dumps:
    """Those of one compilation. Numbers go on from the highest in the folder, so no dump overwrites another."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._latest = folder, ""
        (folder / "kernels").mkdir(parents=True, exist_ok=True)

    def add_stage(self, name: str, seconds: float, result: object) -> None:
        if isinstance(result, Graph) and (text := to_text(result)) != self._latest:
            self._write(f"{name}.ir", text)
            self._latest = text

    def add_program(self, listing: Listing) -> None:
        for name, text in listing.files().items():
            self._write(name, text)
        plan = listing.plan
        for step in {step.code: step for step in plan.steps if isinstance(step, KernelStep)}.values():
            code = plan.codes[step.code]
            (self._folder / "kernels" / f"{code.name}.json").write_text(
                code.to_json(plan.sizes_of(step, listing.size)), "utf-8"
            )

    def _write(self, name: str, text: str) -> None:
        taken = (int(found[0]) for entry in os.listdir(self._folder) if (found := re.match(r"\d+(?=_)", entry)))
        for number in itertools.count(max(taken, default=0) + 1):
            with suppress(FileExistsError), (self._folder / f"{number:04}_{name}").open("x", encoding="utf-8") as file:
                file.write(f"{text}\n")
                return
