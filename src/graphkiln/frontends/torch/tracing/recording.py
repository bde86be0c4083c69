"""The first phase of a trace: runs a function on fake tensors, and lists the ATen ops that it calls."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from graphkiln.compat import autograd, operators, tensors
from graphkiln.compat.dispatch import (
    BareDispatchMode,
    FakeTensor,
    dispatch_keys_preserved,
    enable_python_dispatcher,
    modes_disabled,
)
from graphkiln.compat.operators import HigherOrderOperator, decomposition_table
from graphkiln.frontends.torch.aten.fallbacks import Unsupported
from graphkiln.frontends.torch.aten.fx_interpreter import current_source
from graphkiln.frontends.torch.aten.layouts import DEVICE_TYPES, as_pairs, geometry_of, require_supported
from graphkiln.frontends.torch.aten.schemas import (
    Overload,
    by_name,
    functional_variant,
    is_query,
    leaves,
    map_leaves,
    positional_defaults,
    tensors_in,
    view_behind_copy,
    written_names,
)
from graphkiln.frontends.torch.lowerings import LOWERINGS, is_view
from graphkiln.frontends.torch.lowerings.registry import is_composite, is_lowered
from graphkiln.frontends.torch.tracing import complex_ops, corrections
from graphkiln.frontends.torch.tracing.control_ops import record_control
from graphkiln.frontends.torch.tracing.eager_checks import require_accepted
from graphkiln.frontends.torch.tracing.eager_strides import call_fake
from graphkiln.frontends.torch.tracing.fake_inputs import FakeInputs
from graphkiln.frontends.torch.tracing.recorded_ops import Assumption, RecordedOp, Recording, Snapshot
from graphkiln.ir.locations import BACKWARD, name_of

aten = torch.ops.aten
_LITERALS = aten.lift_fresh.default, aten.lift_fresh_copy.default


def record(function: Callable[..., Sequence[Any]], fakes: FakeInputs) -> Recording:
    recorder = _Recorder(fakes)
    inputs = recorder.new_snapshots(fakes.values)
    # Many C++ ops fix symbolic sizes to constants, and have Python versions that do not.
    with enable_python_dispatcher() if fakes.is_symbolic else nullcontext(), fakes.mode, recorder, _modes_kept():
        results = list(function(*fakes.values))
    recorder.note_assumptions()
    return Recording(inputs, recorder.calls, recorder.snapshots(results))


@contextmanager
def _modes_kept() -> Iterator[None]:
    """A graph enters and leaves `no_grad` and `autocast` by separate nodes, and an error may come between them."""
    dtypes, caches = {kind: torch.get_autocast_dtype(kind) for kind in DEVICE_TYPES}, torch.is_autocast_cache_enabled()
    depth = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    one_thread = torch.autograd.set_multithreading_enabled(False)  # A GPU's backward pass has a thread of its own.
    try:
        with dispatch_keys_preserved(), torch.set_grad_enabled(torch.is_grad_enabled()), one_thread:
            yield
    finally:
        for device_type, dtype in dtypes.items():
            torch.set_autocast_dtype(device_type, dtype)
        torch.set_autocast_cache_enabled(caches)
        torch.autocast_increment_nesting()
        while torch.autocast_decrement_nesting() > depth:
            pass


def _is_narrower(part: Any, whole: Any) -> bool:
    """Whether a decomposition has rounded more than the op itself does."""
    are_floats = all(isinstance(x, torch.Tensor) and x.is_floating_point() for x in (part, whole))
    return are_floats and torch.promote_types(part.dtype, whole.dtype) is not part.dtype


class _Recorder(BareDispatchMode):
    """A dispatch mode that lists ATen calls, and decomposes those that have no lowering."""

    supports_higher_order_operators = True

    def __init__(self, fakes: FakeInputs) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[RecordedOp | Assumption] = []
        self._assumed: set[Any] = set()
        self._assumption_count = 0
        self._fakes = fakes
        self._input_positions = {id(value): position for position, value in enumerate(fakes.values)}
        self._snapshots: dict[int, Snapshot] = {}
        self._forward_sources: dict[int | None, str] = {}  # by autograd's sequence number
        self._decomposing: set[tuple[Overload, str]] = set()

    def snapshots(self, value: Any) -> Any:
        return map_leaves(self._snapshot, value)

    def _snapshot(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in self._snapshots:
            raise Unsupported("a tensor is used that is neither an input nor computed from the inputs")
        return self._snapshots[id(value)]

    def new_snapshots(self, results: Any) -> list[Any]:
        flat = list(leaves(results))
        for leaf in flat:
            if isinstance(leaf, torch.Tensor):
                require_supported(leaf, takes_complex=True)
                self._snapshots[id(leaf)] = Snapshot(leaf)
        return [self._snapshot(leaf) for leaf in flat]

    def note_assumptions(self) -> None:
        shape_env = self._fakes.shape_env
        shape_env.pending_fresh_unbacked_symbols.clear()  # PyTorch's own tracing of a body would look for them.
        if shape_env.num_deferred_runtime_asserts > self._assumption_count:
            self._assumption_count = shape_env.num_deferred_runtime_asserts
            conditions = [check.expr for group in shape_env.deferred_runtime_asserts.values() for check in group]
            self.calls += [Assumption(condition) for condition in conditions if condition not in self._assumed]
            self._assumed.update(conditions)

    def new_number(self) -> Any:
        return self._fakes.shape_env.create_unbacked_symint()

    def body(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Recording:
        self.note_assumptions()
        outer, self.calls = self.calls, []
        try:
            given = self.new_snapshots(inputs)
            with self:
                results = function(*inputs)
            self.note_assumptions()
            return Recording(given, self.calls, self.snapshots(results))
        finally:
            self.calls = outer

    def add(self, op: Any, args: Sequence[Any], result: Any, kwargs: dict[str, Any] | None = None) -> Any:
        given, options = self.snapshots(list(args)), self.snapshots(kwargs or {})
        self.note_assumptions()
        self.calls.append(RecordedOp(op, given, options, self.new_snapshots(result), self._source()))
        return result

    def _is_foreign(self, op: Overload, args: Any, kwargs: Any) -> bool:
        """PyTorch makes examples of its own while it differentiates a body. Nothing of ours comes from them."""
        fakes = (leaf for leaf in leaves((args, kwargs)) if type(leaf) is FakeTensor)
        return any(id(fake) not in self._snapshots for fake in fakes) and not written_names(op)

    def _source(self) -> str | None:
        if source := current_source.get():
            self._forward_sources.setdefault(autograd.next_sequence_number() - 1, source)
            return source
        forward = self._forward_sources.get(autograd.running_sequence_number())
        return forward and forward + BACKWARD * bool(name_of(forward))

    def __torch_dispatch__(self, op: Overload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(op, HigherOrderOperator):
            return record_control(self, op, args, kwargs)
        if self._is_foreign(op, args, kwargs):
            return op(*args, **kwargs)
        if op is aten._assert_scalar.default and isinstance(args[0], torch.SymBool):
            return operators.check(args[0])  # Later ops may need to know it.
        require_accepted(op, args, kwargs)
        is_literal = op in _LITERALS and type(args[0]) is not FakeTensor
        if op is aten._assert_tensor_metadata.default:
            return op(*args, **kwargs)  # The fake kernel checks it.
        if not (is_literal or is_query(op)) and complex_ops.is_complex_call(op, args, kwargs):
            return self._complex(op, args, kwargs)
        if op in corrections.OPS:
            with self:
                if (result := corrections.OPS[op](*args, **kwargs)) is not NotImplemented:
                    return result
        if is_literal:
            return self._literal(args[0])
        if op is aten._local_scalar_dense.default and (number := self._constant_item(args[0])) is not None:
            return number
        if is_lowered(op):
            return self._record(op, args, kwargs)
        if is_query(op) and op not in (aten.item.default, aten.is_nonzero.default):
            return op(*args, **kwargs)
        if is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        if torch.Tag.inplace_view in op.tags:
            return self._view_in_place(op, args, kwargs)
        if is_view(op):
            return self._record(op, args, kwargs)
        rewrite = self._through_functional if functional_variant(op) else self._decomposed
        result = self._if_all_lowered(rewrite, op, args, kwargs)
        return self._record(op, args, kwargs) if result is NotImplemented else result

    def _complex(self, op: Overload, args: Any, kwargs: Any) -> Any:
        if op is aten.copy_.default or is_composite(op):
            with self:
                return (complex_ops.copy if op is aten.copy_.default else op.decompose)(*args, **kwargs)
        if op is aten._local_scalar_dense.default:
            raise Unsupported("a complex tensor becomes a Python number")
        if torch.Tag.inplace_view in op.tags:
            return self._view_in_place(op, args, kwargs)
        if op is aten._conj.default and isinstance(args[0], complex):  # in the gradient of a product with a number
            with self:
                return torch.full((), args[0].conjugate(), dtype=torch.complex128, device="cpu")
        if is_view(op):
            view, given = complex_ops.view_of_pairs(op, args)
            return self.add(view, given, op(*args, **kwargs))
        rewrite = self._through_functional if functional_variant(op) else self._by_parts
        if (result := self._if_all_lowered(rewrite, op, args, kwargs)) is not NotImplemented:
            return result
        if any(leaf.is_conj() for leaf in tensors_in([by_name(op, args, kwargs).get(x) for x in written_names(op)])):
            raise Unsupported("a conjugate view is written to")
        with self:
            args, kwargs = map_leaves(lambda x: x.resolve_conj() if isinstance(x, torch.Tensor) else x, [args, kwargs])
        is_generated = op in complex_ops.TRANSFORMS and complex_ops.is_generated(op, args)
        return self._record(op, args, kwargs, on_host=not is_generated)

    def _by_parts(self, op: Overload, args: Any, kwargs: Any) -> Any:
        if op not in complex_ops.RULES:
            return NotImplemented if op in complex_ops.TRANSFORMS else self._decomposed(op, args, kwargs)
        result = call_fake(op, args, kwargs)
        with self:
            value = complex_ops.RULES[op](op, result, *args, **kwargs)
            value = complex_ops.paired(value, result.shape) if isinstance(value, complex_ops.Parts) else value
        return value if value is NotImplemented else self.add(aten.clone.default, [value], result)

    def _record(self, op: Overload, args: Any, kwargs: Any, on_host: bool = False) -> Any:
        given, options = self.snapshots(args), self.snapshots(kwargs)
        result = call_fake(op, args, kwargs)
        self.note_assumptions()
        if written_names(op):
            written = [by_name(op, given, options).get(name) for name in written_names(op)]
            if any(leaf and geometry_of(leaf.fake)[0] != leaf.shape for leaf in leaves(written)):
                raise Unsupported(f"{op} resizes a tensor")
            known = self._snapshots
            results = [known.get(id(leaf)) or self.new_snapshots(leaf)[0] for leaf in leaves(result)]
        else:
            results = self.new_snapshots(result)
        self.calls.append(RecordedOp(op, given, options, results, self._source(), on_host))
        return result

    def _literal(self, real: torch.Tensor) -> Any:
        with modes_disabled():
            data = as_pairs(real.detach().resolve_conj()).clone()
        result = aten.lift_fresh_copy.default(real)
        self.calls.append(RecordedOp(aten.lift_fresh_copy.default, [data], {}, self.new_snapshots(result), None))
        return result

    def _constant_item(self, fake: torch.Tensor) -> Any:
        position = self._input_positions.get(id(fake))
        if position is None or tensors.version_of(fake):  # An input that was written holds another number now.
            return None
        return self._fakes.constant_item(position)

    def _view_in_place(self, op: Overload, args: Any, kwargs: Any) -> Any:
        view = functional_variant(op)
        if view is None or not is_view(view) or id(args[0]) in self._input_positions:
            raise Unsupported(f"{op} changes a tensor's shape or storage in place")
        view, given = complex_ops.view_of_pairs(view, args) if args[0].is_complex() else (view, args)
        given, options = self.snapshots(given), self.snapshots(kwargs)
        result = op(*args, **kwargs)
        self.calls.append(RecordedOp(view, given, options, self.new_snapshots(result), self._source()))
        return result

    def _if_all_lowered(self, rewrite: Callable[..., Any], op: Overload, args: Any, kwargs: Any) -> Any:
        """Keeps a rewrite only if it leaves no host op, since one host op is better than several."""
        if (key := (op, rewrite.__name__)) in self._decomposing:
            return NotImplemented
        start = len(self.calls)
        self._decomposing.add(key)
        try:
            result = rewrite(op, args, kwargs)
        finally:
            self._decomposing.remove(key)
        calls = [call for call in self.calls[start:] if isinstance(call, RecordedOp)]
        has_no_host_op = all(not call.on_host and (call.op in LOWERINGS or is_view(call.op)) for call in calls)
        if result is NotImplemented or not has_no_host_op:
            self.calls[start:] = [call for call in self.calls[start:] if isinstance(call, Assumption)]
            return NotImplemented
        return result

    def _through_functional(self, op: Overload, args: Any, kwargs: Any) -> Any:
        (name,) = written_names(op)
        target = by_name(op, args, kwargs)[name]
        if not isinstance(target, torch.Tensor):
            return NotImplemented
        functional: Overload = functional_variant(op)
        args = (*args, *positional_defaults(op)[len(args) :])  # The variant may have fewer defaults.
        with self:
            value = functional(*args, **{key: value for key, value in kwargs.items() if key != name})
            if value.shape != target.shape or not torch.can_cast(value.dtype, target.dtype):
                return NotImplemented
            return aten.copy_.default(target, value)

    def _decomposed(self, op: Overload, args: Any, kwargs: Any) -> Any:
        if not (decomposition := decomposition_table.get(op) or view_behind_copy(op)):
            return NotImplemented
        with self:
            parts = decomposition(*args, **kwargs)
        if parts is NotImplemented or written_names(op):
            return parts
        # The op's own results have eager's strides and alias nothing. A decomposition promises neither.
        result = call_fake(op, args, kwargs)
        self.note_assumptions()
        if any(map(_is_narrower, leaves(parts), leaves(result))) or any(x.is_conj() for x in tensors_in(parts)):
            return NotImplemented
        for part, whole in zip(leaves(parts), self.new_snapshots(result), strict=True):
            if isinstance(whole, Snapshot):
                self.calls.append(RecordedOp(aten.clone.default, [self._snapshot(part)], {}, [whole], self._source()))
        return result
