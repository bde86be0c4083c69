"""Branches, loops, calls and sizes that data decides."""

from functools import partial

import numpy as np
import pytest
from differential import assert_close, run_natively
from flow_programs import PROGRAMS

from graphkiln.driver import compile_program
from graphkiln.ir.interpreter import interpret
from graphkiln.ir.serial import from_json, to_json
from graphkiln.ir.symbolic import evaluate
from graphkiln.ir.text import to_text
from graphkiln.ir.verifier import verify


def run_with_late_outputs(program, graph, arrays, sizes, host=None):
    if not program.has_late_outputs:
        return run_natively(program, graph, arrays, sizes, host)
    outputs = []

    def allocate(sizes):
        outputs.extend(np.empty([evaluate(n, sizes) for n in each.shape], each.dtype.numpy) for each in graph.outputs)
        return [each.ctypes.data for each in outputs]

    program.bind(sizes).allocating(allocate).run([each.ctypes.data for each in arrays], host)
    return outputs


def arrays_for(length, count):
    x, state = np.random.default_rng(length).standard_normal((2, length), np.float32)
    return [x, np.array(count), state]


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_match_plain_python(name):
    graph, plain = PROGRAMS[name]()
    verify(graph)
    decoded = from_json(to_json(graph))
    assert to_text(decoded) == to_text(graph)
    compiled = [compile_program(graph) for _ in range(2)][1]  # The second comes from the disk cache.
    for length, count in [(5, 0), (1, 1), (0, 2), (37, 5), (8, 4), (5, 3)]:
        reference = arrays_for(length, count)
        expected = plain(reference[0], count, reference[2])
        for run in (partial(interpret, decoded), partial(run_with_late_outputs, compiled, graph)):
            arrays = arrays_for(length, count)
            for ours, theirs in zip(run(arrays, {"n": length}) + arrays, expected + reference, strict=True):
                assert_close(ours, np.asarray(theirs, ours.dtype))
