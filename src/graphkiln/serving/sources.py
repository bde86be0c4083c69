"""Loads a session's model from an ONNX or `.kiln` file, given as a path or as bytes."""

import functools
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from graphkiln.frontends.model import Interface, Model, Port
from graphkiln.ir.interpreter import Array
from graphkiln.runtime.files import spilled, would_spill
from graphkiln.serving.kiln.container import is_container
from graphkiln.serving.kiln.reader import load_model

Given = str | os.PathLike[str] | bytes | bytearray | memoryview


class Importable(Protocol):
    """A model in another format. Its graph depends on assumptions about the inputs, and can be made for others."""

    @property
    def interface(self) -> Interface: ...

    @property
    def optional(self) -> tuple[Port, ...]:
        """The inputs that a call may leave out, which the interface does not list."""

    @property
    def about(self) -> Mapping[str, Any]:
        """The producer's name and the like."""

    def taking(self, names: Collection[str]) -> "Importable":
        """With some of the optional inputs as required ones."""

    def fingerprint(self) -> tuple[str, Sequence[Array]] | None:
        """A digest of all that its graphs depend on, and the arrays that their weights are among. None if unknown."""

    def imported(self, examples: Sequence[Array] | None, flags: Mapping[int, int] = {}) -> Model | str:
        """With no examples, it may give the reason that it needs some. `flags` then hint at inputs of one integer."""


def opened(given: Given | None, sizes: Mapping[str, int], options: Any = None) -> Model | Importable:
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
        return OnnxModel.read(file, sizes, options)
    if sizes:
        raise ValueError("`sizes` is for ONNX models. Those of a .kiln file are as it was saved.")
    return on_disk(load_model(file))


def on_disk(model: Model) -> Model:
    """Once they are packed, the weights are read only to save or check the model, so the system may page them out."""
    if not would_spill(model.weights):
        return model
    models = [model, *model.fallbacks()]
    weights = {id(weight): weight for graph in models for weight in graph.weights}
    moved = dict(zip(weights, spilled(list(weights.values())), strict=True))
    usual, *others = (
        replace(x, weights=tuple(moved[id(weight)] for weight in x.weights), fallbacks=tuple) for x in models
    )
    return replace(usual, fallbacks=functools.partial(tuple, others))
