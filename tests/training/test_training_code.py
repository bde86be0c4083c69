"""What training scripts do beside the step itself."""

import copy
import logging
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset
from twins import SGD, Twins, batch, classify, small_mlp

import graphkiln


class ReversedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        ctx.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.factor * gradient * (ctx.saved_tensors[0] > 0), None


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        largest = x.argmax(1)
        ctx.mark_non_differentiable(largest)
        return x.round(), largest

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient, _):
        return gradient.clamp(-0.01, 0.01)


@torch.library.custom_op("training_code::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() ** 3)


@torch.library.custom_op("training_code::count", mutates_args=("counter",))
def count(counter: torch.Tensor) -> None:
    counter.numpy()[:] += 1


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, gradient: 3 * gradient * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def with_hook(hidden):
    hidden.register_hook(lambda gradient: gradient * 3)
    return hidden


@pytest.mark.parametrize("middle", [lambda x: ReversedGradient.apply(x, 0.5), lambda x: Rounded.apply(x)[0], with_hook])
def test_custom_gradients_join_the_program(middle):
    Twins(loss=lambda model, x, y: classify(model[2], middle(model[0](x)), y)).train()


def test_custom_ops_with_a_gradient_and_with_an_effect_run_inside_the_program():
    def loss(model, x, y):
        count(model.calls)
        return classify(model[2], cube(model[0](x) / model.calls), y)

    model = small_mlp()
    model.register_buffer("calls", torch.zeros(1))
    twins = Twins(model, loss=loss, strict=False)
    twins.train()
    assert {each.why for each in twins.report.fallbacks} == {"the op has no generated code"}


strides_seen = []


@torch.library.custom_op("training_code::spy", mutates_args=())
def spy(x: torch.Tensor) -> torch.Tensor:
    strides_seen.append(x.stride())
    return x * 2


spy.register_fake(torch.empty_like)


def test_a_custom_op_gets_a_permuted_tensor_with_eagers_strides():
    def function(x):
        return spy(x.permute(2, 0, 1)) + 1

    x = torch.randn(3, 4, 5)
    torch.testing.assert_close(torch.compile(function, backend="graphkiln")(x), function(x), check_stride=True)
    assert strides_seen == [(1, 20, 5)] * 2


def test_a_model_that_sets_itself_up_in_its_first_call_is_one_program_from_the_second():
    def loss(model, x, y):
        if not model.is_ready:
            torch._dynamo.graph_break()
            model.is_ready = True
        return classify(model, x, y)

    model = small_mlp()
    model.is_ready = False
    twins = Twins(model, loss=loss, strict=False)
    twins.train(2)
    assert any(name.endswith("/update") for each in twins.report.kernels for name in each.names)


def test_a_module_that_counts_its_calls_soon_stops_recompiling():
    def loss(model, x, y):
        model.calls += 1
        return classify(model, x, y) * (1 + model.calls / 10)

    model = small_mlp()
    model.calls = 0
    twins = Twins(model, loss=loss)
    twins.train(8)
    assert twins.model.calls == 8
    assert twins.report.compilations <= 3


def test_metrics_that_the_loss_function_notes_are_live():
    def loss(model, x, y):
        model.metrics["loss"] = (value := classify(model, x, y)).item()
        return value

    model = small_mlp()
    model.metrics = {"loss": None}
    twins = Twins(model, loss=loss)
    for _ in range(3):
        twins.check(*batch())
        assert_close(*(each.metrics for each in twins.models), rtol=1e-6, atol=0)


def test_a_logger_in_the_loss_function_loses_no_record():
    def loss(model, x, y):
        logger.warning("%.4f", (value := classify(model, x, y)).detach())
        return value

    logger, lines = logging.Logger("training"), []
    logger.handle = lambda record: lines.append(float(record.getMessage()))
    Twins(loss=loss, strict=False).train()
    assert len(lines) == 6
    assert lines[::2] == pytest.approx(lines[1::2], abs=2e-4)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("optimizer", [torch.optim.SparseAdam, torch.optim.Adagrad, SGD])
def test_sparse_gradients_stay_sparse_and_the_rest_is_compiled(optimizer):
    def loss(model, x, y):
        return (model(y) * x).tanh().sum() + model(y.flip(0)).square().mean()

    twins = Twins(nn.Embedding(7, 6, sparse=True), optimizer, loss, strict=False)
    twins.train()
    assert "sparse gradient" in str(twins.report)
    assert twins.report.compilations == 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_feed_a_step_and_run_compiled_code_themselves():
    def collate(rows):
        x, y = map(torch.stack, zip(*rows, strict=True))
        return smooth(x).mean(1), y

    smooth = torch.compile(lambda x: x.sin().tanh(), backend="graphkiln", options={"strict": True})
    data = TensorDataset(torch.randn(20, 2000, 6), torch.randint(3, (20,)))
    smooth(data.tensors[0][:5])  # The parent's threads exist before the fork.
    twins = Twins()
    twins.train(1)
    loader = DataLoader(data, 5, num_workers=2, collate_fn=collate, timeout=60)
    for _ in range(2):
        for (x, y), rows in zip(loader, data.tensors[0].split(5), strict=True):
            assert_close(x, rows.sin().tanh().mean(1))
            twins.check(x, y)


def test_a_gradient_scaler_around_torch_compile():
    models, inputs = [model := small_mlp(), copy.deepcopy(model)], batch()
    for each, forward in zip(models, [torch.compile(model, backend="graphkiln"), models[1]], strict=True):
        optimizer, scaler = SGD(each.parameters()), torch.amp.GradScaler("cpu", init_scale=2.0**20)
        for _ in range(8):
            with torch.autocast("cpu", torch.float16):
                scaler.scale(classify(forward, *inputs)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert 1 < scaler.get_scale() < 2**20
        assert optimizer.state
    assert_close(*(each.state_dict() for each in models), rtol=1e-3, atol=1e-3)


LATE_HOOKS = {
    "forward": lambda model: model[0].register_forward_hook(lambda module, x, y: y * 2),
    "before": lambda model: model[2].register_forward_pre_hook(lambda module, x: x[0] + 1),
    "backward": lambda model: model[2].register_full_backward_hook(lambda module, x, y: (x[0] * 3,)),
    "all modules": lambda model: nn.modules.module.register_module_forward_hook(lambda module, x, y: y * 2),
}


@pytest.mark.parametrize("kind", LATE_HOOKS)
def test_torch_compile_notices_a_hook_that_is_added_later(kind):
    def check():
        losses = [each(*inputs) for each in (compiled, eager)]
        assert_close(*((loss, torch.autograd.grad(loss, model[0].weight)) for loss in losses))

    model, inputs = small_mlp(), batch()
    eager = partial(classify, model)
    compiled = torch.compile(lambda x, y: classify(model, x, y), backend="graphkiln")
    check()
    with LATE_HOOKS[kind](model):
        check()
    check()


@pytest.mark.parametrize("imports", ["graphkiln, accelerate", "accelerate, graphkiln"])
def test_accelerate_knows_the_backend_whichever_is_imported_first(imports, tmp_path):
    (tmp_path / "accelerate" / "utils").mkdir(parents=True)  # The real one takes seconds to import.
    (tmp_path / "accelerate" / "__init__.py").write_text("from .utils.dataclasses import DynamoBackend")
    (tmp_path / "accelerate/utils/dataclasses.py").write_text("import enum; DynamoBackend = enum.StrEnum('B', 'NO')")
    script = f"import {imports}; print(accelerate.DynamoBackend('GRAPHKILN').value)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "GRAPHKILN\n"


def test_the_hugging_face_trainer(tmp_path):
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24, "num_hidden_layers": 1}
    config = BertConfig(vocab_size=50, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    models = [model := BertForSequenceClassification(config), copy.deepcopy(model)]
    data = [{"input_ids": torch.randint(50, (9,)), "labels": number % 2} for number in range(12)]
    settings = {"per_device_train_batch_size": 4, "optim": "sgd", "learning_rate": 0.1, "save_strategy": "no"}
    trainers, losses = [], []
    for each, backend in zip(models, ["graphkiln", None], strict=True):  # A new trainer resets the one before.
        arguments = TrainingArguments(
            tmp_path, use_cpu=True, num_train_epochs=1, torch_compile_backend=backend, **settings
        )
        trainers.append(Trainer(each, arguments, train_dataset=data))
        losses.append(trainers[-1].train().training_loss)
    assert_close(*losses, rtol=1e-5, atol=0)
    assert_close(*(each.state_dict() for each in models))
    report = graphkiln.explain(trainers[0].model_wrapped)
    assert report.kernels
    assert not report.fallbacks


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, gradient):
        a, b = ctx.saved_tensors
        return gradient * b, 3 * gradient * a


class Notes:
    def __init__(self):
        self.factor = 1


def passes_a_tensor_twice(model, x, _):
    logits = model(x)
    return Product.apply(logits, logits).mean()


def sets_attributes_after_a_branch(model, x, y):
    notes = Notes()
    loss = classify(model, x, y) * notes.factor
    loss = torch.cond(loss > 1, torch.sin, torch.cos, (loss,))
    notes.factor, notes.offset = 2, 3
    return loss * notes.factor + notes.offset


def moves_a_buffer(model, x, y):
    model.table = model.table.to(x.device, x.dtype)
    return classify(model, x * model.table, y)


@pytest.mark.parametrize("loss", [passes_a_tensor_twice, sets_attributes_after_a_branch, moves_a_buffer])
def test_idioms_of_stock_models_are_one_program(loss):
    model = small_mlp()
    model.table = nn.Buffer(torch.rand(6))
    Twins(model, loss=loss).train(2)
