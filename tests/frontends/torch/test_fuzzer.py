"""A slice of `make fuzz`, and proof that it sees what it should."""

import faulthandler

import pytest
import torch

from fuzzing.child import Child
from fuzzing.generator import Generator
from fuzzing.inputs import Input
from fuzzing.oracle import check
from fuzzing.program import Program, Statement
from graphkiln.frontends.torch.lowerings import LOWERINGS
from graphkiln.ir import ops

aten = torch.ops.aten


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("first", range(1000, 1060, 20))
def test_random_programs_match_eager(first):
    verdicts = {seed: check(Generator(seed).program()) for seed in range(first, first + 20)}
    assert not {seed: each for seed, each in verdicts.items() if each.is_failure}
    assert sum(each.outcome == "compiled" for each in verdicts.values()) >= 15


def program_of(*expressions, fill="normal"):
    statements = [Statement(f"v{n} = {each}", f"v{n}") for n, each in enumerate(expressions, 1)]
    return Program((Input("x0", torch.float32, (24, 33), fill=fill),), tuple(statements), (statements[-1].result,))


@pytest.mark.parametrize(
    ("op", "wrong", "expression", "fill"),
    [
        (aten.neg.default, lambda _, x: 0 - x, "-x0", "small"),
        (aten.relu.default, lambda _, x: ops.select(x > 0, x, 0), "x0.relu().sum(1)", "special"),
        (aten.exp.default, lambda _, x: ops.elementwise("exp", x) * 1.0001, "x0.exp() @ x0.abs().mT", "normal"),
        (aten.gt.Scalar, lambda _, x, y: x >= y, "(x0.tanh() > 0).cumsum(0)", "small"),
    ],
)
def test_a_small_fault_is_not_taken_for_rounding(monkeypatch, op, wrong, expression, fill):
    assert check(program_of(expression, fill=fill)).outcome == "compiled"
    monkeypatch.setitem(LOWERINGS, op, wrong)
    assert check(program_of(expression, fill=fill)).outcome == "values"


def test_a_read_past_an_input_is_a_crash_that_shrinks_to_a_script(monkeypatch, capsys):
    def past_the_end(context, x, _):
        faulthandler.disable()
        return ops.remap(x, x.shape, lambda i, j: (i + 1, j))

    program, child = program_of("x0 * 2", "x0.flip(0)", "v2 + v1", "v3.sum(1)"), Child()
    with monkeypatch.context() as patch:
        patch.setitem(LOWERINGS, aten.flip.default, past_the_end)
        verdict = child.check(program)
        assert verdict.outcome == "crash"
        script = child.shrunk_script(program, verdict)
    child.end()
    assert '"""\nv2 = x0.flip(0)\n"""' in script and "(2, 2)" in script
    with pytest.raises(SystemExit, match="False"):
        exec(script, {})
    assert capsys.readouterr().out.startswith("compiled")
