"""One call of `generate`: its checked inputs, and the order in which it runs the generator's programs."""

import itertools
import random
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphkiln.frontends.errors import InputError
from graphkiln.ir.interpreter import Array
from graphkiln.serving.arrays import gpu_of, is_tensor
from graphkiln.serving.generation import speech
from graphkiln.serving.generation.cache import Cache
from graphkiln.serving.generation.graphs import LoopInputs
from graphkiln.serving.generation.programs import Programs
from graphkiln.serving.generation.settings import Settings, settings_from, token_list

_DEFAULT_NEW_TOKENS = 20


def _array(value: Any) -> Array:
    if is_tensor(value):
        value = (value.float() if value.is_floating_point() else value).detach().cpu()
    return np.asarray(value)


def _token_matrix(name: str, value: Any) -> Array:
    try:
        array = _array(value)
    except ValueError:
        raise InputError(
            f"The rows of {name} differ in length. Pad them on the left, and pass attention_mask."
        ) from None
    if array.ndim != 2 or not array.size or array.dtype.kind not in "iub":
        raise InputError(f"{name} must hold integers as [batch, length], not {array.dtype}{list(array.shape)}.")
    return np.array(array, np.int64, order="C")


def _seed(given: Any) -> int:
    """For tensors it comes from PyTorch's generator, so that `torch.manual_seed` repeats a sample."""
    return int(sys.modules["torch"].randint(1 << 62, ())) if is_tensor(given) else random.getrandbits(62)


class Request:
    """`prompt` and `mask` are the decoder's, and `source` is what an encoder takes."""

    def __init__(
        self, cache: Cache, settings: Settings, prompt: Array, mask: Array, source: Sequence[Array], given: Any
    ) -> None:
        self.cache, self.settings, self._given = cache, settings, given
        self.prompt, self._mask, *self._source = (
            np.repeat(array, settings.num_return_sequences, 0) for array in (prompt, mask, *source)
        )
        self._length = prompt.shape[1]
        self._longest = self._longest_length()
        self._tokens = np.zeros((self._longest, len(self.prompt)), np.int64)
        self._tokens[: self._length] = self.prompt.T
        self._loop = self._loop_inputs()

    def _longest_length(self) -> int:
        settings, start, limit = self.settings, self._length, self.cache.programs.layout.max_length
        longest = start + settings.max_new_tokens if settings.max_new_tokens else settings.max_length
        if start >= limit or (settings.max_new_tokens and start + settings.max_new_tokens > limit):
            wanted = f" and asks for {settings.max_new_tokens} more" if settings.max_new_tokens else ""
            raise InputError(
                f"The prompt has {start} tokens{wanted}, but the Generator was made with max_length={limit}."
            )
        if longest and start >= longest:
            raise InputError(f"The prompt has {start} tokens, and max_length is {longest}. Pass max_new_tokens.")
        return min(longest or start + _DEFAULT_NEW_TOKENS, limit)

    def _only(self, tokens: Any) -> Array:
        return np.isin(np.arange(self.cache.programs.vocabulary), token_list(tokens))

    def _loop_inputs(self) -> LoopInputs[Array]:
        settings, batch = self.settings, len(self.prompt)
        numbers = settings.temperature, settings.top_k, settings.top_p, settings.min_p, settings.repetition_penalty
        least = settings.min_length if settings.min_new_tokens is None else self._length + settings.min_new_tokens
        integers = self._length, least, 0, settings.padding, _seed(self._given) if settings.do_sample else 0
        seen = np.array([self._only(row) for row in self.prompt]) if settings.filters.penalizes else None
        return LoopInputs(
            np.array(numbers, np.float32),
            np.array(integers, np.int64),
            ~self._only(settings.suppress_tokens),
            self._only(settings.stop_tokens),
            self._tokens,
            np.zeros((batch, self.cache.programs.vocabulary), bool) if seen is None else seen,
            np.zeros(batch, bool),
            np.zeros((), np.int64),
        )

    def _exceptions(self) -> dict[int, Array]:
        """The tokens that are allowed at places with a rule of their own."""
        settings, rules = self.settings, {}
        if settings.begin_suppress_tokens:
            first = self._length + (self._length == 1 and settings.forced_bos_token_id is not None)
            rules[first] = self._loop.allowed & ~self._only(settings.begin_suppress_tokens)
        forced = {1: settings.forced_bos_token_id, self._longest - 1: settings.forced_eos_token_id}
        return rules | {at: self._only(x) for at, x in forced.items() if x is not None and at >= self._length}

    def run(self, one_by_one: bool) -> Iterator[Array]:
        """Yields the new tokens of each place."""
        if not self.cache.lock.acquire(blocking=False):
            raise InputError("Another call is using this cache. Give each conversation its own.")
        try:
            yield from self._run(one_by_one)
        finally:
            self.cache.lock.release()

    def _run(self, one_by_one: bool) -> Iterator[Array]:
        cache, usual, rules, seconds = self.cache, self._loop, self._exceptions(), self.settings.max_time
        start = time.monotonic()
        cache.begin(self._tokens, self._mask, self._source, gpu_of([self._given]))
        cache.read_prompt(self._length - 1)
        while self._length < self._longest and not usual.finished.all():
            loop, stop = usual, min((at for at in rules if at > self._length), default=self._longest) - 1
            if self._length in rules:
                loop = usual._replace(allowed=rules[self._length], integers=usual.integers * [1, 0, 1, 1, 1])
                loop.integers[1] = usual.integers[1] * (loop.allowed & ~usual.stops).any()  # A forced end wins.
            pauses = one_by_one or seconds is not None or self._length in rules
            cache.decode(self._length if pauses else stop, self.settings.filters, loop)
            for place in range(self._length, cache.get_seq_length() + 1):
                self._length = place + 1
                yield self._tokens[place].copy()
            if seconds is not None and time.monotonic() - start > seconds:
                return

    @property
    def sequences(self) -> Array:
        return self._tokens[: self._length].T.copy()

    def as_given(self, tokens: Array) -> Any:
        return sys.modules["torch"].from_numpy(tokens).to(self._given.device) if is_tensor(self._given) else tokens


