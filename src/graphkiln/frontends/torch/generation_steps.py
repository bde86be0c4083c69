"""One step of a transformers model, as a pure function of its tokens, its position and its cache.

The cache's tensors are inputs, and their new values are outputs. Values are `[batch, heads, capacity, features]`, and
keys have the last two axes swapped, so that attention streams both as they lie. Nothing here knows any architecture.
"""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import cache_utils

from graphkiln.frontends.torch.aten.fallbacks import Unsupported

_ATTENTION_LAYERS = cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer
_RECURRENT_STATES = "conv_states", "recurrent_states"


class _KeysAndValues(cache_utils.StaticLayer):
    """A layer's cache, written out of place. It ends at the capacity, and a sliding window's may start after zero."""

    def __init__(self, stored: list[Tensor], position: Tensor, capacity: int, is_sliding: bool) -> None:
        super().__init__(stored[1].shape[2])
        self.stored, self.cumulative_length, self.is_sliding, self.is_initialized = stored, position, is_sliding, True
        self.start = capacity - stored[1].shape[2]

    def get_mask_sizes(self, *args: Any) -> tuple[int, int]:
        return self.max_cache_len, self.start

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        positions = self.cumulative_length - self.start + torch.arange(key_states.shape[2])
        self.cumulative_length = self.cumulative_length + key_states.shape[2]
        parts = zip(self.stored, (3, 2), (key_states.mT, value_states), strict=True)
        keys, values = self.stored = [old.index_copy(axis, positions, new.to(old.dtype)) for old, axis, new in parts]
        self.keys, self.values = keys.mT.to(key_states.dtype), values.to(value_states.dtype)
        return self.keys, self.values


class _Hybrid(cache_utils.LinearAttentionLayer, _KeysAndValues):  # type: ignore[misc, override]
    get_seq_length, get_max_length = _KeysAndValues.get_seq_length, _KeysAndValues.get_max_length


# Sparse attention keeps a smaller key for each token too, by which it picks the tokens to attend to.
_INDEXED_LAYERS = tuple(filter(None, [getattr(cache_utils, "DynamicCompressedLayer", None)]))
_Indexed = type("_Indexed", (_KeysAndValues, *_INDEXED_LAYERS), {})
_INDEX_KEYS = "compressed_states"


def _has_keys(layer: Any) -> bool:
    return isinstance(layer, cache_utils.CacheLayerMixin) and layer.is_initialized


def _other_slots(layer: Any) -> list[tuple[str, Any]]:
    """Where it keeps what is neither a key nor a value."""
    kinds: Sequence[str] = _RECURRENT_STATES if isinstance(layer, cache_utils.LinearAttentionLayer) else ()
    kinds = [_INDEX_KEYS] if isinstance(layer, _INDEXED_LAYERS) else kinds
    return [(kind, number) for kind in kinds for number, x in getattr(layer, kind).items() if x is not None]


def _require_known(layer: Any) -> None:
    if getattr(layer, "keys", layer) is None and not isinstance(layer, cache_utils.CacheLayerMixin):
        return  # It stands for a layer that keeps nothing.
    allowed = {*_ATTENTION_LAYERS, cache_utils.LinearAttentionLayer}
    own = [
        kind for kind in type(layer).__mro__ if kind not in allowed and {"update", "update_conv_state"} & {*vars(kind)}
    ]
    is_pooled = isinstance(layer, _INDEXED_LAYERS) and layer.compression_tails  # It has a key for several tokens.
    if is_pooled or not all(map(inspect.isabstract, own)) or (_has_keys(layer) and layer.keys.dim() != 4):
        raise Unsupported(f"its cache has a {type(layer).__name__}")


