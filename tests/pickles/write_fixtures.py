"""Stores one object of each kind that users can store, with the results that it must give.

Run it in a new folder whenever the version of pickles rises: `python - < ../write_fixtures.py`. Read from standard
input, it has no path that could end up in a fixture. It uses only public names, so it runs on every release.
"""

import copy
import os
import pickle
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import torch.distributed as dist
from torch import nn
from torch.export import Dim
from torch.nn import functional

import graphkiln

ONNX_MODEL = """
<ir_version: 9, opset_import: ["": 18, "local": 1], metadata_props: ["author": "ada"]>
main (float[batch, 4] x, bool flag) => (float[batch, 4] y) {
    product = MatMul(x, weight)
    leaked = local.Leak<slope = 0.25>(product)
    y = If(flag) <
        then_branch = plus() => (float[batch, 4] sum) <float[1] one = {1.0}> { sum = Add(leaked, one) },
        else_branch = minus() => (float[batch, 4] negated) { negated = Neg(leaked) }
    >
}
<domain: "local", opset_import: ["": 18]>
Leak<slope>(a) => (b) {
    two = Constant<value = float {2.0}>()
    doubled = Mul(a, two)
    b = LeakyRelu<alpha: float = @slope>(doubled)
}
"""


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.norm, self.table = nn.Conv2d(2, 4, 3, padding=1), nn.LayerNorm(4), nn.Embedding(5, 4)

    def forward(self, image, grid, ids):
        features = functional.max_pool2d(self.convolution(image), 2)
        sampled = functional.grid_sample(features, grid, "nearest", "reflection", align_corners=False)
        tokens = functional.gelu(self.norm(sampled.flatten(2).mT + self.table(ids)))[:, None]
        return functional.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True).softmax(-1).cumsum(2)


def with_host_op(x):
    return torch.linalg.det(x + 2 * torch.eye(3)).tanh()


def store(name, value):
    Path(f"{name}.pickle").write_bytes(pickle.dumps(value))


def store_session(name, session, reference, calls):
    results = [np.asarray(reference(*call)) for call in calls]
    store(f"session_{name}", (session, [list(map(np.asarray, call)) for call in calls], results))


@torch.no_grad()
def write_sessions(folder):
    model = onnx.parser.parse_model(ONNX_MODEL)
    model.graph.initializer.append(onnx.numpy_helper.from_array(torch.randn(4, 4).numpy(), "weight"))
    runtime = onnxruntime.InferenceSession(model.SerializeToString())
    onnx.save(model, path := f"{folder}/model.onnx", save_as_external_data=True, size_threshold=64)

    def reference(x, flag):
        return runtime.run(None, {"x": x, "flag": flag})[0]

    calls = [(torch.randn(batch, 4).numpy(), np.array(batch > 2)) for batch in (2, 3)]
    store_session("onnx", session := graphkiln.Session(path), reference, calls)
    store_session("onnx_fixed", graphkiln.Session(path, sizes={"batch": 2}), reference, calls[:1])
    session.save(f"{folder}/model.kiln")
    store_session("kiln", graphkiln.Session(f"{folder}/model.kiln"), reference, calls)

    layers = Layers().eval()
    calls = [(torch.randn(n, 2, 6, 6), torch.randn(n, 2, 3, 2), torch.randint(5, (n, 6))) for n in (2, 3)]
    store_session("export", graphkiln.export(layers, calls[0], [{0: Dim("batch", min=2)}] * 3), layers, calls)
    calls = [(torch.randn(n, 3, 3) / 4,) for n in (2, 5)]
    store_session(
        "host_op", hosted := graphkiln.export(with_host_op, calls[0], [{0: Dim("batch")}]), with_host_op, calls
    )
    write_diagnostics(session, hosted.report())


def store_step(name, model, make_optimizer, batches, calls, **settings):
    """The step has had `calls` calls. It comes with the other batches, and eager's weights after all of them."""
    twin, accumulate, limit = copy.deepcopy(model), settings.get("accumulate", 1), settings.get("clip_grad_norm")
    optimizer = make_optimizer(twin.parameters())
    for number, batch in enumerate(batches, 1):
        (twin(batch) / accumulate).backward()
        if number % accumulate == 0:
            if limit:
                nn.utils.clip_grad_norm_(twin.parameters(), limit)
            optimizer.step()
            optimizer.zero_grad()
    step = graphkiln.train_step(model, make_optimizer(model.parameters()), **settings)
    for batch in batches[:calls]:
        step(batch)
    store(name, (model, step, batches[calls:], twin.state_dict()))
    return step


def mlp():
    return nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1))


def write_training():
    batches, lamb = list(torch.randn(6, 1, 4)), partial(graphkiln.Lamb, lr=0.1, eps=1e-3)
    sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    store_step("step_fresh", mlp(), sgd, batches[:2], 0)
    store_step("step_trained", mlp(), lamb, batches[:4], 2)
    settings = {"clip_grad_norm": 0.5, "memory_budget": 1 << 24, "options": {"strict": True}}
    store_step("step_accumulating", mlp(), sgd, batches, 4, accumulate=3, **settings)

    optimizer = lamb([weight := nn.Parameter(torch.randn(3, 2))], weight_decay=0.2)
    torch.save(optimizer, "lamb_fresh.pt")
    weight.grad = gradient = torch.randn(3, 2)
    optimizer.step()
    stored = copy.deepcopy(optimizer)
    optimizer.step()
    torch.save((stored, gradient, weight.detach()), "lamb.pt")


def write_diagnostics(session, report):
    x, flag = np.ones((2, 4), np.float32), np.array(True)
    stored = {"verdict": graphkiln.check(session, x, flag), "report": report}
    try:
        with graphkiln.watch(nan=True):
            session(x * np.inf, flag)
    except graphkiln.WatchError as error:
        stored["errors"] = [error, graphkiln.BudgetError(10, 20), graphkiln.PeerLostError("timeout", True)]
    kinds = graphkiln.InputError, graphkiln.ModelError, graphkiln.RankError, graphkiln.Unsupported
    stored["errors"] += [kind("the cause") for kind in kinds]
    for name, value in stored.items():
        store(name, (value, repr(value)))


def write_rank(rank, folder):
    """Both ranks have the same batches, so one process's eager run is the reference."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    whole, table = nn.Embedding(11, 4, padding_idx=7), graphkiln.SplitEmbedding(11, 4, padding_idx=7)
    table.load_state_dict(whole.state_dict())
    torch.save((table, whole.weight.detach()), f"table_{rank}.pt")
    store(f"model_{rank}", (nn.Sequential(table, nn.Tanh()), whole.weight.detach().tanh()))
    settings = {"accumulate": 2, "process_group": dist.group.WORLD, "shard_optimizer": True}
    model, sgd = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 1)), partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    with torch.compiler.set_stance("force_eager"), warnings.catch_warnings(action="ignore"):
        store_step(f"distributed_step_{rank}", model, sgd, list(torch.randn(4, 1, 32)), 3, **settings)


def main():
    torch.manual_seed(0)
    folder = tempfile.mkdtemp()
    if not (child := os.fork()):
        write_rank(1, folder)
        os._exit(0)
    write_rank(0, folder)
    os.waitpid(child, 0)
    write_sessions(folder)
    write_training()


if __name__ == "__main__":
    main()
