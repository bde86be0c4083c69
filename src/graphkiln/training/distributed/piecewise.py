"""The all-reduce of gradients for a step that has fallen back to graph breaks."""

from typing import Any

import torch

from graphkiln.compat.tensors import sparse_indices
from graphkiln.runtime.collectives import rounds
from graphkiln.training.distributed.replicas import Replicas, Trained
from graphkiln.training.distributed.state import gathered_state, keep_own_parts
from graphkiln.training.optimizers.parameters import parameters_of
from graphkiln.training.optimizers.sharding import split_tables
from graphkiln.training.steps.context import StepContext
from graphkiln.training.steps.piecewise import PiecewiseStep


class DistributedPiecewiseStep(PiecewiseStep):
    def __init__(self, replicas: Replicas, context: StepContext) -> None:
        super().__init__(context)
        self._replicas = replicas

    def whole_sums(self) -> dict[int, torch.Tensor]:
        """The accumulated gradients as one process would have them, by their parameters' numbers."""
        with self._sums_in_grad() as parameters:
            self._exchange(parameters)
            sums = {}
            for number, parameter in enumerate(parameters):
                if parameter.grad is not None:
                    table = self._tables.get(id(parameter))
                    sums[number] = table.gathered(parameter.grad).cpu() if table else parameter.grad
            return sums

    def _commit(self) -> None:
        super()._commit()
        rounds.round_on(self._replicas.group).vote()

    def _joint_loss(self, losses: list[torch.Tensor]) -> torch.Tensor:
        share: torch.Tensor = super()._joint_loss(losses) / self._replicas.ranks
        self._replicas.add_up([share])
        return share

    def _exchange(self, parameters: list[Any]) -> None:
        self._divisions, self._tables = keep_own_parts(*self._optimizers), split_tables()
        own = [Trained(n, weight.grad.is_sparse) for n, weight in enumerate(parameters) if weight.grad is not None]
        dense, touched = [], {}
        for number, is_sparse in self._replicas.agree(own)[0]:
            parameter = parameters[number]
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            if id(parameter) not in self._tables:
                if is_sparse:  # Not every backend adds sparse tensors.
                    touched[parameter] = sparse_indices(gradient.to_sparse(1))[0].bincount(minlength=len(parameter))
                dense.append(gradient := gradient.to_dense().div_(self._replicas.ranks))
            parameter.grad = gradient
        self._replicas.add_up([*dense, *touched.values()])
        for parameter, counts in touched.items():
            rows, total = counts.nonzero().T, parameter.grad
            parameter.grad = torch.sparse_coo_tensor(rows, total[rows[0]], total.shape, check_invariants=False)

    def _are_finite(self, trained: list[Any]) -> bool:
        overflows = torch.tensor(
            [float(not super()._are_finite(trained))], device=self._optimizers.parameters()[0].device
        )
        self._replicas.add_up([overflows])  # Each rank has its own part of a split table.
        return not overflows

    def _norm(self, trained: list[Any]) -> torch.Tensor:
        own = [weight.grad for weight in trained if id(weight) in self._tables]
        norms = [torch.nn.utils.get_total_norm([weight.grad for weight in trained if id(weight) not in self._tables])]
        if own:
            squares = torch.nn.utils.get_total_norm(own).double().square().flatten()
            self._replicas.add_up([squares])
            norms.append(squares.sqrt())
        return torch.nn.utils.get_total_norm(norms)

    def _step_optimizer(self, **closure: Any) -> None:
        """PyTorch's optimizer needs sharded state whole, for as long as its step takes."""
        for optimizer in self._optimizers:
            for weight in parameters_of(optimizer):
                shard = None if id(weight) in self._tables else self._divisions.get(id(weight))
                if shard and weight.grad is not None:
                    state = optimizer.state.get(weight, {})
                    state.update({key: torch.empty_like(weight).copy_(x) for key, x in gathered_state(state, shard)})
        super()._step_optimizer(**closure)
        keep_own_parts(*self._optimizers)
