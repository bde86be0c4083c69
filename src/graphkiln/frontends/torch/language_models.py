"""Exports one step of a transformers model, as a pure function of its tokens, its position and its cache.

The cache's tensors are inputs, and their new values are outputs. Values are `[batch, heads, capacity, features]`, and
keys have the last two axes swapped, so that attention streams both as they lie. Nothing here knows any architecture.
"""

import dataclasses
import inspect
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from transformers import cache_utils

from graphkiln.frontends.model import Model
from graphkiln.frontends.step_layout import StepLayout
from graphkiln.frontends.torch.aten.fallbacks import Unsupported
from graphkiln.frontends.torch.export import Snapshots, traced_once

# The sizes that kernels are tuned for. They differ, so that tracing cannot take one for another.
_BATCH, _TOKENS, _CAPACITY, _SOURCE_LENGTH = 8, 120, 320, 48
_USUAL_LENGTH = 2048
_ATTENTION_LAYERS = cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer
_RECURRENT_STATES = "conv_states", "recurrent_states"


class _KeysAndValues(cache_utils.StaticLayer):
    """A layer's cache, written out of place. A sliding window is left to the model's mask."""

    def __init__(self, stored: list[Tensor], position: Tensor, is_sliding: bool) -> None:
        super().__init__(stored[1].shape[2])
        self.stored, self.cumulative_length, self.is_sliding, self.is_initialized = stored, position, is_sliding, True

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        positions = self.cumulative_length + torch.arange(key_states.shape[2])
        self.cumulative_length = self.cumulative_length + key_states.shape[2]
        parts = zip(self.stored, (3, 2), (key_states.mT, value_states), strict=True)
        keys, values = self.stored = [old.index_copy(axis, positions, new.to(old.dtype)) for old, axis, new in parts]
        self.keys, self.values = keys.mT.to(key_states.dtype), values.to(value_states.dtype)
        return self.keys, self.values


class _Hybrid(cache_utils.LinearAttentionLayer, _KeysAndValues):  # type: ignore[misc, override]
    get_seq_length, get_max_length = _KeysAndValues.get_seq_length, _KeysAndValues.get_max_length


def _has_keys(layer: Any) -> bool:
    return isinstance(layer, cache_utils.CacheLayerMixin) and layer.is_initialized


def _recurrent_slots(layer: Any) -> list[tuple[str, int]]:
    kinds = _RECURRENT_STATES if isinstance(layer, cache_utils.LinearAttentionLayer) else ()
    return [(kind, number) for kind in kinds for number, x in getattr(layer, kind).items() if x is not None]


def _require_known(layer: Any) -> None:
    allowed = {*_ATTENTION_LAYERS, cache_utils.LinearAttentionLayer}
    own = [
        kind for kind in type(layer).__mro__ if kind not in allowed and {"update", "update_conv_state"} & {*vars(kind)}
    ]
    if any(not inspect.isabstract(kind) for kind in own) or (_has_keys(layer) and layer.keys.dim() != 4):
        raise Unsupported(f"the model's cache has a {type(layer).__name__}, which Generator cannot keep")


def _rebuilt(example: Any, given: Iterator[Tensor], position: Tensor) -> Any:
    """A layer like the example, on the given tensors."""
    slots = _recurrent_slots(example)
    if not slots and not _has_keys(example):
        return example
    layer: Any = object.__new__(type(example) if not _has_keys(example) else _Hybrid if slots else _KeysAndValues)
    if slots:
        vars(layer).update({name: dict(x) if isinstance(x, dict) else x for name, x in vars(example).items()})
        layer.cumulative_length_linear = position.clone()
    if _has_keys(example):
        _KeysAndValues.__init__(layer, [next(given), next(given)], position, example.is_sliding)
    for kind, number in slots:
        getattr(layer, kind)[number] = next(given).clone()
    return layer


def _tie_sizes(ids: Tensor, mask: Tensor, states: Sequence[tuple[Tensor, int]], source: Sequence[Tensor]) -> None:
    """Tracing gives every free size a symbol of its own, until it is told which are equal."""
    pairs = [(x.shape[0], ids.shape[0]) for x in (mask, *source)]
    pairs += [(state.shape[0], ids.shape[0]) for state, _ in states]
    pairs += [(state.shape[axis], mask.shape[1]) for state, axis in states if axis]
    if source and not source[0].is_floating_point():
        pairs += [(x.shape[1 + (x.ndim == 4)], source[0].shape[1]) for x in source[1:]]
    if not all(size == other for size, other in pairs):
        raise ValueError("the sizes of the step's inputs disagree")


