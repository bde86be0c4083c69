"""The pipeline."""

from graphkiln.ir import Graph
from graphkiln.ir.verifier import verify
from graphkiln.runtime.program import Program


def compile_program(graph: Graph) -> Program:
    verify(graph)
    return Program(graph)