class _RowByRow(Request):
    """Padding would enter a recurrent state, so each sequence runs alone, without its own."""

    def _run(self, one_by_one: bool) -> Iterator[Array]:
        new_tokens = self._longest - self._length
        least = max(int(self._loop.integers[1]) - self._length, 0)
        settings = self.settings._replace(max_new_tokens=new_tokens, min_new_tokens=least, num_return_sequences=1)
        rows = (row[None, kept != 0] for row, kept in zip(self.prompt, self._mask, strict=True))
        requests = [Request(Cache(self.cache.programs), settings, x, np.ones_like(x), (), self._given) for x in rows]
        streams = (request.run(one_by_one) for request in requests)
        for tokens in itertools.zip_longest(*streams, fillvalue=np.array([self.settings.padding])):
            self._tokens[self._length] = np.concatenate(tokens)
            self._length += 1
            yield self._tokens[self._length - 1].copy()


class _SpeechRequest(Request):
    @property
    def sequences(self) -> Array:
        return speech.transcripts(super().sequences[:, self.prompt.shape[1] :], self.settings)


def _mask_for(ids: Array, given: Any, settings: Settings) -> Array:
    if given is None:
        can_tell = settings.pad_token_id is not None and settings.pad_token_id not in settings.stop_tokens
        return np.array((ids != settings.pad_token_id) | (not can_tell), np.int64)
    if (mask := _token_matrix("attention_mask", given)).shape != ids.shape:
        raise InputError(f"attention_mask has shape {list(mask.shape)}, and input_ids has {list(ids.shape)}.")
    return np.array(mask != 0, np.int64)


def request_for(programs: Programs, inputs: Any, arguments: Mapping[str, Any]) -> Request:
    layout, arguments = programs.layout, dict(arguments)
    name = "input_features" if layout.sources == 1 else "input_ids"
    given = arguments.pop(name, arguments.pop("inputs", inputs))
    mask, start = arguments.pop("attention_mask", None), layout.sources and arguments.pop("decoder_input_ids", None)
    cache = arguments.pop("past_key_values", None) or Cache(programs)
    if not isinstance(cache, Cache) or cache.programs is not programs:
        raise InputError("past_key_values must come from this Generator's new_cache().")
    if given is None:
        raise InputError(f"generate needs {name}.")
    spoken = {key: arguments.pop(key, None) for key in ("language", "task")} if layout.sources == 1 else {}
    own = arguments.pop("generation_config", None)
    settings = settings_from({**layout.generation_config, **(own.to_diff_dict() if own else {})}, arguments)
    if layout.sources == 1:
        (node,) = programs.first_inputs.source
        source = [_array(given).astype(node.dtype.numpy, order="C")]
        if source[0].shape[1:] != node.shape[1:] or not source[0].size:
            wanted = ", ".join(map(str, node.shape[1:]))
            raise InputError(f"{name} must be [batch, {wanted}], which is 30 seconds, not {list(source[0].shape)}.")

        def detect(only: Settings) -> Array:
            ids = np.full((len(source[0]), 1), settings.decoder_start_token_id)
            return next(Request(cache, only, ids, np.ones_like(ids), source, given).run(one_by_one=False))

        if start is not None:
            prompt = _token_matrix("decoder_input_ids", start)
        else:
            prompt = speech.prompt_for(layout.generation_config, len(source[0]), programs.vocabulary, detect, **spoken)
        return _SpeechRequest(cache, settings, prompt, np.ones_like(prompt), source, given)
    ids = _token_matrix(name, given)
    mask = _mask_for(ids, mask, settings)
    if not layout.sources:
        if layout.is_recurrent and not mask.all():
            return _RowByRow(cache, settings, ids, mask, (), given)
        return Request(cache, settings, ids, mask, (), given)
    first = settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id
    if first is None:
        raise InputError("An encoder-decoder model needs decoder_start_token_id or bos_token_id.")
    prompt = np.zeros((len(ids), 0), np.int64) if start is None else _token_matrix("decoder_input_ids", start)
    if not prompt.size or (prompt[:, 0] != first).all():
        prompt = np.insert(prompt, 0, first, 1)
    extra = [(0, 0), (0, max(2 - ids.shape[1], 0))]  # The graph holds for two tokens or more, so a masked one follows.
    return Request(cache, settings, prompt, np.ones_like(prompt), [np.pad(ids, extra), np.pad(mask, extra)], given)
