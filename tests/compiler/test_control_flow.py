"""Branches, loops, calls and sizes that data decides."""

import numpy as np
import pytest
from differential import assert_close
from flow_programs import PROGRAMS

from graphkiln.ir.interpreter import interpret
from graphkiln.ir.serial import from_json, to_json
from graphkiln.ir.text import to_text
from graphkiln.ir.verifier import verify


def arrays_for(length, count):
    x, state = np.random.default_rng(length).standard_normal((2, length), np.float32)
    return [x, np.array(count), state]


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_match_plain_python(name):
    graph, plain = PROGRAMS[name]()
    verify(graph)
    decoded = from_json(to_json(graph))
    assert to_text(decoded) == to_text(graph)
    for length, count in [(5, 0), (1, 1), (0, 2), (37, 5), (8, 4), (5, 3)]:
        reference = arrays_for(length, count)
        expected = plain(reference[0], count, reference[2])
        for run in (lambda *given: interpret(decoded, *given),):
            arrays = arrays_for(length, count)
            for ours, theirs in zip(run(arrays, {"n": length}) + arrays, expected + reference, strict=True):
                assert_close(ours, np.asarray(theirs, ours.dtype))
