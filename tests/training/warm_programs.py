"""Training programs in two versions, and the script that runs them in a process of its own.

`«a|b»` is `a` in a program's first version and `b` in its second. The edit leaves all line numbers as they are.
"""

import copy
import functools
import importlib
import json
import re
import sys
from pathlib import Path

import torch

import graphkiln

START = """
import contextlib, dataclasses, enum, functools, os, typing, collections, torch
from torch import nn
from torch.nn import functional as F
context = contextlib.nullcontext
def build(): return nn.Linear(4, 4)
def batches(): return [torch.randn(2, 4)] * 2
"""
MODULE = """
def build(): return Model()
def loss(model, x): return model(x).mean()
class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
    def forward(self, x): return self.b(self.a(x))
"""
SCALED = "def loss(model, x): return model(x).mean() * "
PROGRAMS = {
    "constant": SCALED + "«2|3»",
    "global": SCALED + "K\nK = «2|3»",
    "closure": "def make(k): return lambda model, x: model(x).mean() * k\nloss = make(«2|3»)",
    "default": "def loss(model, x, k=«2|3»): return model(x).mean() * k",
    "helper": SCALED + "helper()\ndef helper(*, k=«2|3»): return k",
    "hidden_builtin": SCALED + "max(2, 3)\n«pass|max = min»",
    "environment": SCALED + "int(os.environ.get('WARM_K', '2'))\n«pass|os.environ['WARM_K'] = '3'»",
    "variable": "os.environ['WARM_J'] = '«2|3»'\n" + SCALED + "int(os.getenv('WARM_J'))",
    "missing_key": "K = {«|'k': 3»}\ndef loss(model, x):\n try: k = K['k']\n except KeyError: k = 2\n"
    " return model(x).mean() * k",
    "missing_attribute": "def build():\n m = nn.Linear(4, 4); «pass|m.k = 3»; return m\ndef loss(model, x):\n"
    " try: k = model.k\n except AttributeError: k = 2\n return model(x).mean() * k",
    "tree": "from torch.utils._pytree import tree_map\n" + SCALED + "tree_map(abs, [«2|3»])[0]",
    "logging": "import logging\nlog = logging.getLogger()\ndef loss(model, x):\n y = model(x).mean()\n"
    " log.debug('%s', y.item() * 2); print(end=''); return y * «2|3»",
    "named_tuple": "Pair = collections.namedtuple('Pair', '«a b|b a»')\n" + SCALED + "Pair(2, 3).a",
    "recurrent": "def build(): return nn.«GRU|RNN»(4, 4)\ndef loss(model, x): return model(x)[0].mean()",
    "custom_backward": "class Flip(torch.autograd.Function):\n forward = staticmethod(lambda _, x: x * 1)\n"
    " backward = staticmethod(lambda _, g: g * «2|3»)\ndef loss(model, x): return Flip.apply(model(x)).mean()",
    "checkpoint": "from torch.utils.checkpoint import checkpoint\nK = «2|3»\n"
    "def loss(model, x): return checkpoint(lambda x: model(x).sin() * K, x, use_reentrant=False).mean()",
    "package_attribute": SCALED + "getattr(torch, 'warm_factor', 2)\n«pass|torch.warm_factor = 3»",
    "aten_op": "def loss(model, x): return torch.ops.aten.«sin|cos»(model(x)).mean()",
    "missing_op": SCALED + "(3 if hasattr(torch.ops.warm, 'op') else 2)\n"
    "«pass|torch.library.define('warm::op', '(Tensor x) -> Tensor')»",
    "ufunc": "import numpy as np\n" + SCALED + "torch.from_numpy(f(np.ones(1))).sum().float()\nf = np.«sin|cos»",
    "enum": SCALED + "Mode.A.value\nclass Mode(enum.Enum): A = «2|3»",
    "dataclass": SCALED + "Sizes().k\n@dataclasses.dataclass(frozen=True)\nclass Sizes: k: int = «2|3»",
    "query": SCALED + "(2 if torch.backends.mha.get_fastpath_enabled() else 3)\n"
    "torch.backends.mha.set_fastpath_enabled(«True|False»)",
    "missing_name": "import extras\n" + SCALED + "getattr(extras, 'k', 2)\n«pass|extras.k = 3»",
    "zero": SCALED + "torch.ones(()).copysign(K)\nK = «0.0|-0.0»",
    "order": SCALED + "next(iter(K.values()))\nK = «{'a': 2, 'b': 3}|{'b': 3, 'a': 2}»",
    "method": MODULE + "class Model(Base):\n def forward(self, x): return super().forward(x) * «2|3»",
    "override": MODULE + "class Model(Base):\n «pass|def forward(self, x): return self.a(x)»",
    "class_attribute": MODULE + "class Model(Base):\n k = «2|3»\n def forward(self, x): return self.a(x) * self.k",
    "property": MODULE + "class Model(Base):\n k = property(lambda _: «2|3»)\n"
    " def forward(self, x): return self.a(x) * self.k",
    "patched_class": MODULE + "class Model(Base): pass\n«pass|Base.forward = lambda self, x: self.a(x)»",
    "layer": MODULE + "def Model(): return nn.Sequential(Base(), nn.«ReLU|Tanh»())",
    "setting": MODULE + "def Model(): return nn.Sequential(Base(), nn.LeakyReLU(«0.1|0.7»))",
    "mode": MODULE + "def Model(): return nn.Sequential(Base(), nn.BatchNorm1d(4), nn.ELU()).train(«False|True»)",
    "tied": MODULE + "def Model():\n m = Base(); m.b.weight = «m.b|m.a».weight; return m",
    "frozen": MODULE + "def Model():\n m = Base(); m.a.requires_grad_(«True|False»); return m",
    "new_hook": MODULE + "def Model():\n m = Base(); «pass|m.a.register_forward_hook(lambda *x: -x[2])»; return m",
    "edited_hook": MODULE + "def Model():\n m = Base(); m.a.register_forward_hook(lambda *x: x[2] * «2|3»); return m",
    "autocast": SCALED + "2\ncontext = lambda: torch.autocast('cpu', enabled=«False|True»)",
    "strides": SCALED + "2\ndef batches(): return [«torch.randn(2, 4)|torch.randn(4, 2).T»]",
    "sizes": SCALED + "len(x)\ndef batches(): return [torch.randn(n, 4) for n in (2, 3, «4|5», «4|1»)]",
    "side_effect": "seen, calls = [], 0\ndef loss(model, x):\n global calls\n calls = «1|2»\n y = model(x).mean()\n"
    " seen.append(y.detach())\n return y * calls",
}
_BERT = """
import transformers
def build():
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16, vocab_size=32)
    config = transformers.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **SETTINGS)
    return transformers.BertForSequenceClassification(config)
def batches(): return [torch.randint(32, (2, n)) for n in (5, 5, 7, 9)]
def loss(model, x): return model(x, labels=x[:, 0] % 2).loss
SETTINGS = {"initializer_range": 0.2}
"""
_LLAMA = """
import transformers
from transformers.models.llama import modeling_llama
def build():
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16, vocab_size=32)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, initializer_range=0.2, **SETTINGS))
def batches(): return [torch.randint(32, (2, 5))] * 2
def loss(model, x): return model(x, labels=x).loss
SETTINGS = {}
"""
_TRAINER = """
def fit(model, prepare):
    arguments = transformers.TrainingArguments(
        os.path.dirname(__file__), use_cpu=True, max_steps=3, optim="sgd", learning_rate=0.1, save_strategy="no",
        per_device_train_batch_size=2, disable_tqdm=True, label_smoothing_factor=«0.0|0.5»,
    )
    data = [{"input_ids": torch.arange(n, n + 5), "labels": torch.arange(5)} for n in range(6)]
    prepare(trainer := transformers.Trainer(model, arguments, train_dataset=data))
    trainer.train()
"""
_LIGHTNING = """
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(1, 2, 3, bias=False), nn.BatchNorm2d(2), nn.ReLU(True), nn.MaxPool2d(2))
    def training_step(self, x, _):
        self.log("loss", loss := self.net(x).«square|exp»().mean())
        return loss
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), lr=0.1)
build = Model
def fit(model, prepare):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    prepare(trainer := lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet))
    trainer.fit(model, torch.utils.data.DataLoader(torch.arange(144.0).view(4, 1, 6, 6).sin(), 2))
"""
STOCK_PROGRAMS = {
    "trainer": _LLAMA + _TRAINER,
    "lightning": _LIGHTNING,
    "bert_activation": _BERT + "SETTINGS['hidden_act'] = «'gelu'|'relu'»",
    "experts": _LLAMA.replace("transformers.Llama", "transformers.Mixtral")
    + "SETTINGS.update(num_key_value_heads=2, num_experts_per_tok=«2|3»)",
    "llama_epsilon": _LLAMA + "SETTINGS['rms_norm_eps'] = «1e-6|0.1»",
    "llama_function": _LLAMA + "«pass|modeling_llama.rotate_half = lambda x: x»",
    "llama_method": _LLAMA + "«pass|modeling_llama.LlamaRMSNorm.forward = lambda self, x: x * self.weight»",
}


