"""Holds Dynamo's emulation of NumPy to NumPy's own results.

Dynamo turns arrays and NumPy scalars into tensors, and NumPy's functions into PyTorch's. That is kept for plain
arithmetic, where both give the same type. All else runs in NumPy itself.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from graphkiln.compat import dynamo
from graphkiln.frontends.torch.aten.fx_graphs import all_nodes, example_of, op_name
from graphkiln.frontends.torch.capture.retrace import Retrace
from graphkiln.frontends.torch.tracing.fake_inputs import example_size

_EQUAL_IN_TORCH = frozenset(
    """add sub subtract mul multiply truediv divide true_divide pow power neg negative pos abs absolute square sqrt exp
    expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh floor ceil maximum minimum clip
    iadd isub imul itruediv eq ne lt le gt ge and_ or_ invert isnan isinf isfinite where matmul dot outer sum prod mean
    max min amax amin cumsum any all getitem reshape transpose squeeze expand_dims ravel flatten concatenate stack copy
    astype array asarray zeros ones full eye zeros_like ones_like full_like arange tril triu float32 float64 int32
    int64""".split()  # noqa: SIM905
)
_CONVERSIONS = "tensor", "as_tensor", "asarray", "new_tensor"


def _is_emulated(node: fx.Node) -> bool:
    return isinstance(node.target, dynamo.NUMPY_WRAPPERS) or node.target is dynamo.numpy_attr_wrapper


def _is_numpy(node: fx.Node) -> bool:
    source = getattr(node.meta.get("grapharg"), "source", None)
    is_array = _is_emulated(node) or isinstance(source, dynamo.NumpyTensorSource)
    return is_array and isinstance(example_of(node), torch.Tensor)


def uses_numpy(module: fx.GraphModule, translator: Any) -> bool:
    has_input = any(isinstance(source, dynamo.NumpyTensorSource) for source in translator.output.input_source_to_var)
    return has_input or any(map(_is_emulated, all_nodes(module)))


def _numpy_dtype(tensor: torch.Tensor) -> Any:
    return np.dtype(str(tensor.dtype).removeprefix("torch."))


def _stand_in(node: fx.Node) -> Any:
    value = example_of(node)
    if isinstance(value, torch.Tensor):
        return np.zeros([example_size(size, 1) for size in value.shape], _numpy_dtype(value))[()]
    return 1.0 if isinstance(value, torch.SymFloat) else example_size(value, 1)


def _is_faithful(node: fx.Node, result: Any) -> bool:
    """NumPy's result types follow from its operands' types alone, so zeros show them."""
    target: Any = node.target
    name = target.__name__.removeprefix("wrapped_")
    is_function = isinstance(target, dynamo.numpy_to_tensor_wrapper)
    if name == "item":
        return len(node.args) == 1
    if name not in _EQUAL_IN_TORCH or (is_function and "random" in target.f.__module__):
        return False
    if not isinstance(result, torch.Tensor) or (name == "arange" and result.is_floating_point()):
        return False
    try:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), _stand_in)
        function = getattr(np, name) if is_function else getattr(target, "op", None)
        with warnings.catch_warnings(action="ignore"):
            expected = function(*args, **kwargs) if function else getattr(args[0], name)(*args[1:], **kwargs)
    except Exception:
        return False
    is_same_kind = isinstance(expected, np.ndarray if result.ndim else np.generic)
    return is_same_kind and (expected.dtype, expected.ndim) == (_numpy_dtype(result), result.ndim)


def _cast_before(node: fx.Node, operand: fx.Node, dtype: torch.dtype, evaluate: Callable[[fx.Node], Any]) -> fx.Node:
    with node.graph.inserting_before(node):
        cast = node.graph.call_method("to", (operand, dtype))
    cast.meta = {**node.meta}
    cast.meta["example_value"] = evaluate(cast)
    return cast


def _promote_as_numbers(node: fx.Node, scalars: Sequence[fx.Node], evaluate: Callable[[fx.Node], Any]) -> None:
    """PyTorch takes a NumPy scalar as a Python number, which never widens a tensor of its own kind."""
    tensors = [example_of(operand) for operand in node.all_input_nodes if operand not in scalars]
    tensors = [tensor for tensor in tensors if isinstance(tensor, torch.Tensor)]
    tensors = [tensor for tensor in tensors if tensor.dtype is not torch.bool] or tensors
    for scalar in scalars if tensors else ():
        dtype = torch.result_type(tensors[0], _stand_in(scalar).item())
        if dtype is torch.result_type(tensors[0], example_of(scalar)):
            continue
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        node.replace_input_with(scalar, _cast_before(node, scalar, wide, evaluate))
        if wide is not dtype and getattr(result := evaluate(node), "dtype", None) is wide:
            with node.graph.inserting_before(node):
                widened = node.graph.node_copy(node)
            widened.meta["example_value"] = result
            node.op, node.target, node.args, node.kwargs = "call_method", "to", (widened, dtype), {}
            return


def _fake_value(retrace: Retrace, stock: Callable[..., Any], node: fx.Node, *args: Any, **kwargs: Any) -> Any:
    def evaluate(call: fx.Node) -> Any:
        return stock(call, *args, **kwargs)

    name = op_name(node)
    if isinstance(node.target, dynamo.NUMPY_WRAPPERS):
        result = evaluate(node)
        if not _is_faithful(node, result):
            retrace.refuse(f"NumPy's {name.removeprefix('wrapped_')} may differ from PyTorch's emulation of it")
        return result
    if not _is_emulated(node) and name not in (*_CONVERSIONS, "getitem", "setitem"):
        operands = list(filter(_is_numpy, node.all_input_nodes))
        if any(example_of(operand).ndim for operand in operands) and len(node.all_input_nodes) > 1:
            retrace.refuse(f"{name} mixes a tensor with a NumPy array")
        _promote_as_numbers(node, [operand for operand in operands if not example_of(operand).ndim], evaluate)
    return evaluate(node)


def _python_type(stock: Callable[[Any], type], variable: Any) -> type:
    node = variable.as_proxy().node
    is_scalar = _is_numpy(node) and not example_of(node).ndim
    return _numpy_dtype(example_of(node)).type if is_scalar else stock(variable)


def follow_numpy(retrace: Retrace) -> None:
    dynamo.patch_until_compiled(dynamo.patch_fake_value, functools.partial(_fake_value, retrace))
    dynamo.patch_until_compiled(dynamo.patch_array_type, _python_type)


def with_numpy_scalars(run: Callable[..., Any], module: fx.GraphModule) -> Callable[..., Any]:
    """Makes NumPy scalars of those results of the graph that Dynamo would give as arrays with no axes."""
    results: Any = module.graph.output_node().args[0]
    scalars = {i for i, x in enumerate(results) if isinstance(x, fx.Node) and _is_numpy(x) and not example_of(x).ndim}

    def run_and_convert(*inputs: Any) -> list[Any]:
        return [value.numpy(force=True)[()] if i in scalars else value for i, value in enumerate(run(*inputs))]

    return run_and_convert if scalars else run
