"""Whisper's conventions for one window of 30 seconds: the tokens that start a transcript, and how one is returned."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from graphkiln.frontends.errors import InputError
from graphkiln.ir.interpreter import Array
from graphkiln.serving.generation.settings import Settings


def _looked_up(table: Mapping[str, int], name: str, key: str) -> int:
    if (found := table.get(key, table.get(f"<|{key.lower()}|>"))) is None:
        choices = ", ".join(choice.strip("<|>") for choice in table) or "nothing, for this model"
        raise InputError(f"{name} cannot be {key!r}. It can be {choices}.")
    return found


def prompt_for(
    config: Mapping[str, Any],
    batch: int,
    vocabulary: int,
    detect: Callable[[Settings], Array],
    language: str | Sequence[str] | None,
    task: str | None,
) -> Array:
    """`detect` gives the token that follows the start under some settings. Languages are codes, such as "en"."""
    language, task, start = (
        language or config.get("language"),
        task or config.get("task"),
        config["decoder_start_token_id"],
    )
    codes, tasks = config.get("lang_to_id", {}), config.get("task_to_id", {})
    forced = {} if language or task else dict(config.get("forced_decoder_ids") or ())
    columns = [start, *(forced[place] for place in sorted(forced))]
    if language:
        names = [language] if isinstance(language, str) else language
        columns.append([_looked_up(codes, "language", name) for name in names])
    elif codes and forced.get(1) is None:
        others = np.setdiff1d(np.arange(vocabulary), list(codes.values()))
        columns[1:2] = [detect(Settings(max_new_tokens=1, decoder_start_token_id=start, suppress_tokens=list(others)))]
    columns += [_looked_up(tasks, "task", task or "transcribe")] if task or (language and tasks) else []
    if (plain := config.get("no_timestamps_token_id")) is not None and not np.array_equal(columns[-1], plain):
        columns.append(plain)
    return np.stack([np.broadcast_to(column, batch) for column in columns if column is not None], 1).astype(np.int64)


def transcripts(tokens: Array, settings: Settings) -> Array:
    """Without their stop tokens, and padded to the longest."""
    has_ended = np.isin(tokens, settings.stop_tokens).cumsum(1) > 0
    return np.where(has_ended, settings.padding, tokens)[:, : (~has_ended).sum(1).max()]
