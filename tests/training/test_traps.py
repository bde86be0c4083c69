"""Ways in which capturing a step could give a wrong result with no error."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from twins import ADAMW, Twins, assert_same_bits, batch, classify, small_mlp, state_of

import graphkiln


def assert_falls_back(why, prepare=lambda model, optimizer: None, warm=False, **arguments):
    """Eager's result, with a report that says why; and with `strict`, an error before anything changes."""
    loose, strict = Twins(**copy.deepcopy(arguments), strict=False), Twins(**copy.deepcopy(arguments))
    for twins in (loose, strict):
        twins.train(2 if warm else 0)
        for model, optimizer in zip(twins.models, twins.optimizers, strict=True):
            prepare(model, optimizer)
    loose.train()
    assert why in str(loose.report)
    assert loose.report.fallbacks
    before = strict.state()
    with pytest.raises(graphkiln.Unsupported, match=why):
        strict.step(*batch())
    assert_same_bits(strict.state(), before)
    assert all(each.grad is None for each in strict.model.parameters())
    return loose


def test_a_forward_hook_added_later():
    twins = Twins()
    twins.train(2)
    handles = [each[0].register_forward_hook(lambda module, x, y: y * 2) for each in twins.models]
    twins.train(2)
    for each in handles:
        each.remove()
    twins.train(2)


def test_a_hook_on_all_modules_added_later():
    twins = Twins(strict=False)
    twins.train(2)
    with nn.modules.module.register_module_forward_hook(lambda module, x, y: y * 2):
        twins.train(2)
    assert "hook" in str(twins.report)


def halve_gradient(parameter):
    parameter.grad.mul_(0.5)


def double_rate(optimizer, args, kwargs):
    optimizer.param_groups[0]["lr"] *= 2


def accumulator(model, parameter):
    model.node = torch.autograd.graph.get_gradient_edge(parameter).node
    return model.node


HOOKS = {
    "gradient": lambda model, optimizer: model[0].weight.register_hook(lambda gradient: gradient * 3),
    "accumulated": lambda model, optimizer: model[0].bias.register_post_accumulate_grad_hook(halve_gradient),
    "node": lambda model, optimizer: accumulator(model, model[0].bias).register_prehook(lambda x: (x[0] * 3,)),
    "after node": lambda model, optimizer: accumulator(model, model[0].bias).register_hook(
        lambda *_: halve_gradient(model[0].bias)
    ),
    "module": lambda model, optimizer: model[2].register_full_backward_hook(lambda _, x, y: (x[0] * 3,)),
}


@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_added_later(kind):
    assert_falls_back("hook", HOOKS[kind], warm=True)


@pytest.mark.parametrize("register", ["register_step_pre_hook", "register_step_post_hook"])
def test_a_step_hook_added_later_and_removed(register):
    twins = Twins()
    twins.train(2)
    handles = [getattr(optimizer, register)(double_rate) for optimizer in twins.optimizers]
    twins.train(2)
    for handle in handles:
        handle.remove()
    twins.train(2)
    assert twins.optimizer.param_groups[0]["lr"] == 0.4


def test_a_hook_on_an_autograd_node_from_the_start():
    assert_falls_back("hook", HOOKS["node"])


@pytest.mark.parametrize("warm", [0, 1])
def test_hooks_on_saved_tensors_apply_only_while_they_are_active(warm):
    twins = Twins(strict=False)
    twins.train(warm)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.round(decimals=1) if x.ndim > 1 else x, lambda x: x):
        twins.train(2)
    twins.train(2)


@pytest.mark.filterwarnings("ignore:.*(Anomaly Detection|Error detected)")
def test_anomaly_detection():
    twins, (x, y) = Twins(strict=False), batch()
    twins.train(1)
    with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="nan values"):
        twins.step(x * torch.nan, y)
    twins.train(1)


def test_a_hook_that_the_loss_function_adds_to_a_parameter():
    def loss(model, x, y):
        model[0].weight.register_hook(lambda gradient: gradient * 1.5)
        return classify(model, x, y)

    assert_falls_back("hook", loss=loss)