def run(folder, name, text, version):
    """How many graphs Dynamo made. The losses and the weights must be eager's."""
    print(name, "in version", version, file=sys.stderr)
    source = re.sub(r"«(.*?)\|(.*?)»", rf"\{version + 1}", START + text)
    (folder / f"program_{name}.py").write_text(source)
    sys.modules.pop(f"program_{name}", None)
    importlib.invalidate_caches()
    program = importlib.import_module(f"program_{name}")
    torch.manual_seed(0)
    model, statistics = program.build(), torch._dynamo.utils.counters["stats"]
    twin, before = copy.deepcopy(model), statistics["unique_graphs"]
    if hasattr(program, "fit"):
        program.fit(model, functools.partial(graphkiln.compile_trainer, strict=True))
        program.fit(twin, lambda _: None)
    else:
        train(program, model, twin)
    if name != "autocast":  # Its losses tell the versions apart, and its gradients are rounded in other places.
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
    return statistics["unique_graphs"] - before


def train(program, model, twin):
    optimizer, twins_optimizer = (torch.optim.SGD(x.parameters(), lr=0.1) for x in (model, twin))
    step = graphkiln.train_step(program.loss, optimizer, strict=True)
    for batch in program.batches():
        with program.context():
            loss, expected = step(model, batch), program.loss(twin, batch)
        expected.backward()
        twins_optimizer.step()
        twins_optimizer.zero_grad()
        torch.testing.assert_close(loss, expected)


def main(folder, versions, *names):
    sys.dont_write_bytecode = True
    sys.path.insert(0, folder)
    Path(folder, "extras.py").touch()
    programs = PROGRAMS | STOCK_PROGRAMS
    counts = [{name: run(Path(folder), name, programs[name], int(version)) for name in names} for version in versions]
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
