"""The internals of Dynamo, the bytecode tracer behind `torch.compile`. Importing this module imports Dynamo."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, NoReturn

import torch
from torch import fx

from graphkiln.compat.patches import PatchPoint, Replacement, compile_lock, decomposition_patched, patch_point
from graphkiln.compat.probes import probe, require, require_in_source

with probe():
    from torch._dynamo.exc import TorchDynamoException
with probe():
    from torch._dynamo import exc
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchRuntimeError

    FAKE_FAILURES = TorchRuntimeError, IndexError  # Dynamo wraps every other error of a fake kernel.

    def unobserved(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Some releases let the traced code catch a fake kernel's failure, as a `RuntimeError` whatever eager does."""
        try:
            return function(*args, **kwargs)
        except getattr(exc, "FakeTensorObservedException", ()) as error:
            raise TorchRuntimeError(f"RuntimeError when making fake tensor call\n{error}", error.real_stack) from None


with probe():
    from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase

    # The translator of the outermost frame that this thread is compiling.
    current_translator = InstructionTranslator.current_tx
with probe():
    from torch._dynamo.variables import ConstantVariable, TensorVariable, TorchInGraphFunctionVariable
    from torch._dynamo.variables.tensor import SymNodeVariable
with probe():
    from torch._dynamo.source import ConstantSource
with probe():
    from torch._dynamo.exc import Unsupported as GraphBreak
with probe():
    from torch._dynamo.variables import UserDefinedObjectVariable
    from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
    from torch._dynamo.variables.misc import AutogradFunctionContextVariable

    def is_old(variable: Any) -> bool:
        """Whether its object was there before the frame began."""
        return isinstance(variable.mutation_type, AttributeMutationExisting | ValueMutationExisting)


with probe():
    from torch._dynamo.guards import _get_closure_vars as guard_helpers
with probe():
    from torch._dynamo.source import NumpyTensorSource
    from torch._dynamo.utils import (
        numpy_attr_wrapper,
        numpy_method_wrapper,
        numpy_operator_wrapper,
        numpy_to_tensor_wrapper,
    )

    NUMPY_WRAPPERS = numpy_to_tensor_wrapper, numpy_method_wrapper, numpy_operator_wrapper

with probe():
    from torch._dynamo.output_graph import SubgraphTracer

    patch_proxy_creation = patch_point(SubgraphTracer, "create_proxy")
with probe():
    from torch._dynamo.side_effects import SideEffects
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase
    from torch._dynamo.variables import TensorVariable

    patch_instruction_step = patch_point(InstructionTranslatorBase, "step")
    patch_attribute_store = patch_point(SideEffects, "store_attr", "item", "name")
    patch_mutation = patch_point(SideEffects, "mutation")
    patch_hook_registration = patch_point(TensorVariable, "_method_register_hook")
with probe():
    from torch._dynamo.variables import ConstantVariable, VariableTracker
    from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable
    from torch._dynamo.variables.higher_order_ops import dynamo_allow_side_effects_in_hop as side_effects_allowed

    patch_checkpoint_call = patch_point(CheckpointHigherOrderVariable, "_call_function", "tx", "args", "kwargs")

    def traced_attribute(tx: Any, owner: Any, name: str) -> Any:
        """The variable for an attribute, as the trace has it now."""
        return VariableTracker.build(tx, getattr).call_function(tx, [owner, ConstantVariable.create(name)], {})

    def forget_attribute_store(effects: Any, owner: Any, name: str) -> None:
        """The compiled code will not set the attribute, and later reads see the real object's."""
        stores = require(effects, "store_attr_mutations")
        del stores[owner][name]
        if not stores[owner]:
            del stores[owner]


with probe():
    from torch._dynamo.variables import TorchInGraphFunctionVariable
    from torch._dynamo.variables.ctx_manager import NullContextVariable

    patch_torch_call = patch_point(TorchInGraphFunctionVariable, "call_function", "tx", "args", "kwargs")
with probe():
    from torch._dynamo.source import AttrSource
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase
    from torch._dynamo.variables import VariableTracker

    patch_inlining = patch_point(InstructionTranslatorBase, "inline_user_function_return", "fn")

    def traced_global(tx: Any, function: Callable[..., Any]) -> Any:
        """The variable for a function of a module."""
        return VariableTracker.build(tx, function, AttrSource(tx.import_source(function.__module__), function.__name__))


with probe():
    from torch._dynamo.variables import UserMethodVariable

    patch_method_hasattr = patch_point(UserMethodVariable, "call_obj_hasattr", "tx", "name")