class _Step(nn.Module):
    def __init__(self, model: Any, example: Any) -> None:
        super().__init__()
        self.model, self._has_encoder = model, bool(model.config.is_encoder_decoder)
        self.layers = (example.self_attention_cache if self._has_encoder else example).layers
        self.length_axes = [axis for _, axis in _example_states(self.layers, 1, 1, None)]
        self._takes = set(inspect.signature(model.forward).parameters)

    def forward(
        self, ids: Tensor, position: Tensor, mask: Tensor, states: list[Tensor], source: list[Tensor]
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """`source` holds an encoder's input, perhaps its mask, and the keys and values that come from them."""
        _tie_sizes(ids, mask, list(zip(states, self.length_axes, strict=True)), source)
        given = iter(states)
        layers = [_rebuilt(example, given, position) for example in self.layers]
        cache: Any = cache_utils.DynamicCache()
        cache.layers, cache.layer_class_to_replicate = layers, None
        if self._has_encoder:
            logits, encoded = self._with_encoder(ids, cache, source)
        else:
            places = (mask.cumsum(1) - 1).clamp(min=0).index_select(1, position + torch.arange(ids.shape[1]))
            optional = {"attention_mask": mask, "position_ids": places, "logits_to_keep": 1}
            if not any(map(_has_keys, self.layers)):
                del optional["attention_mask"]  # Such a model takes it for the new tokens alone.
            options = {name: value for name, value in optional.items() if name in self._takes}
            logits, encoded = self.model(ids, **{_cache_name(self.model): cache}, use_cache=True, **options).logits, []
        following: list[Tensor] = []
        for example, layer in zip(self.layers, layers, strict=True):
            following += layer.stored if _has_keys(example) else []
            following += (getattr(layer, kind)[number] for kind, number in _recurrent_slots(example))
        return logits[:, -1].float(), following, encoded

    def _with_encoder(self, ids: Tensor, cache: Any, source: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        inputs, *rest = source
        options: dict[str, Any] = {"attention_mask": rest.pop(0)} if not inputs.is_floating_point() else {}
        hidden = self.model.get_encoder()(inputs, **options)[0]
        made: Any = cache_utils.EncoderDecoderCache(cache_utils.DynamicCache(), cache_utils.DynamicCache())
        first, name = ids.new_zeros(hidden.shape[0], 1), _cache_name(self.model)
        self.model(decoder_input_ids=first, encoder_outputs=(hidden,), use_cache=True, **{name: made})
        encoded = [x for layer in made.cross_attention_cache.layers for x in (layer.keys, layer.values)]
        both: Any = cache_utils.EncoderDecoderCache(cache, cache_utils.DynamicCache())
        for number, (keys, values) in enumerate(zip(rest[::2], rest[1::2], strict=True)):
            both.cross_attention_cache.layers.append(layer := cache_utils.DynamicLayer())
            layer.keys, layer.values, layer.is_initialized = keys.to(hidden.dtype), values.to(hidden.dtype), True
            both.is_updated[number] = True
        options |= {"encoder_outputs": (hidden.new_zeros(hidden.shape),), name: both}
        logits = self.model(decoder_input_ids=ids, use_cache=True, **options).logits
        return logits, [x.to(rest[0].dtype) for x in encoded]


def _cache_name(model: Any) -> str:
    """The argument that takes the cache, which differs between models and between releases of transformers."""
    takes = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "cache_params") if name in takes), "past_key_values")


def _example_source(model: Any, batch: int) -> list[Tensor]:
    if not model.config.is_encoder_decoder:
        return []
    if model.main_input_name == "input_ids":
        return [torch.ones(batch, _SOURCE_LENGTH, dtype=torch.int64) for _ in range(2)]
    if not hasattr(model.config, "num_mel_bins"):
        raise Unsupported(f"Generator takes tokens or Whisper's features, not {model.main_input_name}")
    return [torch.zeros(batch, model.config.num_mel_bins, 2 * model.config.max_source_positions, dtype=model.dtype)]


def _eager(model: Any, ids: Tensor, source: Sequence[Tensor], use_cache: bool) -> Any:
    with torch.no_grad():
        if source:
            return model(*source, decoder_input_ids=ids, use_cache=use_cache)
        return model(ids, use_cache=use_cache)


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
        for kind, number in _recurrent_slots(layer):
            state = getattr(layer, kind)[number]
            yield state.new_zeros(batch, *state.shape[1:]), 0


def _require_generative(model: Any) -> None:
    if not hasattr(model, "generation_config") or not model.can_generate():
        raise TypeError(f"Generator takes a transformers model that can generate, not a {type(model).__name__}")
    if model.training or model.device.type != "cpu":
        raise ValueError("Generator takes a model on the CPU and in eval mode. Call model.cpu().eval() first.")


