"""Saves chosen tensors, in one NumPy archive for each step."""

import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.diagnostics.monitors import Monitor, matches
from graphkiln.ir.interpreter import Array
from graphkiln.ir.text import printable


def add_array(archive: zipfile.ZipFile, name: str, array: Array) -> None:
    """`numpy.savez` reserves some names."""
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.save(member, array)


class TensorDump(Monitor):
    """The monitor behind `graphkiln.dump`."""

    def __init__(self, folder: Path, suffix: str, *others: Any) -> None:
        super().__init__(*others)
        self._folder, self._begun, self._uses = folder.absolute(), -1, Counter[str]()
        self._suffix = suffix
        folder.mkdir(parents=True, exist_ok=True)

    def see_value(self, name: str, value: Array) -> None:
        """The archive is complete after each tensor, so a step that fails leaves those before the failure."""
        if not matches(name, self.patterns):
            return
        if is_first := self._begun != self.step:
            self._begun, self._uses = self.step, Counter()
        with zipfile.ZipFile(self._folder / f"step_{self.step}{self._suffix}.npz", "w" if is_first else "a") as archive:
            add_array(archive, printable(name) + (f"@{self._uses[name]}" if self._uses[name] else ""), value)
        self._uses[name] += 1