def test_accumulation_carries_over_between_the_two_routes():
    twins = Twins(accumulate=3, clip_grad_norm=0.1, strict=False)
    for hooked in [False, True, False, True, False, True, True, True, False]:
        handles = [each[0].weight.register_hook(lambda g: g * 2) for each in twins.models if hooked]
        twins.check(*batch())
        for each in handles:
            each.remove()


def test_dropout_inside_checkpoint():
    weight = nn.Parameter(torch.ones(200))

    def loss(x):
        kept = checkpoint(lambda x: nn.functional.dropout(x * weight, 0.5).square(), x, use_reentrant=False)
        return kept.sum(), kept

    step = graphkiln.train_step(loss, torch.optim.SGD([weight], lr=0.01), strict=True)
    for _ in range(3):
        before = weight.detach().clone()
        _, kept = step(torch.ones(200))
        assert 60 < kept.count_nonzero() < 140
        assert_close(weight.detach(), before - 0.01 * 2 * kept / before)


def test_another_model_of_the_same_shape():
    twins = Twins(nn.ModuleList([small_mlp(), small_mlp()]), ADAMW, lambda _, *inputs: classify(*inputs))
    for which in [0, 0, 1, 0, 1, 1]:
        inputs = batch()
        assert_close(twins.step(twins.model[which], *inputs), twins.eager_step(twins.eager_model[which], *inputs))
        assert_close(twins.state(), state_of(twins.eager_model, twins.eager_optimizer))
    assert twins.report.compilations == 1
    with pytest.raises(graphkiln.Unsupported, match="not one of the optimizer's"):
        twins.step(small_mlp(), *batch())


def test_an_input_from_an_encoder_gives_it_a_gradient():
    twins = Twins(loss=lambda model, hidden, y: classify(model[2], hidden, y), strict=False)
    for x, y in [batch() for _ in range(3)]:
        assert_close(twins.step(twins.model[0](x), y), twins.eager_step(twins.eager_model[0](x), y))
        assert_close(twins.state(), state_of(twins.eager_model, twins.eager_optimizer))
    assert len(twins.optimizer.state) == 4
    assert "not one of the optimizer's" in str(twins.report)


def test_a_parameter_outside_the_optimizer_gets_its_gradient():
    twins = Twins(parameters=lambda model: model[2].parameters())
    twins.train()
    assert_close(twins.model[0].weight.grad, twins.eager_model[0].weight.grad)


def test_the_recompile_limit():
    twins = Twins(loss=lambda model, x, y, word: classify(model, x, y) * len(word), strict=False)
    with torch._dynamo.config.patch(recompile_limit=1):
        for word in ["a", "bb", "ccc", "dddd", "a"]:
            twins.check(*batch(), word)
    assert "recompile limit" in str(twins.report)


def test_the_eager_stance():
    loose, strict = Twins(strict=False), Twins()
    for twins in (loose, strict):
        twins.train(2)
    with torch.compiler.set_stance("force_eager"):
        loose.train(2)
        with pytest.raises(graphkiln.Unsupported, match="force_eager"):
            strict.step(*batch())
    assert "force_eager" in str(loose.report)
    strict.train(2)


def test_the_loss_is_not_the_graphs_first_output():
    def loss(model, x, y):
        model.latest = model(x).mean()
        return classify(model, x, y)

    twins = Twins(loss=loss)
    twins.train()
    assert_close(twins.model.latest, twins.eager_model.latest)


def test_an_outer_autocast():
    model = nn.Linear(6, 3, bias=False)
    nn.init.constant_(model.weight, 1 + 2**-12)  # Rounds to 1 in bfloat16.
    twins = Twins(model, partial(torch.optim.SGD, lr=2**-14), lambda model, x: model(x).sum())
    for enabled in [False, True, True, False]:
        with torch.autocast("cpu", enabled=enabled):
            twins.check(torch.ones(4, 6))


def test_many_step_objects_do_not_share_a_recompile_limit():
    with torch._dynamo.config.patch(recompile_limit=1):
        for _ in range(4):
            Twins().train(1)


def test_dynamo_settings_are_left_alone():
    before = torch._dynamo.config.get_config_copy()
    Twins().train(1)
    assert torch._dynamo.config.get_config_copy() == before


