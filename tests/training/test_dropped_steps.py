"""The code of a step in pieces goes with the last step that uses it."""

import gc
import weakref

import pytest
import torch
from twins import Twins, batch, classify

from graphkiln.frontends.torch.backend import compiled_parts

pytestmark = pytest.mark.filterwarnings("ignore:train_step")


def broken(model, x, y):
    x = model[0](x)
    torch._dynamo.graph_break()
    return classify(model[2], x, y)


def trained(**options):
    twins = Twins(strict=False, **options)
    twins.train(1)
    return twins


def programs_of(twins):
    return [weakref.ref(executable) for executable in twins.step._pieces.compiled_loss.parts().executables]


def living(programs):
    for _ in range(3):  # Each finalizer makes more garbage.
        gc.collect()
    return sum(program() is not None for program in programs)


def test_pieces_live_as_long_as_any_step_that_uses_them():
    first, second = trained(loss=broken), trained(loss=broken)
    programs = programs_of(first)
    del first
    assert living(programs) == len(programs) == 4
    second.train(1)
    assert programs_of(second) == programs
    del second
    assert living(programs) == 0
    trained(loss=broken)


def test_what_the_user_has_compiled_stays():
    twins, compiled = trained(loss=broken), torch.compile(broken, backend="graphkiln")
    model, inputs = twins.model, batch()
    compiled(model, *inputs)
    programs = list(map(weakref.ref, compiled_parts(compiled).executables))
    del twins
    assert living(programs) == 2
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(model, *inputs)
