"""The tensors of an ONNX model: which are weights, which of them an import may look into, and where they are kept."""

import hashlib
import io
import pickle
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from graphkiln.frontends.onnx.folding import LARGEST_FOLDED
from graphkiln.frontends.onnx.source import Block, Source
from graphkiln.ir.interpreter import Array
from graphkiln.runtime.files import spilled

_BUILT_IN_SCALARS = 16  # Each distinct one makes distinct kernels, and a quantised model has hundreds.
_MOST_ZERO_POINTS = 1 << 16


def _blocks(source: Source) -> Iterator[Block]:
    blocks = [source.main, *(function.body for function in source.functions.values())]
    for block in blocks:
        yield block
        for operation in block.operations:
            blocks += [attribute for attribute in operation.attributes.values() if isinstance(attribute, Block)]


def _constants(block: Block) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """The outputs and the attributes of each `Constant` that holds a tensor."""
    for operation in block.operations:
        if operation.kind == "Constant" and isinstance(operation.attributes.get("value"), np.ndarray):
            yield operation.outputs, operation.attributes


def weights_of(source: Source) -> list[Array]:
    """Every tensor but small indices and the commonest scalars, which are built into the code."""
    arrays, uses = list[Array](), Counter[bytes]()
    for block in _blocks(source):
        tensors = block.initializers | {name: held["value"] for names, held in _constants(block) for name in names}
        tensors = {name: x for name, x in tensors.items() if x.size > LARGEST_FOLDED * (x.dtype == np.int64)}
        scalars = {name: x.tobytes() for name, x in tensors.items() if x.size == 1}
        uses.update(scalars[name] for operation in block.operations for name in operation.inputs if name in scalars)
        arrays += tensors.values()
    common = dict(uses.most_common(_BUILT_IN_SCALARS))
    return [array for array in arrays if array.size > 1 or array.tobytes() not in common]


def is_visible(weight: Array) -> bool:
    """Whether the graph may depend on its values, as it does on shapes and on zero points that are all zero."""
    return weight.size <= (_MOST_ZERO_POINTS if weight.ndim == 1 and weight.dtype.kind in "iu" else LARGEST_FOLDED)


def fingerprint(source: Source) -> tuple[str, list[Array]]:
    """A digest of all that an import depends on, and the weights."""
    weights, written = weights_of(source), io.BytesIO()
    hidden = {id(weight) for weight in weights if not is_visible(weight)}
    pickler = pickle.Pickler(written)
    pickler.fast = True  # Without a memo, the bytes do not depend on which equal objects are shared.
    pickler.dispatch_table = {
        np.ndarray: lambda x: (tuple, ((x.dtype.name, x.shape, None if id(x) in hidden else x.tobytes()),))
    }
    pickler.dump((source.main, source.interface[:2], source.opsets, source.functions))
    return hashlib.sha256(written.getbuffer()).hexdigest(), weights


def spill_weights(source: Source) -> None:
    """Moves the large tensors to a file, in place."""
    places = [(block.initializers, name) for block in _blocks(source) for name in block.initializers]
    places += [(attributes, "value") for block in _blocks(source) for _, attributes in _constants(block)]
    for (holder, name), array in zip(places, spilled([holder[name] for holder, name in places]), strict=True):
        holder[name] = array
