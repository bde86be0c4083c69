"""`graphkiln.replace_onnxruntime`: makes a program that imports onnxruntime run its models on graphkiln."""

import sys
import warnings
from types import ModuleType
from typing import Any

from graphkiln.frontends.errors import ModelError
from graphkiln.serving.onnx_runtime.io_binding import IOBinding
from graphkiln.serving.session import Session

_DEFINITIONS = "onnxruntime.capi"  # Its modules keep the original classes.


class InferenceSession(Session):
    """A session, or with a warning one of ONNX Runtime's, for a model that graphkiln cannot open."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        session = super().__new__(cls)
        if cls is not InferenceSession or not (args or kwargs):  # A subclass opens its own model, and so does a pickle.
            return session
        options = args[1] if len(args) > 1 else kwargs.get("sess_options")
        if not getattr(options, "optimized_model_filepath", ""):  # Its optimiser opens a session to write that file.
            try:
                Session.__init__(session, *args, **kwargs)
                return session
            except ModelError as error:
                warnings.warn(f"{error} ONNX Runtime runs this model instead.", stacklevel=2)
        return _stock().InferenceSession(*args, **kwargs)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if type(self) is not InferenceSession or not (args or kwargs):
            super().__init__(*args, **kwargs)


def _stock() -> Any:
    from onnxruntime.capi import onnxruntime_inference_collection

    return onnxruntime_inference_collection


def replace_onnxruntime() -> None:
    """From now on `onnxruntime.InferenceSession` opens graphkiln's sessions, also in modules that have imported it."""
    stock = _stock()
    InferenceSession.register(stock.InferenceSession)
    replacements = {"InferenceSession": InferenceSession, "IOBinding": IOBinding}
    for name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and not name.startswith(_DEFINITIONS):
            namespace = object.__getattribute__(module, "__dict__")  # A lazy module would load on any other look.
            namespace.update(
                {key: new for key, new in replacements.items() if namespace.get(key) is getattr(stock, key)}
            )
