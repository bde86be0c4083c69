"""Every op's definition, and the functions that build nodes. Importing this package fills `graph.OPS`."""

from graphkiln.ir.graph import broadcast, broadcast_shapes, constant, elementwise, reshape
from graphkiln.ir.ops import quantized  # noqa: F401
from graphkiln.ir.ops.collectives import Group
from graphkiln.ir.ops.effects import Effects, update_state
from graphkiln.ir.ops.maps import bitcast, cast, recompute, select
from graphkiln.ir.ops.reductions import bucket, contract, reduce, scan, scatter_reduce
from graphkiln.ir.ops.regions import composite, item
from graphkiln.ir.ops.sources import iota, literal, parameter, random_bits, size_value
from graphkiln.ir.ops.views import concat, gather, inverse_order, narrow, pad, place, remap, transpose

__all__ = [
    "Effects", "Group", "bitcast", "broadcast", "broadcast_shapes", "bucket", "cast", "composite", "concat", "constant",
    "contract", "elementwise", "gather", "inverse_order", "iota", "item", "literal", "narrow", "pad", "parameter",
    "place", "random_bits", "recompute", "reduce", "remap", "reshape", "scan", "scatter_reduce", "select",
    "size_value", "transpose", "update_state",
]  # fmt: skip