def _rebuilt(example: Any, given: Iterator[Tensor], position: Tensor, capacity: int) -> Any:
    """A layer like the example, on the given tensors."""
    slots = _other_slots(example)
    if not slots and not _has_keys(example):
        return example
    with_keys = _Indexed if isinstance(example, _INDEXED_LAYERS) else _Hybrid if slots else _KeysAndValues
    layer: Any = object.__new__(with_keys if _has_keys(example) else type(example))
    if slots:
        vars(layer).update({name: dict(x) if isinstance(x, dict) else x for name, x in vars(example).items()})
        layer.cumulative_length_linear = position.clone()
    if _has_keys(example):
        _KeysAndValues.__init__(layer, [next(given), next(given)], position, capacity, example.is_sliding)
    for kind, number in slots:
        getattr(layer, kind)[number] = next(given).clone()
    return layer


def _cache_name(model: Any) -> str:
    """The argument that takes the cache, which differs between models and between releases of transformers."""
    takes = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "cache_params") if name in takes), "past_key_values")


def _source_mask(source: Sequence[Tensor]) -> dict[str, Any]:
    return {} if source[0].is_floating_point() else {"attention_mask": source[1]}


Outputs = tuple[Tensor, list[Tensor], list[Tensor]]  # the last token's logits, the new states, and the encoded values


class Step(nn.Module):
    """What the two kinds of step share. `source` is an example of what the encoder takes, if there is one."""

    length_axes: list[int]  # of each state; 0 if it is recurrent
    windows: Sequence[int] = ()  # for each state, how many of the latest tokens are enough, or 0 for all

    def __init__(self, model: Any, source: Sequence[Tensor]) -> None:
        super().__init__()
        self.model, self._sources = model, len(source)
        self._takes = set(inspect.signature(model.forward).parameters)

    def example_states(self, batch: int, capacity: int, dtype: torch.dtype | None) -> list[Tensor]:
        raise NotImplementedError

    def example_encoded(self, dtype: torch.dtype | None) -> list[Tensor]:
        """For one sequence. Each has four axes, and the source's length is the third."""
        raise NotImplementedError

    def _decode(
        self, ids: Tensor, position: Tensor, mask: Tensor, states: list[Tensor], source: list[Tensor]
    ) -> Outputs:
        raise NotImplementedError

    def forward(
        self, ids: Tensor, position: Tensor, mask: Tensor, states: list[Tensor], source: list[Tensor]
    ) -> Outputs:
        """`source` holds an encoder's input, perhaps its mask, and the encoded values that come from them."""
        # Tracing gives every free size a symbol of its own, until it is told which are equal.
        pairs = [(x.shape[0], ids.shape[0]) for x in (mask, *source, *states)]
        lengths = {0: mask.shape[1]}
        for state, axis, window in zip(states, self.length_axes, self.windows or [0] * len(states), strict=True):
            pairs += [(state.shape[axis], lengths.setdefault(window, state.shape[axis]))] if axis else []
        if self._sources == 2:
            pairs += [(x.shape[1 + (x.ndim == 4)], source[0].shape[1]) for x in source[1:]]
        if not all(size == other for size, other in pairs):
            raise ValueError("the sizes of the step's inputs disagree")
        logits, following, encoded = self._decode(ids, position, mask, states, source)
        return logits[:, -1].float(), following, [x.to(source[-1].dtype) for x in encoded]

    @torch.no_grad()
    def eager_outputs(self, ids: Tensor, source: Sequence[Tensor], use_cache: bool) -> Any:
        """Of one call on all of the tokens, with the inputs that transformers' own loop would make."""
        if source:
            return self.model(source[0], decoder_input_ids=ids, use_cache=use_cache, **_source_mask(source))
        optional = {"attention_mask": torch.ones_like(ids), "position_ids": torch.arange(ids.shape[1])[None]}
        options = {"use_cache": use_cache, **self._accepted(optional)}
        return self.model(**self.model.prepare_inputs_for_generation(ids, **options))

    def _accepted(self, optional: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in optional.items() if name in self._takes}

    def _encoder_outputs(self, source: Sequence[Tensor]) -> Any:
        return self.model.get_encoder()(source[0], **_source_mask(source))

    def _logits_after(self, encoder_outputs: Any, hidden: Tensor, source: Sequence[Tensor], **options: Any) -> Tensor:
        """With other hidden states in the encoder's outputs, whose class some decoders insist on."""
        outputs = type(encoder_outputs)(last_hidden_state=hidden)
        logits: Tensor = self.model(None, encoder_outputs=outputs, **_source_mask(source), **options).logits
        return logits