with probe():
    from torch._dynamo.variables import RemovableHandleVariable

    patch_hook_handle_call = patch_point(RemovableHandleVariable, "call_method")

    def is_hook_in_graph(handle: Any) -> bool:
        """Dynamo registers any other hook after the graph has run."""
        return require(handle, "idx") is None


with probe():
    from torch._dynamo.variables import NumpyNdarrayVariable, builder

    patch_fake_value = patch_point(builder, "get_fake_value", "node")
    patch_array_type = patch_point(NumpyNdarrayVariable, "python_type")
with probe():
    from torch._dynamo.utils import proxy_args_kwargs
    from torch._dynamo.variables.builder import wrap_fx_proxy
    from torch._dynamo.variables.misc import AutogradFunctionVariable, produce_trampoline_autograd_apply

    patch_function_apply = patch_point(AutogradFunctionVariable, "call_apply", "tx", "args", "kwargs")

    def opaque_apply(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        """Puts a call of a custom autograd function in the graph, without tracing its methods."""
        call = produce_trampoline_autograd_apply(variable.fn_cls)
        return wrap_fx_proxy(tx, tx.output.create_proxy("call_function", call, *proxy_args_kwargs(args, kwargs)))


with probe():
    from torch._dynamo import output_graph
    from torch._dynamo.symbolic_convert import InstructionTranslator

    _MARK = require_in_source(output_graph, "compile_subgraph_reason")

    def translator_of(module: fx.GraphModule) -> Any:
        """The translator of the frame being compiled if the graph is Dynamo's, or else False."""
        return hasattr(module, _MARK) and require(InstructionTranslator, "current_tx")()


with probe():
    from torch._dynamo.exc import unimplemented

    def break_graph(why: str) -> NoReturn:
        unimplemented(gb_type=why, context="", explanation="graphkiln leaves this to eager PyTorch.", hints=[])


with probe():
    from torch._dynamo.exc import TensorifyScalarRestartAnalysis
    from torch._dynamo.symbolic_convert import InstructionTranslator

    def restart_trace(why: str) -> NoReturn:
        """Call it from a backend, to have the frame traced again."""
        InstructionTranslator.current_tx().speculation_log.clear()  # The next trace takes other turns.
        # Dynamo takes any other kind of restart for a failure of the backend.
        raise TensorifyScalarRestartAnalysis(restart_reason=why)


with probe():
    from torch._dynamo.callback import callback_handler

    _frame_patches = ExitStack()  # Dynamo compiles one frame at a time.

    def enter_until_compiled(context: AbstractContextManager[None]) -> None:
        """Call it while Dynamo compiles a frame."""
        if _remove_patches not in callback_handler.end_callbacks:
            callback_handler.register_end_callback(_remove_patches)
        _frame_patches.enter_context(context)

    def patch_until_compiled(point: PatchPoint, replacement: Replacement) -> None:
        enter_until_compiled(point(replacement))

    def _remove_patches(_: Any) -> None:
        callback_handler.remove_end_callback(_remove_patches)
        _frame_patches.close()


with probe():
    from torch._dynamo.callback import CallbackTrigger, callback_handler
    from torch._dynamo.output_graph import OutputGraph

    resets: list[None] = []  # one for each `torch.compiler.reset`, once `call_before_each_frame` has been called

    def call_before_each_frame(function: Callable[[str | None], None]) -> None:
        """From now on, calls it with the backend's name before Dynamo first traces a frame."""

        def start(arguments: Any) -> None:
            traces = itertools.count()

            def new_graph(stock: Callable[..., None], graph: Any, *args: Any, **kwargs: Any) -> None:
                stock(graph, *args, **kwargs)
                if not next(traces):
                    function(getattr(graph.compiler_fn, "__name__", None))

            if arguments.callback_trigger is CallbackTrigger.DYNAMO:
                patch_until_compiled(patch_point(OutputGraph, "__init__"), new_graph)

        def clear(stock: Callable[[], None] = callback_handler.clear) -> None:
            stock()
            resets.append(None)
            callback_handler.register_start_callback(start)

        callback_handler.register_start_callback(start)
        vars(callback_handler)["clear"] = clear  # `torch.compiler.reset` calls it.


with probe():
    from torch._dynamo.output_graph import OutputGraph
    from torch._dynamo.variables import LazyVariableTracker

    def _realize_unless_passed_on(stock: Callable[..., Any], kind: type, value: Any, *args: Any, **kwargs: Any) -> Any:
        return value if getattr(value, "source", None) else stock(kind, value, *args, **kwargs)

    def _values_to_restore(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with patch_point(LazyVariableTracker, "realize_all")(_realize_unless_passed_on):
            return stock(*args, **kwargs)

    def leave_unread_items_unguarded() -> None:
        """At a graph break, Dynamo guards each tensor in a container that the frame only passes on, such as labels."""
        patch_until_compiled(patch_point(OutputGraph, "_get_stack_values_to_restore"), _values_to_restore)


with probe():
    from torch._dynamo import symbolic_convert

    def debug_texts_skipped() -> AbstractContextManager[None]:
        """Dynamo tokenizes each traced file, to name a function in a text that only its own log shows."""
        return patch_point(symbolic_convert, "get_funcname")(lambda *_: None)


with probe():
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables import dicts

    def _with_latest_writes(stock: Callable[..., Any], attributes: Any, *args: Any) -> Any:
        if "side_effects" in vars(attributes):
            attributes.side_effects = InstructionTranslator.current_tx().output.side_effects
        return stock(attributes, *args)

    def follow_attribute_writes() -> None:
        """Some releases miss what is written to an object's attributes after a branch, a loop or a custom function."""
        if kind := getattr(dicts, "SideEffectsProxyDict", None):
            for name in ("__getitem__", "__setitem__", "__delitem__", "__contains__", "__len__", "__iter__"):
                patch_until_compiled(patch_point(kind, name), _with_latest_writes)


def patch_recurrent_rule(kind: str, replacement: Replacement) -> AbstractContextManager[None]:
    """Replaces the rule that unrolls an op such as "lstm" while Dynamo finds the shapes of its results."""
    return decomposition_patched(getattr(torch.ops.aten, kind).input, replacement)


def recompile_reason() -> str | None:
    """Why the current frame is being compiled again. Only reports need it, so they do without if it has moved."""
    with suppress(AttributeError):
        return torch._dynamo.utils.get_metrics_context()._metrics.get("recompile_reason")
    return None


def past_graph_breaks() -> list[Any]:
    """The reasons for all graph breaks so far. Only reports need them, too."""
    return getattr(torch._dynamo.utils, "graph_break_reasons", [])


GLOBAL_HOOKS = (
    "_global_forward_pre_hooks",
    "_global_forward_hooks",
    "_global_backward_pre_hooks",
    "_global_backward_hooks",
)


with probe():
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    def guard_module_hooks() -> None:
        """Makes Dynamo compile again when a module gains a hook. By default it goes on without calling it.

        Call it from a backend. It affects only the graph that is being compiled.
        """
        try:
            translator = require(InstructionTranslator, "current_tx")()
        except AttributeError:  # Dynamo is not tracing, and says so by this or by None.
            return
        skipped = require(GuardBuilder, "EMPTY_NN_MODULE_HOOKS_DICT")
        guards = translator.output.guards if translator else ()
        if sources := {guard.originating_source for guard in guards if guard.create_fn is skipped}:
            for name in GLOBAL_HOOKS:
                require(torch.nn.modules.module, name)
            modules = translator.import_source("torch.nn.modules.module")
            sources |= {AttrSource(modules, name) for name in GLOBAL_HOOKS}
            install_guard(*(source.make_guard(require(GuardBuilder, "SEQUENCE_LENGTH")) for source in sources))


with probe():
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource

    def _match_sign_of_zero(builder: Any, guard: Any) -> None:
        if type(value := builder.get(guard)) is float and value == 0:
            text = CallFunctionNoArgsSource(AttrSource(guard.originating_source, "hex"))
            builder.EQUALS_MATCH(text.make_guard(GuardBuilder.EQUALS_MATCH))

    def guard_signs_of_zeros(module: fx.GraphModule) -> None:
        """Makes Dynamo compile again when a constant 0.0 becomes -0.0. Its own guard compares with `==`."""
        if translator := translator_of(module):
            by_equality = require(GuardBuilder, "EQUALS_MATCH"), require(GuardBuilder, "CONSTANT_MATCH")
            for guard in [guard for guard in translator.output.guards if guard.create_fn in by_equality]:
                install_guard(guard.originating_source.make_guard(_match_sign_of_zero))


# The one op of Inductor's that Dynamo puts in the graphs of any backend. If it is not defined, it needs no lowering.
FUSED_MULTIPLY_ADD = ""
with suppress(ImportError):
    import torch._inductor.inductor_prims

    FUSED_MULTIPLY_ADD = "prims.fma" if hasattr(torch.ops.prims, "fma") else ""
