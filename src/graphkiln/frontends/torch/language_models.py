"""Chooses the kind of step that suits a transformers model, and exports it."""

import copy
import dataclasses
import json
import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from graphkiln.compat import pytrees
from graphkiln.compat.symbolic_shapes import failed_exports_unprinted
from graphkiln.frontends.model import Model
from graphkiln.frontends.signature import Signature
from graphkiln.frontends.step_layout import StepLayout
from graphkiln.frontends.torch.aten.fallbacks import Unsupported
from graphkiln.frontends.torch.export import Snapshots, traced_once
from graphkiln.frontends.torch.generation_steps import CachedStep, Step, UncachedStep

# The sizes that kernels are tuned for. They differ, so that tracing cannot take one for another.
_BATCH, _TOKENS, _CAPACITY, _SOURCE_LENGTH = 8, 120, 320, 48
_USUAL_LENGTH = 2048


def _example_source(model: Any, batch: int) -> list[Tensor]:
    if not model.config.is_encoder_decoder:
        return []
    if model.main_input_name == "input_ids":
        return [torch.ones(batch, _SOURCE_LENGTH, dtype=torch.int64) for _ in range(2)]
    if not all(hasattr(model.config, name) for name in ("num_mel_bins", "max_source_positions")):
        raise Unsupported(
            f"Generator takes tokens or Whisper's features of fixed length, not other {model.main_input_name}"
        )
    return [torch.zeros(batch, model.config.num_mel_bins, 2 * model.config.max_source_positions, dtype=model.dtype)]


def _require_generative(model: Any) -> None:
    if not hasattr(model, "generation_config") or not model.can_generate():
        raise TypeError(f"Generator takes a transformers model that can generate, not a {type(model).__name__}")
    if model.training:
        raise ValueError("Generator takes a model in eval mode. Call model.eval() first.")


def _on_cpu(model: Any) -> Any:
    """The graph suits every device, and is traced on the CPU. A copy takes no more of a GPU's memory."""
    if all(tensor.is_cpu for tensor in (*model.parameters(), *model.buffers())):
        return model
    moved: dict[int, Any] = {id(x): nn.Parameter(x.detach().cpu(), x.requires_grad) for x in model.parameters()}
    return copy.deepcopy(model, moved | {id(buffer): buffer.cpu() for buffer in model.buffers()})


def _length_limit(config: Any) -> int | None:
    names = "max_target_positions", "max_position_embeddings"
    limits = (getattr(config.get_text_config(decoder=True), name, None) for name in names)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, Unsupported) else f"it raises {error!r:.300}"


