"""graphkiln's changes to PyTorch last for one call, show in one thread, and never miss silently."""

import threading
import types
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import config
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables import TensorVariable, TorchInGraphFunctionVariable
from twins import Twins, batch

from graphkiln.compat.patches import IncompatibleTorchError, configured, patched
from graphkiln.compat.training_dynamo import SETATTR
from graphkiln.frontends.torch.aten.recurrent_ops import lengths_kept_symbolic
from graphkiln.frontends.torch.backend import compiled_parts
from graphkiln.training.steps.whole_graph import WholeStep


def doubled(stock, *args):
    return 2 * stock(*args)


def in_another_thread(function, *args):
    with ThreadPoolExecutor() as pool:
        return pool.submit(function, *args).result()


def state_of_pytorch():
    owners = TensorVariable, TorchInGraphFunctionVariable, SETATTR[0]
    methods = [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]
    return methods, dict(torch.ops.aten.lstm.input.py_kernels), config.allow_rnn, config.recompile_limit


def test_first_calls_that_overlap_leave_pytorch_as_it_was(monkeypatch):
    """The step that starts first also ends first, so neither may put back what it found."""
    Twins().train(1)  # PyTorch patches itself at its first compilation.
    inputs, before = batch(), state_of_pytorch()
    first_runs, second_runs, first_ended = (threading.Event() for _ in range(3))
    run = WholeStep.run

    def run_in_turn(*args):
        started, awaited = (second_runs, first_ended) if first_runs.is_set() else (first_runs, second_runs)
        started.set()
        assert awaited.wait(300)
        return run(*args)

    monkeypatch.setattr(WholeStep, "run", run_in_turn)
    first, second = Twins(), Twins()
    with ThreadPoolExecutor() as pool:
        first_call = pool.submit(first.check, *inputs)
        first_call.add_done_callback(lambda _: first_ended.set())
        assert first_runs.wait(300)
        second.check(*inputs)
    first_call.result()
    assert state_of_pytorch() == before
    compiled = torch.compile(lambda x: x + 1, backend="graphkiln")
    compiled(torch.ones(2))
    assert compiled_parts(compiled).executables


def test_settings_come_back_in_whatever_order_threads_leave():
    limit = config.recompile_limit
    ours, theirs = (configured(config, {"recompile_limit": limit + more}) for more in (1, 2))
    with ThreadPoolExecutor(1) as other:
        with ours:
            other.submit(theirs.__enter__).result()
        assert other.submit(lambda: config.recompile_limit).result() == limit + 2
        other.submit(theirs.__exit__, None, None, None).result()
        assert config.recompile_limit == other.submit(lambda: config.recompile_limit).result() == limit


def test_another_thread_runs_pytorchs_own_recurrent_kernel():
    layer, x = nn.GRU(2, 3), torch.randn(4, 1, 2)

    def through_python_dispatcher():
        with enable_python_dispatcher():
            return layer(x)[0]

    with lengths_kept_symbolic():
        theirs = in_another_thread(through_python_dispatcher)
    assert type(theirs.grad_fn) is type(through_python_dispatcher().grad_fn)


@pytest.mark.parametrize("kind", [lambda function: function, staticmethod, classmethod])
@pytest.mark.parametrize("inherited", [False, True])
def test_patches_nest_in_one_thread_and_end_on_an_error(kind, inherited):
    base = type("Base", (), {"count": kind(lambda *args: len(args) + 1)})
    owner = type("Derived", (base,), {}) if inherited else base
    before, count = dict(vars(owner)), owner().count()
    with pytest.raises(KeyError), patched(owner, "count", doubled):
        with patched(owner, "count", doubled):
            assert owner().count() == 4 * count
            assert in_another_thread(owner().count) == count
        assert owner().count() == 2 * count
        raise KeyError
    assert vars(owner) == before


@dataclass
class Method:
    handler: object


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({}, r"module\.handler is missing"),
        ({"handler": 1}, "is not a function"),
        ({"handler": doubled, "table": {"name": doubled}}, r"is called through module\.table"),
        ({"handler": doubled, "table": {"name": Method(doubled)}}, r"is called through module\.table"),
    ],
)
def test_a_patch_that_would_do_nothing_is_an_error(names, message):
    module = types.ModuleType("module")
    vars(module).update(names)
    with pytest.raises(IncompatibleTorchError, match=message), patched(module, "handler", doubled):
        pass


def test_an_unknown_setting_is_an_error():
    with pytest.raises(IncompatibleTorchError, match="no_such_setting is missing"):
        configured(config, {"no_such_setting": True})


@pytest.mark.parametrize("removed", ["method", "kernel"])
def test_a_step_names_what_pytorch_lacks_and_changes_nothing(removed, monkeypatch, tmp_path):
    monkeypatch.setenv("GRAPHKILN_CACHE_DIR", str(tmp_path))  # A saved capture needs neither name.
    twins = Twins(strict=False)
    with monkeypatch.context() as changes:
        if removed == "method":
            changes.setattr(*SETATTR, None)
        else:
            changes.delitem(torch.ops.aten.lstm.input.py_kernels, torch._C.DispatchKey.Autograd)
        before = state_of_pytorch()
        with pytest.raises(
            IncompatibleTorchError, match=r"call_function is not a function|lstm\.input has no Python kernel"
        ):
            twins.step(*batch())
        assert state_of_pytorch() == before
    twins.train(1)


def test_hooks_are_never_left_unguarded_silently(monkeypatch):
    monkeypatch.delattr(GuardBuilder, "EMPTY_NN_MODULE_HOOKS_DICT")
    with pytest.raises(BackendCompilerFailed, match=r"GuardBuilder\.EMPTY_NN_MODULE_HOOKS_DICT is missing"):
        torch.compile(lambda x: x + 1, backend="graphkiln")(torch.ones(2))
