"""How a model that is one step of text generation orders its inputs and outputs. It is kept in the model's metadata."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Generic, NamedTuple, TypeVar

from graphkiln.frontends.errors import MALFORMED, ModelError
from graphkiln.frontends.model import Model
from graphkiln.ir import DType
from graphkiln.ir.graph import require

_KEY = "graphkiln.generator"
Value = TypeVar("Value")


class StepInputs(NamedTuple, Generic[Value]):
    ids: Value  # `[batch, tokens]`
    position: Value  # of the first of those, in the cache
    mask: Value  # `[batch, capacity]`, zero for padding
    states: Sequence[Value]
    source: Sequence[Value]  # an encoder's input, and perhaps its mask
    encoded: Sequence[Value]  # the keys and values of cross-attention


class StepLayout(NamedTuple):
    """The outputs are the last token's logits, the new states, and the `encoded` values that `source` gives."""

    length_axes: list[int]  # of each state, along which it holds tokens; 0 if it is recurrent. Its first is the batch.
    sources: int
    max_length: int
    generation_config: dict[str, Any]
    name: str  # of the model on the hub, where its tokenizer is
    windows: list[int]  # for each state, how many of the latest tokens are enough, or 0 for all. It may be empty.

    def metadata(self) -> dict[str, str]:
        return {_KEY: json.dumps(self._asdict())}

    @staticmethod
    def of(metadata: dict[str, str]) -> "StepLayout":
        if _KEY not in metadata:
            raise ModelError("it holds no generator. Open it with graphkiln.Session")
        with suppress(*MALFORMED, RecursionError):
            layout = StepLayout(**{"windows": [], **json.loads(metadata[_KEY])})
            is_typed = list(map(type, layout)) == [list, int, int, dict, str, list]
            is_typed &= all(type(window) is int and window >= 0 for window in layout.windows)
            if is_typed and set(map(repr, layout.length_axes)) <= {"0", "1", "2", "3"} and 0 <= layout.sources <= 2:
                return layout
        raise ModelError(f"its metadata {_KEY!r} is malformed")

    @property
    def is_recurrent(self) -> bool:
        return 0 in self.length_axes

    def first_kept(self, state: int, position: int) -> int:
        """The earliest token that a state must hold for a step at a position."""
        window = self.windows[state] if state < len(self.windows) else 0
        return max(position + 1 - window, 0) if window else 0

    def inputs(self, values: Sequence[Value]) -> StepInputs[Value]:
        ids, position, mask, *rest = values
        states, rest = rest[: len(self.length_axes)], rest[len(self.length_axes) :]
        return StepInputs(ids, position, mask, states, rest[: self.sources], rest[self.sources :])

    def require_step(self, model: Model, like: Model) -> None:
        """A generator passes one set of arrays to all of its graphs, by address."""
        require(len(model.inputs) >= 3 + len(self.length_axes) + self.sources, "it has too few inputs for a generator")
        inputs, (logits, *following) = self.inputs(model.inputs), model.graph.outputs or model.inputs
        integers = *inputs[:3], *(inputs.source if self.sources == 2 else ())
        require(all(x.dtype is DType.I64 for x in integers), "its tokens, position and masks are not int64")
        require([x.rank for x in (*inputs[:3], logits)] == [2, 0, 2, 2], "its tokens or logits have another rank")
        require(bool(inputs.encoded) == bool(self.sources), "its inputs do not fit its encoder")
        pairs = zip(inputs.states, self.length_axes, strict=True)
        require(all(axis < state.rank for state, axis in pairs), "a state lacks its length axis")
        kept = *inputs.states, *inputs.encoded
        require([x.type for x in following] == [x.type for x in kept], "its outputs do not fit its cache")
        require([x.dtype for x in model.inputs] == [x.dtype for x in like.inputs], "its graphs take other dtypes")
        vocabulary = logits.shape[1]
        is_usual = isinstance(vocabulary, int) and vocabulary == like.graph.outputs[0].shape[1]
        require(is_usual, "its graphs have no one vocabulary")
