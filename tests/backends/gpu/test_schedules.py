"""Every schedule of a kernel gives the same result, and the autotuner picks among them."""

import itertools
import random

import pytest
import torch
from differential import check, tensor

from graphkiln.backends.gpu import autotuner, target
from graphkiln.backends.gpu.codegen.kernel import Schedule
from graphkiln.backends.gpu.executor.trials import Trial
from graphkiln.ir import DType, ops
from graphkiln.ir.library.activations import relu, softmax
from graphkiln.ir.symbolic import symbol

pytestmark = pytest.mark.usefixtures("gpu_pipeline")


@pytest.fixture
def use(monkeypatch, tmp_path):
    """Makes the schedule that a function picks the only one."""
    folders, stock = itertools.count(), target.schedules_for

    def patch(pick):
        monkeypatch.setenv("GRAPHKILN_CACHE_DIR", str(tmp_path / str(next(folders))))
        monkeypatch.setattr(target, "schedules_for", lambda body, gpu: (found := stock(body, gpu)) and [pick(found)])

    return patch


def layer(rows, columns, depth, equation="mk,nk->mn", dtype=DType.BF16):
    """A product with a bias, an activation, a residual and a sum of columns."""
    sizes = {"m": rows, "n": columns, "k": depth}
    operands = [tensor(*map(sizes.get, term), dtype=dtype) for term in equation[:5].split(",")]
    bias, residual = tensor(columns), tensor(rows, columns)
    result = relu(ops.contract(equation, *(ops.cast(x, DType.F32) for x in operands)) + bias) + residual
    return [*operands, bias, residual], [result, ops.reduce("add", result, [0])]


@pytest.mark.parametrize("seed", range(10))
def test_products_in_any_schedule_and_layout(seed, use):
    draw = random.Random(seed)
    equation = ["mk,nk->mn", "mk,kn->mn", "km,kn->mn", "km,nk->mn"][seed % 4]
    rows, columns, depth = (draw.choice([72, 136, 200, 256]) for _ in range(3))
    tile = draw.choice([Schedule(64, 128, 4, 3, 64), Schedule(128, 128, 8, 2, 32)])
    schedule = tile._replace(epilogue_columns=draw.choice([16, 32, 128]), resident=1)
    has_tma = target.describe_gpu(None).has_tma and seed < 8
    use(lambda found: schedule._replace(is_persistent=seed % 3 > 0, uses_tma=has_tma) if found[0].depth else found[0])
    is_symbolic = seed % 4 < 2 and seed > 3
    sizes = [{"n": rows}, {"n": 1}, {"n": 0}] if is_symbolic else [{}]
    bound = check(*layer(symbol("n") if is_symbolic else rows, columns, depth, equation), sizes=sizes)
    texts = [launch["text"] for launch in bound.program.launches.values()]
    assert sum(text.count("make_tensor_descriptor") for text in texts) == 2 * has_tma


def test_an_operand_with_unaligned_rows_is_loaded_without_tma(use):
    use(lambda found: Schedule(64, 64, 4, 2, 64, uses_tma=True) if found[0].depth else found[0])
    bound = check(*layer(70, 72, 75, "mk,kn->mn"))
    assert sum(launch["text"].count("make_tensor_descriptor") for launch in bound.program.launches.values()) == 1


@pytest.mark.parametrize("width", [96, 9000])
@pytest.mark.parametrize("place", [1, 3, -1])
def test_rows_in_any_schedule(width, place, use):
    use(lambda found: found[place % len(found)])
    weights = softmax(x := tensor(40, width), 1)
    check([x], [weights, ops.reduce("add", weights, [0])])


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """The schedules that the autotuner runs. Made-up times favour the narrowest tiles."""
    tried, measure = [], Trial.time_kernel

    def time_kernel(trial, source, launch):
        assert measure(trial, source, launch) > 0
        tried.append(source.body.schedule)
        return tried[-1].rows * tried[-1].columns

    monkeypatch.setenv("GRAPHKILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("GRAPHKILN_AUTOTUNE_SECONDS", "600")
    monkeypatch.setattr(Trial, "time_kernel", time_kernel)
    return tried


def test_the_autotuner_keeps_the_fastest_schedule_for_later_graphs(timed):
    state = torch.get_rng_state()
    parameters, outputs = layer(32, 32, 24)
    check(parameters, outputs)
    assert len(set(timed)) > 2 and torch.equal(state, torch.get_rng_state())
    timed.clear()
    bound = check([*parameters, other := tensor(5)], [*outputs, -other])
    assert not timed and [code.units for code in bound.program.plan.codes if code.flops] == [4]


def test_the_autotuner_stops_at_its_budget(timed, monkeypatch):
    clock = itertools.count(step=400)
    monkeypatch.setattr(autotuner, "monotonic", lambda: next(clock))
    small, large = layer(16, 32, 24), layer(32, 32, 200)
    check(small[0] + large[0], small[1] + large[1])
    assert timed and all(schedule.depth >= 64 for schedule in timed)


@pytest.mark.parametrize(("library_seconds", "calls"), [(0.5, 1), (1e9, 0)])
def test_the_autotuner_chooses_between_a_generated_product_and_the_librarys(library_seconds, calls, timed, monkeypatch):
    measure = Trial.time_library
    monkeypatch.setattr(target, "suits_library", lambda node: True)
    monkeypatch.setattr(Trial, "time_library", lambda trial: measure(trial) and library_seconds)
    bound = check(*layer(16, 32, 24, dtype=DType.F32))
    assert sum(bool(launch["call"]) for launch in bound.program.launches.values()) == calls


def test_a_budget_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("GRAPHKILN_AUTOTUNE_SECONDS", "a minute")
    with pytest.raises(ValueError, match="GRAPHKILN_AUTOTUNE_SECONDS must be a number of seconds"):
        check(*layer(16, 16, 16))
