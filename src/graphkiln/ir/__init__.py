"""The intermediate representation (IR): a typed dataflow graph in SSA form, which every stage reads and writes."""

from graphkiln.ir import ops
from graphkiln.ir.builder import Builder
from graphkiln.ir.dtypes import DType
from graphkiln.ir.graph import Graph, GraphError, Kind, Node, located
from graphkiln.ir.types import Ref, Tensor

__all__ = ["Builder", "DType", "Graph", "GraphError", "Kind", "Node", "Ref", "Tensor", "located", "ops"]
