"""A training step on one rank of a process group."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from graphkiln.diagnostics.checking.verdict import SHARED_BY_RANKS
from graphkiln.runtime.collectives.rounds import Traffic
from graphkiln.training.distributed.piecewise import DistributedPiecewiseStep
from graphkiln.training.distributed.replicas import Replicas
from graphkiln.training.distributed.state import keep_own_parts, sharded_over
from graphkiln.training.distributed.whole_graph import DistributedWholeStep
from graphkiln.training.optimizers.rules import RULES
from graphkiln.training.optimizers.sharding import split_tables
from graphkiln.training.steps.checkpoints import PART
from graphkiln.training.steps.step import TrainStep
from graphkiln.training.steps.whole_graph import WholeStep


class DistributedStep(TrainStep):
    """All ranks make it together, and call it together. Either all of them run one program, or all run in pieces."""

    def __init__(self, group: str, shards: bool, *settings: Any) -> None:
        self._group, self._shards, self._parameter_count = group, shards, -1
        super().__init__(*settings)
        self._part = f"rank {self._replicas.rank} of {self._replicas.ranks}"
        self._reach.has_trained = True  # Other ranks may train what this one's first batch does not reach.
        with self._replicas.round():
            for optimizer in self._optimizers:
                if shards and not isinstance(optimizer, tuple(RULES)):
                    known = ", ".join(kind.__name__ for kind in RULES)
                    raise ValueError(f"shard_optimizer needs one of {known}, not {type(optimizer).__name__}")
            self._replicas.adopt(self._loss_fn)
        if shards:
            sharded_over.update(dict.fromkeys(self._optimizers, self._group))
        keep_own_parts(*self._optimizers)

    def pickled_state(self) -> dict[str, Any]:
        return super().pickled_state() | {"process_group": self._group, "shard_optimizer": self._shards}

    @functools.cached_property
    def _replicas(self) -> Replicas:
        limit = self._context.settings.clip_grad_norm
        settings = {"accumulate": self._accumulation.period, "clip_grad_norm": limit and float(limit)}
        settings |= {"shard_optimizer": self._shards, "strict": self._options.strict}
        settings |= {"skip_nonfinite or grad_scaler": self._context.skips}
        return Replicas(self._group, self._optimizers, settings)

    @property
    def traffic(self) -> Traffic:
        """The collectives of the latest call that succeeded."""
        return self._replicas.traffic

    def _new_whole_step(self) -> WholeStep:
        return DistributedWholeStep(self._replicas, self._context)

    @functools.cached_property
    def _pieces(self) -> DistributedPiecewiseStep:
        return DistributedPiecewiseStep(self._replicas, self._context)

    def _attempt(self, call: Callable[..., Any], *arguments: Any) -> Any:
        if (count := len(self._optimizers.parameters())) != self._parameter_count and arguments:
            with self._replicas.round():  # for modules among the arguments, and a group that has been added
                self._replicas.adopt(self._loss_fn, *arguments)
            self._parameter_count = count
        return super()._attempt(self._in_round, call, *arguments)

    def _in_round(self, call: Callable[..., Any], *arguments: Any) -> Any:
        with self._replicas.round():
            result = call(*arguments)
            if not self._accumulation.calls:
                self._replicas.share_buffers()
            return result

    def _flush(self) -> None:
        self._replicas.require_equal_counts("a flush", self._accumulation.calls)
        super()._flush()

    def whole_state_dict(self) -> dict[str, Any]:
        with self._lock, self._replicas.round():
            state = self.state_dict()
            self._replicas.require_equal_counts("a checkpoint", state["calls"])
            if state["batches"]:
                raise ValueError("The step holds this rank's own batches. Let each rank save its step.state_dict().")
            state.pop(PART, None)
            return state | {"gradients": self._pieces.whole_sums()}

    def verdict(self, args: Sequence[Any], kwargs: dict[str, Any], eager: object) -> Any:
        raise ValueError(f"{SHARED_BY_RANKS} Check a step with no process_group.")

    def _own_part(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(state.get("gradients"), Mapping):
            return state
        gradients, tables = dict(state["gradients"]), split_tables()
        for number, parameter in enumerate(self._optimizers.parameters()):
            table, gradient = tables.get(id(parameter)), gradients.get(number)
            if table and isinstance(gradient, torch.Tensor) and gradient.shape == table.whole:
                gradients[number] = table.own_part(gradient)
        return {**state, "gradients": gradients}
