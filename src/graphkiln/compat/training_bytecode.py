"""Where `train_step` steers Dynamo's interpreter, and the variables that it puts on the interpreter's stack."""

from collections.abc import Callable
from typing import Any

from graphkiln.compat.patches import patch_point
from graphkiln.compat.probes import probe

with probe():
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase

    patch_call = patch_point(InstructionTranslatorBase, "call_function")
    patch_attribute_load = patch_point(InstructionTranslatorBase, "_load_attr")
    patch_formatting = patch_point(InstructionTranslatorBase, "_format_value")
with probe():
    from torch._dynamo.variables import (
        ConstDictVariable,
        LazyVariableTracker,
        ListVariable,
        StringFormatVariable,
        TupleVariable,
        VariableTracker,
    )

    class Loaded(VariableTracker):
        """An object that the compiled frame only passes on, and so needs no guard."""

        def __init__(self, value: Any = None, origin: Any = None) -> None:
            """It is loaded from `origin` at each call if that source is given, and is otherwise always `value`."""
            super().__init__()
            self.held: Callable[[], Any] = lambda: (value, origin)  # Dynamo searches attributes for variables.

        def reconstruct(self, codegen: Any) -> None:
            value, origin = self.held()
            codegen(origin) if origin else codegen.append_output(codegen.create_load_const_unchecked(value))

    patch_loading = patch_point(Loaded, "reconstruct")

    class Intercepted(VariableTracker):
        """A function whose calls go to `on_call(tx, args, kwargs)`."""

        def __init__(self, on_call: Callable[..., VariableTracker]) -> None:
            super().__init__()
            self.on_call = on_call

        def call_function(self, tx: Any, args: Any, kwargs: Any) -> VariableTracker:
            return self.on_call(tx, args, kwargs)

    class Promised(VariableTracker):
        """The result of a call that has not been made. Any use that Dynamo has for it breaks the graph."""

        def __init__(self, number: int) -> None:
            super().__init__()
            self.number = number

    def is_unread(variable: Any) -> bool:
        """Whether Dynamo has neither looked at the object nor put a guard on it."""
        return type.__instancecheck__(LazyVariableTracker, variable) and not variable.is_realized()

    def object_of(variable: Any) -> Any:
        """The real object behind a variable, or None."""
        if is_unread(variable):
            return variable.peek_value()
        attributes = vars(variable.realize())
        return attributes.get("value", attributes.get("fn"))
