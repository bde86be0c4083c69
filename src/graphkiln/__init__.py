"""graphkiln compiles tensor programs, up to a whole training step, into fused native kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from graphkiln import _accelerate

if TYPE_CHECKING:
    from graphkiln.diagnostics.report import Report
    from graphkiln.diagnostics.timeline import profile
    from graphkiln.diagnostics.verdict import Verdict
    from graphkiln.diagnostics.watchpoints import WatchError
    from graphkiln.frontends.check import check
    from graphkiln.frontends.debugging import dump, watch
    from graphkiln.frontends.explain import explain
    from graphkiln.frontends.sessions.export import export
    from graphkiln.frontends.sessions.session import Session
    from graphkiln.frontends.torch.distributed.embedding import SplitEmbedding
    from graphkiln.frontends.torch.distributed.state import whole_state_dict
    from graphkiln.frontends.torch.fallbacks import Unsupported
    from graphkiln.frontends.torch.single_ops import op_by_op
    from graphkiln.frontends.torch.training.lamb import Lamb
    from graphkiln.frontends.torch.training.step import train_step
    from graphkiln.memory.budget import BudgetError
    from graphkiln.runtime.collectives.rounds import PeerLostError, RankError
    from graphkiln.saved.errors import InputError, ModelError

__version__ = "0.1.0"
__all__ = [
    "BudgetError",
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
    "dump",
    "explain",
    "export",
    "op_by_op",
    "profile",
    "train_step",
    "watch",
    "whole_state_dict",
]

# Each name loads on first use, so that importing graphkiln imports neither torch nor LLVM.
_HOMES = {
    "BudgetError": "graphkiln.memory.budget",
    "InputError": "graphkiln.saved.errors",
    "Lamb": "graphkiln.frontends.torch.training.lamb",
    "ModelError": "graphkiln.saved.errors",
    "PeerLostError": "graphkiln.runtime.collectives.rounds",
    "RankError": "graphkiln.runtime.collectives.rounds",
    "Report": "graphkiln.diagnostics.report",
    "Session": "graphkiln.frontends.sessions.session",
    "SplitEmbedding": "graphkiln.frontends.torch.distributed.embedding",
    "Unsupported": "graphkiln.frontends.torch.fallbacks",
    "Verdict": "graphkiln.diagnostics.verdict",
    "WatchError": "graphkiln.diagnostics.watchpoints",
    "check": "graphkiln.frontends.check",
    "dump": "graphkiln.frontends.debugging",
    "explain": "graphkiln.frontends.explain",
    "export": "graphkiln.frontends.sessions.export",
    "op_by_op": "graphkiln.frontends.torch.single_ops",
    "profile": "graphkiln.diagnostics.timeline",
    "train_step": "graphkiln.frontends.torch.training.step",
    "watch": "graphkiln.frontends.debugging",
    "whole_state_dict": "graphkiln.frontends.torch.distributed.state",
}

_accelerate.register()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'graphkiln' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(_HOMES[name]), name)
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError(
            f"graphkiln.{name} needs PyTorch, which is not installed. Run: pip install torch", name="torch"
        ) from None


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
