"""Loads a session's model from an ONNX or `.kiln` file, given as a path or as bytes."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from graphkiln.frontends.model import Interface, Model
from graphkiln.ir.interpreter import Array
from graphkiln.serving.kiln.container import is_container
from graphkiln.serving.kiln.reader import load_model

Given = str | os.PathLike[str] | bytes | bytearray | memoryview


class Importable(Protocol):
    """A model in another format. Its graph depends on assumptions about the inputs, and can be made for others."""

    @property
    def interface(self) -> Interface: ...

    def imported(self, examples: Sequence[Array] | None) -> Model | str:
        """With no examples, it may give the reason that it needs some."""


def opened(given: Given, sizes: Mapping[str, int]) -> Model | Importable:
    if isinstance(given, bytes | bytearray | memoryview):
        file: Path | bytes = bytes(given)
    elif not isinstance(given, str | os.PathLike):
        raise TypeError(f"A session takes a path or bytes, not a {type(given).__name__}. For a module, use export.")
    elif not (file := Path(given)).is_file():
        file.stat()
        raise OSError(f"{file} is not a regular file.")
    if not is_container(file):
        try:
            from graphkiln.frontends.onnx.model import OnnxModel
        except ModuleNotFoundError as error:
            message = "This is not a .kiln file, and reading ONNX needs the onnx package. Run: pip install onnx"
            raise ModuleNotFoundError(message, name=error.name) from error
        return OnnxModel.read(file, sizes)
    if sizes:
        raise ValueError("`sizes` is for ONNX models. Those of a .kiln file are as it was saved.")
    return load_model(file)
