"""Migration of the first release's pickles, which have no version and name the internal modules of that time.

Pickle imports each module that it meets. This module is the last finder on `sys.meta_path`: it is asked only for what
no other finder has, and answers only for those names. Old objects become the plain states of version 1.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

_TORCH = "graphkiln.frontends.torch"
_SESSION = "graphkiln.frontends.sessions.session"
# In each old module, the internal names with the module that has each now. Public names need no entry.
_MOVED: dict[str, dict[str, str]] = {
    "graphkiln.diagnostics.comparison": {"Difference": "graphkiln.diagnostics.checking.comparison"},
    "graphkiln.diagnostics.faults": {"Culprit": "graphkiln.diagnostics.checking.faults"},
    "graphkiln.diagnostics.verdict": {},
    "graphkiln.frontends.check": {},
    "graphkiln.frontends.debugging": {},
    "graphkiln.frontends.explain": {},
    "graphkiln.frontends.sessions.export": {},
    _SESSION: {"Metadata": "graphkiln.serving.session"},
    "graphkiln.saved.errors": {},
    "graphkiln.saved.model": {
        **dict.fromkeys(("Interface", "Port"), "graphkiln.frontends.model"),
        "_restored": __name__,
    },
    f"{_TORCH}.devices": {"Options": __name__},
    f"{_TORCH}.distributed.divisions": {"Division": __name__},
    f"{_TORCH}.distributed.embedding": {},
    f"{_TORCH}.distributed.state": {},
    f"{_TORCH}.distributed.step": {"DistributedStep": __name__},
    f"{_TORCH}.fallbacks": {},
    f"{_TORCH}.host": {"run_host_op": __name__},
    f"{_TORCH}.training.accumulation": {"Accumulation": __name__},
    f"{_TORCH}.training.lamb": {},
    f"{_TORCH}.training.step": {"TrainStep": __name__},
}
_MODULES = {*_MOVED, *(name.rpartition(".")[0] for name in _MOVED)}


class _Finder:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=name not in _MOVED) if name in _MODULES else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def lookup(name: str) -> Any:
            homes = dict.fromkeys(sys.modules["graphkiln"].__all__, "graphkiln") | _MOVED[module.__name__]
            if name not in homes:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return getattr(import_module(homes[name]), name)

        if module.__name__ in _MOVED:
            vars(module)["__getattr__"] = lookup
        if module.__name__ == _SESSION:  # What a session holds comes next, and this module still exists.
            onnx_source = vars(import_module("graphkiln.frontends.onnx.source"))
            onnx_source["Function"] = onnx_source["LocalFunction"]


def register() -> None:
    sys.meta_path.append(_Finder())


def allow_weights_only(kind: type) -> None:
    """Lets `safe_globals([kind])` cover the old name of `Lamb` or `SplitEmbedding` too.

    The old name only makes an empty object, which `torch.load` refuses to fill unless the user has allowed its class.
    """
    import torch

    class Empty:
        def __new__(cls) -> Any:
            return object.__new__(kind)

    lamb = [(Empty, f"{_TORCH}.training.lamb.Lamb")]
    table = [
        (Empty, f"{_TORCH}.distributed.embedding.SplitEmbedding"),
        (Division, f"{_TORCH}.distributed.divisions.Division"),
    ]
    torch.serialization.add_safe_globals([*(lamb if kind.__name__ == "Lamb" else table)])


class _Fields:
    """Stands for a named tuple, and gives a plain one."""

    def __new__(cls, *fields: Any) -> Any:
        return fields


Division = Options = _Fields
Accumulation = SimpleNamespace
run_host_op = None  # A session finds it anew.


def _restored(text: str, interface: Any, weights: Any, *_: Any) -> dict[str, Any]:
    inputs, outputs = ([(name, dtype.value, shape) for name, dtype, shape in ports] for ports in interface[:2])
    graphs = [(text, (inputs, outputs, interface.metadata), weights)]
    return {"format": "ir", "graphs": graphs, "precision": None}


def DistributedStep(group: str | None, shards: bool, loss_fn: Any, optimizer: Any, waiting: Any, *settings: Any) -> Any:
    limit, budget, (strict, target), source = settings
    parameters = [parameter for members in optimizer.param_groups for parameter in members["params"]]
    gradients = {n: waiting.sums[parameter] for n, parameter in enumerate(parameters) if parameter in waiting.pending}
    counts = {"accumulate": waiting.period, "calls": waiting.calls, "parameters": len(parameters)}
    state = {
        "graphkiln_pickle_version": 1,
        "loss_fn": loss_fn,
        "clip_grad_norm": limit,
        "memory_budget": budget,
        "options": {"strict": strict, "target": target},
        "process_group": group,
        "shard_optimizer": shards,
        "source": source,
        "reached": [],
        "state_dict": {**counts, "gradients": gradients, "batches": []},
    }
    return sys.modules["graphkiln"].train_step(state, optimizer)


def TrainStep(*arguments: Any) -> Any:
    return DistributedStep(None, False, *arguments)