def test_a_graph_break_is_reported_with_its_line():
    def loss(model, x, y):
        value = classify(model, x, y)
        return value if value > 1.1 else value * 2

    twins = assert_falls_back("Data-dependent", loss=loss, clip_grad_norm=0.1)
    assert twins.report.fallbacks[0].source.endswith(f"test_traps.py:{loss.__code__.co_firstlineno + 2}")
    assert twins.report.compilations > 0


class SignSGD(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad.sign_()
        super().step()


def test_a_subclass_with_its_own_step():
    Twins(optimizer=SignSGD).train()


def test_a_replaced_step_method():
    twins = Twins()
    twins.train(2)
    for optimizer in twins.optimizers:
        optimizer.step = lambda original=optimizer.step: (original(), original())
    twins.train(2)


def test_overlapping_parameters():
    def overlap(model, optimizer):
        model[2].bias.data = model[0].bias.data[4:7]

    assert_falls_back("share memory", overlap, warm=True)


def test_parameters_side_by_side_in_one_buffer():
    twins = Twins()
    for model in twins.models:
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()), model.parameters())
    twins.train()


def test_an_input_that_is_a_view_of_a_weight():
    twins = Twins(strict=False)
    twins.train(2)
    y = torch.randint(3, (5,))
    for _ in range(2):
        ours, theirs = (each[0].weight.detach()[2:7] for each in twins.models)
        assert_close(twins.step(ours, y), twins.eager_step(theirs, y))
    twins.train(2)


def test_a_backward_pass_inside_the_loss_function():
    def loss(model, x, y):
        model(x).sum().backward()
        return classify(model, x, y)

    assert_falls_back("calls backward", loss=loss)


def test_a_trace_that_fails_halfway_leaves_grad_mode_and_autocast_alone():
    def loss(model, x, y):
        with torch.no_grad(), torch.autocast("cpu", torch.float16):
            x = x.view(torch.int16).view(torch.float32)
        return classify(model, x, y)

    assert_falls_back("another width", loss=loss)
    assert (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")) == (False, torch.bfloat16)
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)


def test_a_teacher_that_gets_no_gradient_need_not_be_frozen():
    def loss(models, x, y):
        with torch.no_grad():
            target = models[1](x)
        return (models[0](x) - target).square().mean()

    Twins(nn.ModuleList([small_mlp(), small_mlp()]), loss=loss, parameters=lambda both: both[0].parameters()).train()


def test_a_dispatch_mode_sees_the_steps_ops():
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(op)
            return op(*args, **kwargs or {})

    twins, inputs, seen = Twins(strict=False), batch(), set()
    twins.train(2)
    with Watcher():
        twins.step(*inputs)
    twins.eager_step(*inputs)
    twins.train(1)
    assert torch.ops.aten.tanh_backward.default in seen


def test_a_step_called_from_compiled_code():
    twins = Twins()
    outer = torch.compile(lambda x, y: twins.step(x.neg(), y) * 2, backend="eager")
    for x, y in [batch() for _ in range(3)]:
        assert_close(outer(x, y), twins.eager_step(-x, y) * 2)


def test_a_loss_that_reads_the_optimizers_state():
    twins = Twins(loss=lambda model, moment: (model[0].weight * moment).sum(), strict=False)
    twins.check(torch.ones(9, 6))
    twins.check(torch.ones(9, 6))
    ours, theirs = (next(iter(each.state.values()))["momentum_buffer"] for each in twins.optimizers)
    assert_close(twins.step(ours), twins.eager_step(theirs))
    twins.check(torch.ones(9, 6))
    assert "optimizer state" in str(twins.report)


@torch.library.custom_op("graphkiln_tests::shuffled", mutates_args=())
def shuffled(x: torch.Tensor) -> torch.Tensor:
    return x.roll(1, 1)


shuffled.register_fake(torch.empty_like)


def test_an_unknown_op_runs_inside_the_program_and_is_reported():
    def loss(model, x, y):
        return classify(model, shuffled(x), y)

    twins = assert_falls_back("shuffled", loss=loss)
    (fallback,) = twins.report.fallbacks
    assert fallback.source.endswith(f"test_traps.py:{loss.__code__.co_firstlineno + 1}")
    assert twins.report.compilations == 1
