"""The internals of Dynamo, the bytecode tracer behind `torch.compile`. Importing this module imports Dynamo."""

from collections.abc import Callable
from typing import Any

from graphkiln.compat.patches import compile_lock
from graphkiln.compat.probes import probe

with probe():
    from torch._dynamo.exc import TorchDynamoException
with probe():
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchRuntimeError
with probe():
    from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase

    # The translator of the outermost frame that this thread is compiling.
    current_translator = InstructionTranslator.current_tx
with probe():
    from torch._dynamo.variables import ConstantVariable, TensorVariable, TorchInGraphFunctionVariable
with probe():
    from torch._dynamo.source import ConstantSource


def call_before_first_trace(backend: Callable[..., Any], function: Callable[[], None]) -> None:
    """From PyTorch 2.15, `torch.compile` calls the function when it is given this backend."""
    vars(backend)["_dynamo_backend_init"] = function
