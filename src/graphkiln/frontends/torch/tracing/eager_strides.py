"""Gives a fake result the strides of eager's, for the ops whose fake kernels only guess them.

Strides decide whether a later `reshape` copies, and so what a later write changes. The real kernel is asked, on tiny
tensors that are laid out like the operands.
"""

from collections import Counter
from typing import Any

import torch
from torch import fx
from torch._prims_common import suggest_memory_format
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from graphkiln.frontends.torch.aten.fx_graphs import example_of
from graphkiln.frontends.torch.aten.schemas import Overload, leaves, map_leaves
from graphkiln.frontends.torch.lowerings.registry import overloads_named
from graphkiln.frontends.torch.tracing.fake_inputs import example_size

_GUESSED = frozenset(
    overloads_named(
        "index.Tensor log_sigmoid_forward floor_divide native_batch_norm _native_batch_norm_legit "
        "_native_batch_norm_legit_no_training _native_batch_norm_legit_functional "
        "logical_and.default logical_or.default logical_xor.default"
    )
)


def call_fake(op: Overload, args: Any, kwargs: Any) -> Any:
    result = op(*args, **kwargs)
    if op is torch.ops.aten.native_group_norm.default and args[0].is_cpu:  # PyTorch 2.14 forgets channels-last.
        return torch.empty_like(result[0], memory_format=suggest_memory_format(args[0])), *result[1:]
    is_map = torch.Tag.pointwise in getattr(op, "tags", ()) and not op._schema.is_mutable
    if op not in _GUESSED and not is_map:
        return result
    tensors = [each for each in leaves(args) if isinstance(each, torch.Tensor)]
    if op not in _GUESSED and (len(tensors) < 2 or not any(map(_is_expanded, tensors))):
        return result
    if not all(each.is_cpu for each in tensors) or all(_order(each) == list(range(each.ndim)) for each in tensors):
        return result
    small = map_leaves(lambda each: _Miniature(each) if isinstance(each, torch.Tensor) else each, args)
    with _disable_current_modes():
        real = op(*map_leaves(_made, small), **kwargs)
    return tree_map(_laid_out_as, result, real)


def keep_output_strides(module: fx.GraphModule) -> None:
    """AOTAutograd replaces an in-place op by one with a contiguous result, so such an output is copied back."""
    graph, output = module.graph, module.graph.output_node()
    ends = {node: example_of(node) for node in (*graph.find_nodes(op="placeholder"), *output.all_input_nodes)}
    tensors = {node: x for node, x in ends.items() if isinstance(x, torch.Tensor) and x.layout is torch.strided}
    owners = Counter(id(x.untyped_storage()) for x in tensors.values())
    for node, x in tensors.items():
        is_own = node.op != "placeholder" and owners[id(x.untyped_storage())] == 1 and not x._is_view()
        if is_own and not x.is_inference() and x._version and _order(x) != list(range(x.ndim)):
            with graph.inserting_before(output):
                place = graph.call_method("size", (node,)), _order(x)
                empty = graph.call_function(torch.empty_permuted, place, {"dtype": x.dtype, "device": x.device})
                copy = graph.call_method("copy_", (empty, node))
            output.replace_input_with(node, copy)
            module.recompile()


def _is_expanded(x: torch.Tensor) -> bool:
    return x.layout is torch.strided and 0 in map(example_size, x.stride())


def _order(x: torch.Tensor) -> list[int]:
    """The axes from outermost to innermost."""
    return sorted(range(x.ndim), key=lambda axis: (-example_size(x.stride(axis)), example_size(x.shape[axis]) == 1))


class _Miniature:
    """Keeps a tensor's order of axes, its gaps and its repeats."""

    def __init__(self, x: torch.Tensor) -> None:
        sizes, self.dtype = list(map(example_size, x.shape)), x.dtype
        self.shape, self.strides = [min(max(size, 1), 2) for size in sizes], [0] * x.ndim
        step = dense_step = 1
        for axis in reversed(_order(x)):
            if stride := example_size(x.stride(axis)):
                self.strides[axis] = step = step + (stride > dense_step)
                step, dense_step = step * self.shape[axis], stride * sizes[axis]


def _made(value: Any) -> Any:
    if not isinstance(value, _Miniature):
        return 1 if isinstance(value, torch.SymInt | torch.SymFloat) else value
    memory = torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device="cpu")
    # -1 is both an index into any axis and a divisor.
    return memory.fill_(-1 if value.dtype.is_signed else 1)


def _laid_out_as(fake: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    if fake.ndim != real.ndim or _order(fake) == _order(real):
        return fake
    return torch.empty_permuted(fake.shape, _order(real), dtype=fake.dtype, device=fake.device)
