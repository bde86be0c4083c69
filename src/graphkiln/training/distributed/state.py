"""Divides an optimizer's state among the ranks, and puts it and split tables together again for a checkpoint."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch

from graphkiln.training.distributed.embedding import FIRST_ROW
from graphkiln.training.optimizers.optimizer_list import OptimizerList
from graphkiln.training.optimizers.parameters import parameters_of
from graphkiln.training.optimizers.sharding import Division, in_shards, split_tables
from graphkiln.training.steps.step import TrainStep

OWNER = "graphkiln_part"  # In a parameter group, so that one rank's `state_dict` cannot pass for another's.
sharded_over: weakref.WeakKeyDictionary[torch.optim.Optimizer, str] = weakref.WeakKeyDictionary()


def state_divisions(optimizer: torch.optim.Optimizer) -> dict[int, Division]:
    """By the id of each parameter whose state is divided."""
    tables, group = split_tables(), sharded_over.get(optimizer)
    found = {id(x): tables.get(id(x)) or (in_shards(group, x) if group else None) for x in parameters_of(optimizer)}
    return {key: division for key, division in found.items() if division}


def _keys_with_shape(state: dict[str, Any], shape: tuple[int, ...]) -> list[str]:
    return sorted(key for key, value in state.items() if isinstance(value, torch.Tensor) and value.shape == shape)


def keep_own_parts(*optimizers: torch.optim.Optimizer) -> dict[int, Division]:
    """Cuts whatever state is whole, as it is after loading a checkpoint. Gives the divisions."""
    return {key: division for optimizer in optimizers for key, division in _keep_own_parts(optimizer).items()}


def _keep_own_parts(optimizer: torch.optim.Optimizer) -> dict[int, Division]:
    divisions = state_divisions(optimizer)
    for group in optimizer.param_groups:
        divided = {weight: divisions[id(weight)] for weight in group["params"] if id(weight) in divisions}
        how = "sharded" if optimizer in sharded_over else "split"
        own = next((f"the {how} state of rank {x.rank} of {x.ranks}" for x in divided.values()), "the whole state")
        if (loaded := group.get(OWNER, own)) != own:
            raise ValueError(
                f"The optimizer has loaded {loaded}, but needs {own}. "
                "Save it with graphkiln.whole_state_dict, or let each rank load its own file."
            )
        for parameter, division in divided.items():
            group[OWNER], state = own, optimizer.state.get(parameter, {})
            state.update({key: division.own_part(state[key]) for key in _keys_with_shape(state, division.whole)})
    return divisions


def gathered_state(state: dict[str, Any], division: Division) -> Iterator[tuple[str, torch.Tensor]]:
    for key in _keys_with_shape(state, division.part):
        yield key, division.gathered(state[key])


def whole_state_dict(owner: torch.nn.Module | torch.optim.Optimizer | TrainStep) -> dict[str, Any]:
    """A model's, an optimizer's or a step's `state_dict` as one process would have it. All ranks call it and get it.

    What was divided among the ranks comes in host memory. `load_state_dict` takes the result on any number of ranks.
    """
    if isinstance(owner, torch.nn.Module):
        return _whole_model(owner)
    if isinstance(owner, TrainStep):
        return owner.whole_state_dict()
    if not isinstance(owner, torch.optim.Optimizer):
        raise TypeError(f"whole_state_dict takes a module, an optimizer or a step, not {owner!r}")
    (owner,) = OptimizerList(owner)
    divisions, saved = keep_own_parts(owner), owner.state_dict()
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    for number, parameter in zip(numbers, parameters_of(owner), strict=True):
        if (division := divisions.get(id(parameter))) and (state := saved["state"].get(number)):
            saved["state"][number] = state | {key: value.cpu() for key, value in gathered_state(state, division)}
    for group in saved["param_groups"]:
        group.pop(OWNER, None)
    return saved


def _whole_model(model: torch.nn.Module) -> dict[str, Any]:
    saved, tables = model.state_dict(keep_vars=True), split_tables()
    for key, value in list(saved.items()):
        if division := tables.get(id(value)):
            saved[key] = division.gathered(value).cpu()
            saved.pop(key.removesuffix("weight") + FIRST_ROW, None)
        elif key in saved and isinstance(value, torch.Tensor):
            saved[key] = value.detach()
    return saved
