"""The KV cache and recurrent state of one batch of sequences, and what runs on them."""

import bisect
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from graphkiln.compiler.shared_weights import Memory
from graphkiln.frontends.errors import InputError, ModelError
from graphkiln.frontends.step_layout import StepInputs
from graphkiln.ir import DType
from graphkiln.ir.interpreter import Array
from graphkiln.serving.generation.graphs import LENGTH, LoopInputs, decoder_inputs
from graphkiln.serving.generation.programs import Programs
from graphkiln.serving.generation.settings import Filters
from graphkiln.serving.generation.steps import Step

_CAPACITY_STEP = 64  # The cache holds its tokens, rounded up to this.
_LONGEST_PIECE = 512  # of a prompt, which bounds its activations
_SLAB_BYTES = 16 << 20
_ALIGNMENT = 64  # elements


def _zeros_in_slabs(memory: Memory, types: Sequence[tuple[Sequence[int], DType]]) -> Iterator[Any]:
    """Neighbours share an allocation that is large enough for huge pages, which fault in far sooner."""
    for dtype, run in itertools.groupby(types, key=lambda each: each[1]):
        shapes = [shape for shape, _ in run]
        while shapes:
            ends = list(itertools.accumulate(count + -count % _ALIGNMENT for count in map(math.prod, shapes)))
            ends = ends[: bisect.bisect(ends, _SLAB_BYTES // dtype.itemsize) + 1]
            slab = memory.zeros(ends[-1:], dtype)
            for start in (0, *ends[:-1]):
                yield slab[start : start + math.prod(shape := shapes.pop(0))].reshape(shape)


class Cache:
    """What a generator remembers of one conversation, or one batch of them. `Generator.new_cache` makes it."""

    def __init__(self, programs: Programs) -> None:
        self.programs, self.lock = programs, threading.Lock()
        self._layout, self._position = programs.layout, np.zeros((), np.int64)
        self._tokens = self._mask = np.zeros((0, 0), np.int64)
        self._memory = programs.memory_on(None)
        self._states: list[Any] = []  # These and the encoded values lie in that memory.
        self._starts: list[int] = []  # the first token that each state holds
        self._source: Sequence[Array] = ()
        self._encoded: list[Any] = []

    def get_seq_length(self) -> int:
        """How many tokens of each sequence it holds."""
        return int(self._position)

    def _reusable(self, tokens: Array, mask: Array, source: Sequence[Array]) -> int:
        """The length of the start that a prompt shares with what is held. The prompt's last token always runs."""
        held = self.get_seq_length()
        is_same_source = len(source) == len(self._source) and all(map(np.array_equal, source, self._source))
        if not self._states or tokens.shape[1] != self._tokens.shape[1] or not is_same_source:
            return 0
        count = min(held, mask.shape[1] - 1)
        differs = ((tokens[:count] != self._tokens[:count]) | (mask[:, :count] != self._mask[:, :count]).T).any(1)
        count = int(differs.argmax()) if differs.any() else count
        has_dropped = any(self._layout.first_kept(number, count) < start for number, start in enumerate(self._starts))
        return 0 if has_dropped or (self._layout.is_recurrent and count < held) else count  # Neither can be rewound.

    def begin(self, tokens: Array, mask: Array, source: Sequence[Array], device: str | None) -> None:
        """`tokens` is `[length, batch]`. It starts with the prompt, and the loop writes the rest."""
        if (memory := self.programs.memory_on(device)) != self._memory:
            self._states, self._memory = [], memory
        if not (count := self._reusable(tokens, mask, source)):
            self._clear(len(mask), source)
        self._position[...], self._tokens = count, tokens
        self._mask = np.pad(mask, [(0, 0), (0, self._layout.max_length - mask.shape[1])], constant_values=1)

    def _step(self) -> Step:
        if not (step := self.programs.step(self._tokens.shape[1])):
            raise ModelError("The generator's file has no graph for a batch.")
        return step

    def _clear(self, batch: int, source: Sequence[Array]) -> None:
        self._states, self._tokens, self._source = [], np.zeros((0, batch), np.int64), source
        step, layout = self._step(), self._layout
        self._position[...], self._starts = 0, [0] * len(layout.length_axes)
        nodes = layout.inputs(step.outline.inputs)
        lengths = [] if layout.sources < 2 else [source[0].shape[1]]

        def shape_of(node_shape: Sequence[object], free: Sequence[int]) -> list[int]:
            given = iter(free)
            return [size if isinstance(size, int) else next(given) for size in node_shape]

        batches = [batch] * (batch > 1)
        self._encoded = [self._memory.zeros(shape_of(x.shape, batches + lengths), x.dtype) for x in nodes.encoded]
        states = [self._memory.zeros(shape_of(node.shape, [*batches, 0]), node.dtype) for node in nodes.states]
        if source:
            inputs = self._inputs(np.empty((batch, 1)), np.empty((batch, self._capacity_for(1))), states)
            self.programs.run(step, "encoder", self._sizes(step, inputs), [*source, *self._encoded], self._memory)
        self._states = states

    def _capacity_for(self, length: int) -> int:
        return min(-(-length // _CAPACITY_STEP) * _CAPACITY_STEP, self._layout.max_length)

    def _inputs(self, ids: Array, mask: Array, states: list[Any]) -> StepInputs[Array]:
        """It makes the states end at the mask's length, a few at a time, so that no second cache exists."""
        position, end = self.get_seq_length(), mask.shape[1]
        moves, types = [], []
        for number, axis in enumerate(self._layout.length_axes):
            start = self._layout.first_kept(number, position) // _CAPACITY_STEP * _CAPACITY_STEP
            if axis and (self._starts[number], states[number].shape[axis]) != (start, end - start):
                moves.append((number, axis, start))
                shape = *states[number].shape[:axis], end - start, *states[number].shape[axis + 1 :]
                types.append((shape, self.programs.first_inputs.states[number].dtype))
        for (number, axis, start), new in zip(moves, _zeros_in_slabs(self._memory, types), strict=True):
            before, old_start = [slice(None)] * axis, self._starts[number]
            kept = states[number][(*before, slice(start - old_start, end - old_start))]
            new[(*before, slice(kept.shape[axis]))] = kept
            states[number], self._starts[number] = new, start
        return StepInputs(ids, self._position, np.ascontiguousarray(mask), states, self._source, self._encoded)

    def _sizes(self, step: Step, inputs: StepInputs[Array]) -> dict[str, int]:
        arrays = *inputs[:3], *inputs.states, *inputs.source, *inputs.encoded
        return step.signature.sizes_for([array.shape for array in arrays])

    def read_prompt(self, stop: int) -> None:
        """Fills the cache up to a position, as far as the model takes several tokens at once."""
        while (count := min(stop - (start := self.get_seq_length()), _LONGEST_PIECE)) > 1:
            if not (step := self.programs.step(self._tokens.shape[1], is_prompt=True)):
                return
            ids = np.ascontiguousarray(self._tokens[start : start + count].T)
            inputs = self._inputs(ids, self._mask[:, : self._capacity_for(start + count)], self._states)
            try:
                sizes = self._sizes(step, inputs)
            except InputError:  # The model's code holds only for other lengths.
                return
            self.programs.run(step, "prompt", sizes, [ids, *decoder_inputs(inputs)], self._memory)

    def decode(self, stop: int, filters: Filters, loop: LoopInputs[Array]) -> None:
        """Runs the native loop up to a position, or less far: until all sequences end, or the capacity must grow."""
        step, capacity = self._step(), self._capacity_for(self.get_seq_length() + 1)
        inputs = self._inputs(self._tokens[:1].T, self._mask[:, :capacity], self._states)
        loop.integers[2] = min(stop, capacity)
        sizes = {**self._sizes(step, inputs), LENGTH: len(self._tokens)}
        self.programs.run(step, filters, sizes, [*decoder_inputs(inputs), *loop], self._memory)
