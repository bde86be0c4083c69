"""Argument checks that eager's kernels make and fake tensors skip. A call that fails one is left to eager."""

import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true, sym_eq

from graphkiln.compat.dispatch import TorchDispatchMode
from graphkiln.compat.operators import GROUP_NORM_REFUSES_GAPS
from graphkiln.compat.tensors import is_non_overlapping_and_dense_or_false, suggest_memory_format
from graphkiln.frontends.torch.aten.fallbacks import Unsupported
from graphkiln.frontends.torch.aten.fx_graphs import example_of, op_name
from graphkiln.frontends.torch.aten.layouts import Layout
from graphkiln.frontends.torch.aten.schemas import Overload, by_name, tensors_in, written_names
from graphkiln.frontends.torch.tracing.fake_inputs import example_size
from graphkiln.ir import DType

aten = torch.ops.aten
_WRITING_OPERATORS = {
    operator.setitem,
    *(function for name, function in vars(operator).items() if name.startswith("__i")),
}
_MAKE_COMPLEX = aten.complex.default, aten.complex.out, aten.polar.default, aten.polar.out
_DECOMPOSITIONS = "linalg_eig", "linalg_eigh", "linalg_svd", "svd", "svd_lowrank", "pca_lowrank"


def _tensors(values: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(values) if tensor.layout is torch.strided]


def _share_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()


def _clash(op: Overload, target: torch.Tensor, source: torch.Tensor) -> bool:
    """As in eager, only dense tensors are compared, and an elementwise op may read the very elements that it writes."""
    if not _share_storage(target, source) or not all(map(is_non_overlapping_and_dense_or_false, (target, source))):
        return False
    starts = [x.storage_offset() * x.element_size() for x in (target, source)]
    ends = [start + x.numel() * x.element_size() for start, x in zip(starts, (target, source), strict=True)]
    if any(guard_or_false(end <= start) for end in ends for start in starts):
        return False
    is_elementwise = torch.Tag.pointwise in op.tags or op is aten.copy_.default
    places = [(start, end, *x.stride()) for start, end, x in zip(starts, ends, (target, source), strict=True)]
    return not (is_elementwise and target.ndim == source.ndim and guard_or_false(sym_eq(*places)))


def require_accepted(op: Overload, args: Any, kwargs: Any) -> None:
    if written := written_names(op):
        named = by_name(op, args, kwargs)
        targets = _tensors([named.get(name) for name in written])
        sources = _tensors([value for name, value in named.items() if name not in written])
        is_checked = op.namespace == "aten" and "_foreach" not in op.name()
        if is_checked and any(_clash(op, target, source) for target in targets for source in sources):
            raise Unsupported(f"{op} writes over a part of its own operand")
        needed = args[0].dtype if op is aten.aminmax.out else torch.int64 if op is aten.multinomial.out else None
        if needed and any(target.dtype != needed for target in targets):
            raise Unsupported(f"{op} writes to another dtype")
    if op in _MAKE_COMPLEX and len({x.dtype.to_real() for x in _tensors((args, kwargs))}) > 1:
        raise Unsupported(f"{op} is given tensors of different precisions")
    if op in (aten.index_add.default, aten.index_add_.default) and args[3].ndim:
        x, axis, source = args[0], args[1] % max(args[0].ndim, 1), args[3]
        others = [(*tensor.shape[:axis], *tensor.shape[axis + 1 :]) for tensor in (x, source)]
        if len(others[0]) != len(others[1]) or not guard_or_true(sym_eq(*others)):
            raise Unsupported(f"{op} is given a source of another shape")
    needs_no_gaps = op is aten.native_group_norm.default and GROUP_NORM_REFUSES_GAPS
    if needs_no_gaps and not args[0].is_contiguous(memory_format=suggest_memory_format(args[0])):
        raise Unsupported(f"{op} is given a tensor with gaps")


class _Checker(TorchDispatchMode):
    def __torch_dispatch__(self, op: Overload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        require_accepted(op, args, kwargs or {})
        return op(*args, **(kwargs or {}))


def _writes(node: fx.Node) -> bool:
    return op_name(node).endswith("_") or node.target in _WRITING_OPERATORS or "out" in node.kwargs


def written_tensors(node: fx.Node) -> list[torch.Tensor]:
    """The examples of what a call in Dynamo's graph changes in place."""
    if not node.op.startswith("call") or not (_writes(node) or node.kwargs.get("inplace")):
        return []
    return _tensors(fx.node.map_arg(node.kwargs.get("out", node.args[:1]), example_of))


def _is_window(node: Any) -> bool:
    """Whether it is a result of `unfold`, or a view of one."""
    while isinstance(node, fx.Node) and node.args and isinstance(base := node.args[0], fx.Node):
        if not any(_share_storage(a, b) for a in _tensors(example_of(node)) for b in _tensors(example_of(base))):
            return False
        if op_name(node) == "unfold":
            return True
        node = base
    return False


def require_distinct_outputs(module: fx.GraphModule) -> None:
    """AOTAutograd gives a wrong gradient through a result whose windows overlap. An expanded one is safe."""
    for x in _tensors([example_of(node) for node in module.graph.output_node().all_input_nodes]):
        shape, strides = (tuple(map(example_size, sizes)) for sizes in (x.shape, x.stride()))
        moving = tuple(size if stride else 1 for size, stride in zip(shape, strides, strict=True))
        if x.requires_grad and Layout(DType.U8, moving, strides).may_overlap:
            raise Unsupported("a result that takes a gradient has overlapping elements")


def phase_checked_calls(module: fx.GraphModule) -> dict[fx.Node, str]:
    """Eager's backward pass refuses a loss that depends on the phase of complex vectors, and its trace does not."""
    return {
        node: "the gradient of a complex decomposition has a check that only eager makes"
        for node in module.graph.nodes
        if node.op.startswith("call") and op_name(node) in _DECOMPOSITIONS
        if any(x.is_complex() and x.requires_grad for x in _tensors(example_of(node)))
    }


def require_accepted_writes(module: fx.GraphModule) -> None:
    """For Dynamo's graph, since AOTAutograd hides which memory an op writes. It repeats the writes that may clash."""
    for node in module.graph.nodes:
        writes = _writes(node)
        if (writes or node.kwargs.get("inplace")) and _is_window(node.kwargs.get("out", next(iter(node.args), None))):
            raise Unsupported("a view from `unfold` is written to")  # AOTAutograd would zero what lies between windows.
        if node.op.startswith("call") and writes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), example_of)
            target, *others = _tensors([kwargs.get("out"), args, {**kwargs, "out": None}]) or [torch.empty(0)]
            if any(_share_storage(target, other) for other in others):
                function = getattr(torch.Tensor, node.target) if node.op == "call_method" else node.target
                with torch.no_grad(), _Checker():  # type: ignore[no-untyped-call]
                    function(*args, **kwargs)
