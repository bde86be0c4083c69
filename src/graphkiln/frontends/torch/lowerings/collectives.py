"""PyTorch's functional collectives, into which Dynamo also turns calls such as `dist.all_reduce`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from graphkiln.compat.operators import functional_collectives
from graphkiln.frontends.torch.aten.fallbacks import Unsupported
from graphkiln.frontends.torch.lowerings.registry import LOWERINGS, Context, Lowering, node_of, register_in
from graphkiln.ir import Node, ops
from graphkiln.ir.ops.collectives import COLLECTIVES, COMBINERS
from graphkiln.ir.ops.regions import ITEM
from graphkiln.ir.ops.views import view_chain
from graphkiln.ir.symbolic import Size
from graphkiln.runtime.collectives.transfers import group_named


def _lowers(*names: str) -> Callable[[Lowering], Lowering]:
    packets = (getattr(functional_collectives, name, None) for name in names)
    return register_in(LOWERINGS, [packet.default for packet in packets if packet])


def group_of(context: Context, group: Any) -> ops.Group:
    name = group if isinstance(group, str) else group.group_name
    return ops.Group(context.effects, name, dist.get_world_size(group_named(name)))


def _combiner(name: Any) -> str:
    if name not in COMBINERS:
        raise Unsupported(f"a collective combines by {name}")
    return str(name)


@_lowers("all_reduce")
def _all_reduce(context: Context, x: Node, combiner: str, group: Any) -> Node:
    return group_of(context, group).all_reduce(x, _combiner(combiner))


@_lowers("all_gather_into_tensor")
def _all_gather(context: Context, x: Node, ranks: int, group: Any) -> Node:
    shape = x.shape or (1,)
    return ops.reshape(group_of(context, group).all_gather(x), (ranks * shape[0], *shape[1:]))


@_lowers("reduce_scatter_tensor")
def _reduce_scatter(context: Context, x: Node, combiner: str, ranks: int, group: Any) -> Node:
    if isinstance(x.shape[0], int) and x.shape[0] % ranks:
        raise Unsupported(f"{x.shape[0]} rows do not divide among {ranks} ranks")
    pieces = ops.reshape(x, (ranks, x.shape[0] // ranks, *x.shape[1:]))
    return group_of(context, group).reduce_scatter(pieces, _combiner(combiner))


@_lowers("broadcast")
def _broadcast(context: Context, x: Node, source: int, group: Any) -> Node:
    return group_of(context, group).broadcast(x, source)


@_lowers("all_to_all_single")
def _all_to_all(context: Context, x: Node, received: Sequence[Size], sent: Sequence[Size], group: Any) -> Node:
    counts = ops.concat([ops.reshape(node_of(count), (1,)) for count in (*sent, *received)], 0)
    return group_of(context, group).all_to_all(x, ops.reshape(counts, (2, len(sent))), context.shape[0])


def _for_each(lowering: Callable[..., Node]) -> Callable[..., list[Node]]:
    """Fusion puts them together again."""
    return lambda context, tensors, *rest: [lowering(context, tensor, *rest) for tensor in tensors]


_lowers("all_reduce_coalesced")(_for_each(_all_reduce))
_lowers("all_gather_into_tensor_coalesced")(_for_each(_all_gather))
_lowers("reduce_scatter_tensor_coalesced")(_for_each(_reduce_scatter))


@_lowers("wait_tensor")
def _wait(context: Context, x: Node) -> Node:
    """The compiler places the wait itself."""
    source = view_chain(x)[-1]
    if source.op is not ITEM or source.inputs[0].op not in COLLECTIVES:
        raise Unsupported("a graph waits for a collective that it has not started")
    return x


@_lowers(
    "all_reduce_", "all_reduce_coalesced_", "broadcast_", "all_gather_into_tensor_out", "reduce_scatter_tensor_out",
    "isend", "irecv", "batch_p2p_ops",
)  # fmt: skip
def _refused(context: Context, *args: Any, **kwargs: Any) -> None:
    """As a host op, it would still be at work on a copy when the program went on."""
    raise Unsupported("a graph sends, receives, or starts a collective in place")