class _CountedRanges(TorchFunctionMode):
    """The cache's length is a tensor, so `arange(length, length + count)` would have a size that data decides."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.arange or [isinstance(x, Tensor) for x in args] != [True, True]:
            return function(*args, **(kwargs or {}))
        is_new = args[1] - args[0] == self._count
        torch.ops.aten._assert_async.msg(is_new, "a range of positions is not that of the new tokens")
        steps = torch.arange(self._count, **(kwargs or {}))
        return steps + args[0].to(steps.dtype)


def _places(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)


class CachedStep(Step):
    """Keeps the model's own keys, values and recurrent state. Sliding windows up to the `widest` drop older keys."""

    def __init__(self, model: Any, source: Sequence[Tensor], widest: int = 0) -> None:
        super().__init__(model, source)
        self._name, outputs = (
            _cache_name(model),
            self.eager_outputs(torch.ones(1, 2, dtype=torch.int64), source, True),
        )
        example: Any = outputs.get(self._name, outputs.get("past_key_values"))
        if type(example) not in (cache_utils.DynamicCache, cache_utils.EncoderDecoderCache):
            raise Unsupported(f"its cache is a {type(example).__name__}" if example is not None else "it has no cache")
        self._layers = getattr(example, "self_attention_cache", example).layers
        self._crossing = example.cross_attention_cache.layers if source else []
        self.length_axes = [axis for _, axis in _example_states(self._layers, 1, 1, None)]
        # Sliding layers share one mask, and so one window.
        own = [
            getattr(x, "sliding_window", 0) * (axis > 1)
            for x in self._layers
            for _, axis in _example_states([x], 1, 1, None)
        ]
        self.windows = [max(own) * bool(window) for window in own] if 0 < max(own, default=0) <= widest else []

    def example_states(self, batch: int, capacity: int, dtype: torch.dtype | None) -> list[Tensor]:
        return [state for state, _ in _example_states(self._layers, batch, capacity, dtype)]

    def example_encoded(self, dtype: torch.dtype | None) -> list[Tensor]:
        return [x.to(dtype or x.dtype) for layer in self._crossing for x in (layer.keys, layer.values)]

    def _decode(
        self, ids: Tensor, position: Tensor, mask: Tensor, states: list[Tensor], source: list[Tensor]
    ) -> Outputs:
        given = iter(states)
        layers = [_rebuilt(example, given, position, mask.shape[1]) for example in self._layers]
        cache: Any = cache_utils.DynamicCache()
        cache.layers, cache.layer_class_to_replicate = layers, None
        if source:
            logits, encoded = self._with_encoder(ids, cache, source)
        else:
            places = _places(mask).index_select(1, position + torch.arange(ids.shape[1]))
            # transformers asks whether the mask is longer than a window's keys, and a graph holds for one answer.
            mask = nn.functional.pad(mask, (0, 1)) if self.windows else mask
            optional = {"attention_mask": mask, "position_ids": places, "logits_to_keep": 1}
            if not any(map(_has_keys, self._layers)):
                del optional["attention_mask"]  # Such a model takes it for the new tokens alone.
            with _CountedRanges(ids.shape[1]):
                outputs = self.model(ids, use_cache=True, **{self._name: cache}, **self._accepted(optional))
            logits, encoded = outputs.logits, []
        following: list[Tensor] = []
        for example, layer in zip(self._layers, layers, strict=True):
            following += layer.stored if _has_keys(example) else []
            following += (getattr(layer, kind)[number] for kind, number in _other_slots(example))
        return logits, following, encoded

    def _with_encoder(self, ids: Tensor, cache: Any, source: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        hidden, given = (outputs := self._encoder_outputs(source))[0], source[self._sources :]

        def logits(tokens: Tensor, encoded: Tensor, own: Any) -> Tensor:
            options = {"decoder_input_ids": tokens, "use_cache": True, self._name: own}
            with _CountedRanges(tokens.shape[1]):
                return self._logits_after(outputs, encoded, source, **options)

        made: Any = cache_utils.EncoderDecoderCache(cache_utils.DynamicCache(), cache_utils.DynamicCache())
        logits(ids.new_zeros(hidden.shape[0], 1), hidden, made)
        both: Any = cache_utils.EncoderDecoderCache(cache, cache_utils.DynamicCache())
        for number, (keys, values) in enumerate(zip(given[::2], given[1::2], strict=True)):
            both.cross_attention_cache.layers.append(layer := cache_utils.DynamicLayer())
            layer.keys, layer.values, layer.is_initialized = keys.to(hidden.dtype), values.to(hidden.dtype), True
            both.is_updated[number] = True
        encoded = [x for layer in made.cross_attention_cache.layers for x in (layer.keys, layer.values)]
        return logits(ids, hidden.new_zeros(hidden.shape), both), encoded


def _example_states(
    layers: Sequence[Any], batch: int, capacity: int, dtype: torch.dtype | None
) -> Iterator[tuple[Tensor, int]]:
    """Each with its length axis."""
    for layer in layers:
        _require_known(layer)
        if _has_keys(layer):
            keys, values = layer.keys, layer.values
            yield keys.new_zeros(batch, keys.shape[1], keys.shape[3], capacity, dtype=dtype), 3
            yield values.new_zeros(batch, values.shape[1], capacity, values.shape[3], dtype=dtype), 2
        for kind, number in _other_slots(layer):
            state = getattr(layer, kind)[number]
            if kind == _INDEX_KEYS:
                yield state.new_zeros(batch, capacity, state.shape[2]), 1
            else:
                yield state.new_zeros(batch, *state.shape[1:]), 0


class UncachedStep(Step):
    """Keeps only the tokens, and runs the model on all of them, with a mask over the places that are not yet filled."""

    def __init__(self, model: Any, source: Sequence[Tensor]) -> None:
        super().__init__(model, source)
        if not source and _cache_name(model) in self._takes and not getattr(model.config, "is_decoder", True):
            raise Unsupported("it is no decoder: load it with is_decoder=True")
        with torch.no_grad():
            self._hidden = [self._encoder_outputs(source)[0][:, None]] if source else []
        self.length_axes = [2]

    def example_states(self, batch: int, capacity: int, dtype: torch.dtype | None) -> list[Tensor]:
        return [torch.zeros(batch, 1, capacity, dtype=torch.int64)]

    def example_encoded(self, dtype: torch.dtype | None) -> list[Tensor]:
        return self._hidden

    def _decode(
        self, ids: Tensor, position: Tensor, mask: Tensor, states: list[Tensor], source: list[Tensor]
    ) -> Outputs:
        places = position + torch.arange(ids.shape[1])
        tokens, last = states[0].index_copy(2, places, ids[:, None]), places[-1:]
        mask = mask * (torch.arange(mask.shape[1]) <= last)
        if source:
            outputs, options = self._encoder_outputs(source), {"decoder_input_ids": tokens[:, 0], "use_cache": False}
            logits = self._logits_after(outputs, source[-1][:, 0], source, **options)
            return logits.index_select(1, last), [tokens], [outputs[0][:, None]]
        optional = {"attention_mask": mask, "position_ids": _places(mask), "logits_to_keep": last}
        logits = self.model(tokens[:, 0], use_cache=False, **self._accepted(optional)).logits
        return logits if "logits_to_keep" in self._takes else logits.index_select(1, last), [tokens], []