class LanguageModel:
    """Traces a step for one sequence or several, and for one token or several, as each is first needed.

    All four graphs share the snapshot of the weights that the first one takes.
    """

    def __init__(self, model: Any, max_length: int | None, has_narrow_cache: bool) -> None:
        _require_generative(model)
        model = _on_cpu(model)
        self._model, self._snapshots, self._dtype = model, Snapshots(), torch.bfloat16 if has_narrow_cache else None
        max_length = max_length or min(_length_limit(model.config) or _USUAL_LENGTH, _USUAL_LENGTH)
        settings = json.loads(model.generation_config.to_json_string(use_diff=True))
        name = "" if os.path.exists(model.name_or_path) else model.name_or_path  # A saved file holds no local path.
        self.layout = StepLayout([], len(source := _example_source(model, 1)), max_length, settings, name, [])
        with suppress(Exception):  # Keeping all of a sliding window's keys gives the same tokens.
            if (sliding := CachedStep(model, source, widest=max_length // 2)).windows:
                self._adopt(sliding)
                return
        try:
            self._adopt(CachedStep(model, source))
        except Exception as error:
            problem = f"Generator cannot keep the model's cache, since {_cause(error)}."
            try:
                self._adopt(UncachedStep(model, source))
            except Exception as second:
                raise Unsupported(f"{problem} Without a cache, {_cause(second)}.") from error
            warnings.warn(f"{problem} Each token runs the whole sequence again.", stacklevel=3)

    def _adopt(self, step: Step) -> None:
        self._step, self.layout = step, self.layout._replace(length_axes=step.length_axes, windows=list(step.windows))
        self._graphs: dict[tuple[bool, bool], Model] = {}
        self._graph(False, False)
        for tokens in (1, 2) if step.windows else ():  # Both graphs must also hold while no key has been dropped.
            inputs = pytrees.tree_leaves(self._inputs(1, tokens, 64, None, dropped=0))
            Signature(self._graph(False, tokens > 1), ()).sizes_for([tuple(tensor.shape) for tensor in inputs])

    def _inputs(
        self, batch: int, tokens: int, capacity: int, dtype: torch.dtype | None, dropped: int
    ) -> tuple[Any, ...]:
        source = _example_source(self._model, batch)
        source += (encoded.expand(batch, -1, -1, -1) for encoded in self._step.example_encoded(dtype))
        ids, mask = (torch.ones(batch, length, dtype=torch.int64) for length in (tokens, capacity))
        states, mask[:, :dropped] = self._step.example_states(batch, capacity, dtype), 0
        for number in (number for number, window in enumerate(self.layout.windows) if window):
            states[number] = states[number].narrow(self.layout.length_axes[number], dropped, capacity - dropped)
        return ids, torch.tensor(dropped), mask, states, source

    @torch.no_grad()
    def _require_eagers_logits(self, counts: Sequence[int]) -> None:
        """Steps of so many tokens must give the logits of calls with no cache. Each model keeps its own."""
        ids, padding = torch.arange(3, 3 + sum(counts))[None], 2 * bool(self.layout.windows)
        _, position, mask, states, source = self._inputs(1, 1, padding + ids.shape[1] + 2, None, padding)
        for part in ids.split(counts, 1):
            logits, states, _ = self._step(part, position, mask, states, source)
            so_far = ids[:, : (position := position + part.shape[1]) - padding]
            wanted = self._step.eager_outputs(so_far, source, False).logits[:, -1].float().nan_to_num(neginf=0)
            tolerance = 1e-3 if self._model.dtype is torch.float32 else 1e-1
            if not (logits.nan_to_num(neginf=0) - wanted).norm() <= tolerance * wanted.norm():
                raise Unsupported("it gives other logits at a fixed capacity")

    def step(self, is_batched: bool, is_prompt: bool) -> Model | None:
        """None if the model's code cannot take a symbolic number of tokens."""
        try:
            return self._graph(is_batched, is_prompt)
        except Exception as error:
            if is_prompt:
                return None
            raise Unsupported(f"torch.export cannot trace the model's step for a batch: {error!r}") from error

    def _graph(self, is_batched: bool, is_prompt: bool) -> Model:
        if (is_batched, is_prompt) not in self._graphs:
            if not is_batched or is_prompt:
                self._require_eagers_logits([3, 1, 3] if is_prompt else [1] * 4)
            self._graphs[is_batched, is_prompt] = self._traced(is_batched, is_prompt)
        return self._graphs[is_batched, is_prompt]

    def _traced(self, is_batched: bool, is_prompt: bool) -> Model:
        capacity = max(min(_CAPACITY, self.layout.max_length), 4)
        tokens = min(_TOKENS, capacity // 2) if is_prompt else 1
        inputs = self._inputs(
            _BATCH if is_batched else 1, tokens, capacity, self._dtype, int(bool(self.layout.windows))
        )

        def free(length_axis: int) -> dict[int, Any]:
            return dict.fromkeys([0] * is_batched + [length_axis] * bool(length_axis), Dim.DYNAMIC)

        source = [free(0 if self.layout.sources == 1 else 1 + (x.ndim == 4)) for x in inputs[-1]]
        sizes = free(int(is_prompt)), None, free(1), list(map(free, self.layout.length_axes)), source
        with failed_exports_unprinted():  # Another kind of step may serve.
            found = traced_once(self._step, inputs, sizes, self._snapshots)
        if found.states:
            raise Unsupported(f"it changes its {found.interface.inputs[-1].name}")
        return dataclasses.replace(found, interface=found.interface._replace(metadata=self.layout.metadata()))
