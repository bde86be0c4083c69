"""What Dynamo compiled goes when its owner does."""

import gc
import weakref

import pytest
import torch
from torch._dynamo import eval_frame

import graphkiln
from graphkiln.frontends.torch.backend import compiled_parts
from graphkiln.frontends.torch.capture import eviction
from graphkiln.frontends.torch.tracing.executable import Executable
from graphkiln.training.loss import capture


@pytest.fixture(autouse=True)
def quick_collections():
    gc.freeze()
    yield
    gc.unfreeze()


def test_dropped_steps_leave_nothing_in_dynamo():
    def census_after_a_step():
        model = torch.nn.Linear(2, 2)
        graphkiln.train_step(lambda x: model(x).sum(), torch.optim.SGD(model.parameters(), lr=0.1))(torch.ones(2, 2))
        model = None
        for _ in range(3):  # Each finalizer makes more garbage.
            gc.collect()
        return len(weakref.finalize._registry), len(eval_frame.cached_backends), len(vars(capture))

    first = census_after_a_step()
    assert all(later <= before for later, before in zip(census_after_a_step(), first, strict=True))


@pytest.mark.filterwarnings("ignore:train_step cannot make one")
def test_a_dropped_step_in_pieces_frees_its_programs():
    model = torch.nn.Linear(2, 2)
    step = graphkiln.train_step(lambda x: model(x).sum(), type("Other", (torch.optim.SGD,), {})(model.parameters()))
    gc.collect()
    before = sum(type(value) is Executable for value in gc.get_objects())
    step(torch.ones(2, 2))
    assert graphkiln.explain(step).kernels
    del step
    for _ in range(3):
        gc.collect()
    assert sum(type(value) is Executable for value in gc.get_objects()) <= before


def test_the_programs_of_dropped_functions_are_bounded(monkeypatch):
    monkeypatch.setattr(eviction, "KEPT_WITHOUT_OWNER", 1)

    def compiled_and_program():
        compiled = torch.compile(eval("lambda x: x.sin()"), backend="graphkiln")
        compiled(torch.ones(2))
        return compiled, weakref.ref(compiled_parts(compiled).executables[0])

    kept, programs = compiled_and_program(), []
    for _ in range(3):
        programs.append(compiled_and_program()[1])
        gc.collect()
    assert [program() is not None for program in (kept[1], *programs)] == [True, False, True, True]