def _length_limit(config: Any) -> int | None:
    names = "max_target_positions", "max_position_embeddings"
    limits = (getattr(config.get_text_config(decoder=True), name, None) for name in names)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


class LanguageModel:
    """Traces a step for one sequence or several, and for one token or several, as each is first needed.

    All four graphs share the snapshot of the weights that the first one takes.
    """

    def __init__(self, model: Any, max_length: int | None, has_narrow_cache: bool) -> None:
        _require_generative(model)
        self._model, self._snapshots, source = model, Snapshots(), _example_source(model, 1)
        outputs = _eager(model, torch.ones(1, 2, dtype=torch.int64), source, True)
        self._cache: Any = outputs.get(_cache_name(model), outputs.get("past_key_values"))
        if type(self._cache) not in (cache_utils.DynamicCache, cache_utils.EncoderDecoderCache):
            raise Unsupported(f"the model's cache is a {type(self._cache).__name__}, which Generator cannot keep")
        self._step, self._dtype = _Step(model, self._cache), torch.bfloat16 if has_narrow_cache else None
        max_length = max_length or min(_length_limit(model.config) or _USUAL_LENGTH, _USUAL_LENGTH)
        settings = json.loads(model.generation_config.to_json_string(use_diff=True))
        name = "" if os.path.exists(model.name_or_path) else model.name_or_path  # A saved file holds no local path.
        self.layout = StepLayout(self._step.length_axes, len(source), max_length, settings, name)
        if not self._follows_eager([1] * 4):
            raise Unsupported("the model gives other logits with a cache of a fixed capacity, as Generator keeps it")
        self._takes_prompts = self._follows_eager([3, 1, 3])

    def _inputs(self, batch: int, tokens: int, capacity: int, dtype: torch.dtype | None) -> tuple[Any, ...]:
        source = _example_source(self._model, batch)
        for layer in self._cache.cross_attention_cache.layers if source else ():
            source += (x.to(dtype or x.dtype).expand(batch, -1, -1, -1) for x in (layer.keys, layer.values))
        ids, mask = (torch.ones(batch, length, dtype=torch.int64) for length in (tokens, capacity))
        states = [state for state, _ in _example_states(self._step.layers, batch, capacity, dtype)]
        return ids, torch.tensor(0), mask, states, source

    def _follows_eager(self, counts: Sequence[int]) -> bool:
        """Whether steps of so many tokens give the logits of one call with no cache. Each model keeps its own."""
        ids = torch.arange(3, 3 + sum(counts))[None]
        _, position, mask, states, source = self._inputs(1, 1, ids.shape[1] + 2, None)
        expected = _eager(self._model, ids, source[: self.layout.sources], False).logits.float()
        for part in ids.split(counts, 1):
            try:
                with torch.no_grad():
                    logits, states, _ = self._step(part, position, mask, states, source)
            except Exception as error:
                if max(counts) > 1:
                    return False
                raise Unsupported(f"the model fails with a cache of a fixed capacity: {error!r}") from error
            wanted = expected[:, (position := position + part.shape[1]) - 1].nan_to_num(neginf=0)
            tolerance = 1e-3 if self._model.dtype is torch.float32 else 1e-1
            if not (logits.nan_to_num(neginf=0) - wanted).norm() <= tolerance * wanted.norm():
                return False
        return True

    def step(self, is_batched: bool, is_prompt: bool) -> Model | None:
        """None if the model's code cannot take a symbolic number of tokens."""
        if is_prompt and not self._takes_prompts:
            return None
        capacity = max(min(_CAPACITY, self.layout.max_length), 4)
        tokens = min(_TOKENS, capacity // 2) if is_prompt else 1
        inputs = self._inputs(_BATCH if is_batched else 1, tokens, capacity, self._dtype)

        def free(length_axis: int) -> dict[int, Any]:
            return dict.fromkeys([0] * is_batched + [length_axis] * bool(length_axis), Dim.DYNAMIC)

        source = [free(0 if self.layout.sources == 1 else 1 + (x.ndim == 4)) for x in inputs[-1]]
        sizes = free(int(is_prompt)), None, free(1), list(map(free, self.layout.length_axes)), source
        try:
            found = traced_once(self._step, inputs, sizes, self._snapshots)
        except Exception as error:
            if is_prompt:
                return None
            raise Unsupported(f"torch.export cannot trace the model's step: {error!r}") from error
        return dataclasses.replace(found, interface=found.interface._replace(metadata=self.layout.metadata()))
