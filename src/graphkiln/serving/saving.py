"""Saves a session's model, with a graph for each set of its optional inputs."""

import dataclasses
import functools
import itertools
import warnings
from pathlib import Path

from graphkiln._version import __version__
from graphkiln.frontends.errors import ModelError
from graphkiln.frontends.model import Model
from graphkiln.runtime.files import release_pages
from graphkiln.serving.kiln.privacy import portable_model
from graphkiln.serving.kiln.writer import save_model
from graphkiln.serving.sources import Importable

_MOST_OPTIONAL_INPUTS = 4


def _general(source: Model | Importable) -> Model:
    if isinstance(model := source if isinstance(source, Model) else source.imported(None), str):
        raise ModelError(f"The model cannot be saved, since its graph differs between calls: {model}.")
    return model


def _with_variants(model: Model, source: Model | Importable) -> Model:
    if len(names := [port.name for port in source.optional]) > _MOST_OPTIONAL_INPUTS:
        raise ModelError(f"The model has {len(names)}, and the limit is {_MOST_OPTIONAL_INPUTS}.")
    sets = (taken for count in range(len(names)) for taken in itertools.combinations(names, count + 1))
    variants = [_general(source.taking(taken)) for taken in sets]
    return dataclasses.replace(model, optional=source.optional, variants=functools.partial(tuple, variants))


def save_source(source: Model | Importable, path: Path) -> None:
    model, producer = _general(source), f"graphkiln {__version__}"
    try:
        save_model(portable_model(_with_variants(model, source)), path, producer)
    except ModelError as error:
        if not source.optional:
            raise
        save_model(portable_model(dataclasses.replace(model, optional=(), variants=tuple)), path, producer)
        warnings.warn(
            f"{path} will not take optional inputs, such as {source.optional[0].name!r}. {error}", stacklevel=3
        )
    release_pages(model.weights)
