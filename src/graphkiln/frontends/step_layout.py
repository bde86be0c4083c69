"""How a model that is one step of text generation orders its inputs and outputs. It is kept in the model's metadata."""

import json
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from graphkiln.frontends.errors import ModelError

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

    batch_axes: list[int]  # of each state: 1 for keys and values, whose first axis is the capacity, and otherwise 0
    sources: int
    max_length: int
    generation_config: dict[str, Any]
    name: str  # of the model on the hub, where its tokenizer is

    def metadata(self) -> dict[str, str]:
        return {_KEY: json.dumps(self._asdict())}

    @staticmethod
    def of(metadata: dict[str, str]) -> "StepLayout":
        if _KEY not in metadata:
            raise ModelError("it holds no generator. Open it with graphkiln.Session")
        return StepLayout(**json.loads(metadata[_KEY]))

    @property
    def is_recurrent(self) -> bool:
        return 0 in self.batch_axes

    def inputs(self, values: Sequence[Value]) -> StepInputs[Value]:
        ids, position, mask, *rest = values
        states, rest = rest[: len(self.batch_axes)], rest[len(self.batch_axes) :]
        return StepInputs(ids, position, mask, states, rest[: self.sources], rest[self.sources :])
