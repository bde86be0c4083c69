"""graphkiln compiles tensor programs, up to a whole training step, into fused native kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from graphkiln._version import __version__ as __version__
from graphkiln.compat import collector as _collector
from graphkiln.compat import old_pickles as _old_pickles
from graphkiln.compat import pickling as _pickling
from graphkiln.integrations import accelerate as _accelerate

if TYPE_CHECKING:
    from graphkiln.diagnostics.check import check
    from graphkiln.diagnostics.checking.verdict import Verdict
    from graphkiln.diagnostics.debugging import dump, watch
    from graphkiln.diagnostics.explain import explain
    from graphkiln.diagnostics.report import Report
    from graphkiln.diagnostics.timeline import profile
    from graphkiln.diagnostics.watchpoints import WatchError
    from graphkiln.frontends.errors import InputError, ModelError
    from graphkiln.frontends.torch.aten.fallbacks import Unsupported
    from graphkiln.frontends.torch.tracing.single_ops import op_by_op
    from graphkiln.integrations.onnx_runtime import replace_onnxruntime
    from graphkiln.integrations.trainers.api import compile_trainer
    from graphkiln.memory.budget import BudgetError
    from graphkiln.runtime.collectives.rounds import PeerLostError, RankError
    from graphkiln.serving.export import export
    from graphkiln.serving.generation.generator import Generator
    from graphkiln.serving.session import Session
    from graphkiln.training.api import train_step
    from graphkiln.training.distributed.embedding import SplitEmbedding
    from graphkiln.training.distributed.state import whole_state_dict
    from graphkiln.training.optimizers.lamb import Lamb

__all__ = [
    "BudgetError",
    "Generator",
    "InputError",
    "Lamb",
    "ModelError",
    "PeerLostError",
    "RankError",
    "Report",
    "Session",
    "SplitEmbedding",
    "Unsupported",
    "Verdict",
    "WatchError",
    "check",
    "compile_trainer",
    "dump",
    "explain",
    "export",
    "op_by_op",
    "profile",
    "replace_onnxruntime",
    "train_step",
    "watch",
    "whole_state_dict",
]

# Each name loads on first use, so that importing graphkiln imports neither torch nor LLVM.
_HOMES = {
    "BudgetError": "graphkiln.memory.budget",
    "Generator": "graphkiln.serving.generation.generator",
    "InputError": "graphkiln.frontends.errors",
    "Lamb": "graphkiln.training.optimizers.lamb",
    "ModelError": "graphkiln.frontends.errors",
    "PeerLostError": "graphkiln.runtime.collectives.rounds",
    "RankError": "graphkiln.runtime.collectives.rounds",
    "Report": "graphkiln.diagnostics.report",
    "Session": "graphkiln.serving.session",
    "SplitEmbedding": "graphkiln.training.distributed.embedding",
    "Unsupported": "graphkiln.frontends.torch.aten.fallbacks",
    "Verdict": "graphkiln.diagnostics.checking.verdict",
    "WatchError": "graphkiln.diagnostics.watchpoints",
    "check": "graphkiln.diagnostics.check",
    "compile_trainer": "graphkiln.integrations.trainers.api",
    "dump": "graphkiln.diagnostics.debugging",
    "explain": "graphkiln.diagnostics.explain",
    "export": "graphkiln.serving.export",
    "op_by_op": "graphkiln.frontends.torch.tracing.single_ops",
    "profile": "graphkiln.diagnostics.timeline",
    "replace_onnxruntime": "graphkiln.integrations.onnx_runtime",
    "train_step": "graphkiln.training.api",
    "watch": "graphkiln.diagnostics.debugging",
    "whole_state_dict": "graphkiln.training.distributed.state",
}

_accelerate.register()
_old_pickles.register()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'graphkiln' has no attribute {name!r}")
    try:
        with _collector.collector_paused():
            return _pickling.public(getattr(importlib.import_module(_HOMES[name]), name))
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError(
            f"graphkiln.{name} needs PyTorch, which is not installed. Run: pip install torch", name="torch"
        ) from None


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
