"""`graphkiln.Generator`: text generation with the arguments and results of transformers' `generate`."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from graphkiln._version import __version__
from graphkiln.compat.pickling import public
from graphkiln.diagnostics.inspectable import Inspectable
from graphkiln.diagnostics.report import Report, report_of
from graphkiln.frontends.errors import ModelError
from graphkiln.frontends.fallbacks import HostOp
from graphkiln.serving.generation.cache import Cache
from graphkiln.serving.generation.programs import Programs
from graphkiln.serving.generation.requests import request_for
from graphkiln.serving.generation.steps import Steps
from graphkiln.serving.kiln.privacy import portable_model
from graphkiln.serving.kiln.reader import KilnFile
from graphkiln.serving.kiln.writer import save_model
from graphkiln.serving.precision import require_known


class Generated(NamedTuple):
    """The result under `return_dict_in_generate=True`."""

    sequences: Any
    past_key_values: Cache


@public
class Generator(Inspectable):
    """A compiled language model that generates tokens. Many threads may call it at once.

    Args:
        model: A transformers model in eval mode, whose weights it snapshots, or the path of a saved generator.
        max_length: The most tokens in a sequence, prompt included. The default is 2,048, or the model's limit if lower.
        precision: "bfloat16", "int8" or "int4" narrows the weights, and keeps the KV cache in bfloat16.
        threads: How many threads each call runs on. None takes the process's default.
    """

    def __init__(
        self, model: Any, max_length: int | None = None, precision: str | None = None, threads: int | None = None
    ) -> None:
        require_known(precision)
        if max_length is not None and (not isinstance(max_length, int) or max_length < 2):
            raise ValueError(f"max_length must be a whole number above 1, not {max_length!r}")
        if isinstance(model, str | os.PathLike):
            try:
                self._open(Steps.saved(file := KilnFile(Path(model)), max_length), file.precision, precision, threads)
            except ModelError as error:
                raise ModelError(f"Cannot open {model}: {error}.") from error.__cause__
        else:
            from graphkiln.frontends.torch.language_models import LanguageModel

            source = LanguageModel(model, max_length, has_narrow_cache=bool(precision))
            self._open(Steps(source.step, source.layout), None, precision, threads)

    def _open(self, steps: Steps, own: str | None, precision: str | None, threads: int | None) -> None:
        if own and precision not in (None, own):
            raise ValueError(f"The file holds {own} weights. Make {precision} ones from the original model.")
        self.precision, self.max_length = precision or own, steps.layout.max_length
        self._programs = Programs(steps.narrowed(precision) if precision and not own else steps, threads)

    @property
    def name(self) -> str:
        """The model's name on the hub, or "" if it did not come from there."""
        return self._programs.layout.name

    def new_cache(self) -> Cache:
        """Pass it to each call as `past_key_values`. A call then skips the start that it shares with the last."""
        return Cache(self._programs)

    def generate(self, inputs: Any = None, /, *, streamer: Any = None, **arguments: Any) -> Any:
        """Gives the prompts followed by their new tokens, as a tensor if the input is one, or else as an array."""
        request = request_for(self._programs, inputs, arguments)
        if streamer:
            streamer.put(request.as_given(request.prompt))
        for tokens in request.run(one_by_one=bool(streamer)):
            if streamer:
                streamer.put(request.as_given(tokens))
        if streamer:
            streamer.end()
        sequences = request.as_given(request.sequences)
        return Generated(sequences, request.cache) if request.settings.return_dict_in_generate else sequences

    def stream(self, inputs: Any = None, /, **arguments: Any) -> Iterator[Any]:
        """Yields each step's new tokens, one for each sequence. It works only on request, so leaving it cancels."""
        request = request_for(self._programs, inputs, arguments)
        return (request.as_given(tokens) for tokens in request.run(one_by_one=True))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.kiln` file, atomically. It opens with `Generator(path)`, which needs no PyTorch."""
        kinds = [kind for kind in itertools.product((1, 2), (False, True)) if self._programs.step(*kind)]
        first, *others = filter(None, (self._programs.steps.traced(batch > 1, is_prompt) for batch, is_prompt in kinds))
        interface = others[-1].interface._replace(metadata=self._programs.layout.metadata())  # It has most free sizes.
        whole = dataclasses.replace(first, interface=interface, fallbacks=functools.partial(tuple, others))
        save_model(portable_model(whole), Path(path), f"graphkiln {__version__}")

    def report(self) -> Report:
        """For the programs of the latest call."""
        bound = list(self._programs.latest.values())
        hosted = (step for program in bound for step in program.host_steps)
        fallbacks = [HostOp(step.name, next(iter(step.sources), None)).fallback for step in hosted]
        return report_of(bound, fallbacks, self._programs.compilations)

    def verdict(self, args: Sequence[Any], kwargs: dict[str, Any], eager: Any) -> Any:
        raise TypeError("check takes no Generator. Compare its greedy tokens with those of the model's own generate.")

    def __reduce__(self) -> Any:
        raise TypeError("A Generator cannot be pickled or copied. Save it, and open the file in the other process.")
