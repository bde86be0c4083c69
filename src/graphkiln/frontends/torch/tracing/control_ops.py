"""Records higher-order ops (`cond`, `while_loop`, `scan`, `map`). Each body is traced once, on fake operands."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import fx

from graphkiln.compat.operators import (
    cond_op,
    map_impl,
    print_op,
    scan_op,
    while_loop_op,
    while_loop_stack_output_op,
    with_effects,
)
from graphkiln.compat.pytrees import tree_leaves
from graphkiln.frontends.torch.aten.fallbacks import Unsupported
from graphkiln.frontends.torch.aten.fx_interpreter import run_graph
from graphkiln.frontends.torch.tracing.recorded_ops import Recording, Snapshot


class Recorder(Protocol):
    """What recording a higher-order op needs of the dispatch mode that records."""

    def body(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Recording: ...
    def add(self, op: Any, args: Sequence[Any], result: Any, kwargs: dict[str, Any] | None = None) -> Any: ...
    def new_number(self) -> Any: ...
    def __enter__(self) -> Any: ...
    def __exit__(self, *details: Any) -> Any: ...


def record_control(recorder: Recorder, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if op is print_op:
        return recorder.add(op, args, None, kwargs)
    if op not in _RECORDERS:
        raise Unsupported(f"the higher-order op {op.name()} is not supported")
    return _RECORDERS[op](recorder, op, *args, **kwargs)


def _body(
    recorder: Recorder, function: Any, changing: Sequence[Any], fixed: Sequence[Any], written: Sequence[int] = ()
) -> Recording:
    """Its results are the function's, then the last values of the inputs at the positions in `written`."""

    def run(*values: Any) -> list[Any]:
        is_graph = isinstance(function, fx.GraphModule)
        results = run_graph(function, *values, *fixed) if is_graph else function(*values, *fixed)
        return [*tree_leaves(results), *(values[position] for position in written)]

    return recorder.body(run, changing)


def _stand_in(recorder: Recorder, value: Any) -> Any:
    """Like a carry, but with nothing known of its value."""
    value = value.fake if isinstance(value, Snapshot) else value
    if isinstance(value, torch.Tensor):
        return torch.empty_like(value, requires_grad=False)
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
        raise Unsupported(f"a loop carries a {type(value).__name__}")
    return recorder.new_number()


def _rows(sequences: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [sequence.new_empty(sequence.shape[1:]) for sequence in sequences]


def _stacks(rows: Sequence[Any], count: Any) -> list[Any]:
    if not all(isinstance(row, Snapshot | None) for row in rows):
        raise Unsupported("a loop stacks Python numbers")
    return [row and row.fake.new_empty((count, *row.fake.shape)) for row in rows]


def _cond(recorder: Recorder, op: Any, predicate: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
    branches = [_body(recorder, branch, [], operands) for branch in (if_true, if_false)]
    return recorder.add(op, [predicate, *branches], op(predicate, if_true, if_false, operands))


def _while_loop(
    recorder: Recorder, op: Any, condition: Any, body: Any, carries: Sequence[Any], fixed: Sequence[Any], **_: Any
) -> Any:
    bodies = [_body(recorder, part, [_stand_in(recorder, x) for x in carries], fixed) for part in (condition, body)]
    if op is while_loop_op:
        results = [_stand_in(recorder, result) for result in bodies[1].results]
    else:
        results = _stacks(bodies[1].results, recorder.new_number())
    return recorder.add(op, [*bodies, carries], tuple(results))


def _scan(
    recorder: Recorder,
    op: Any,
    body: Any,
    carries: Sequence[Any],
    sequences: Sequence[torch.Tensor],
    additional_inputs: Sequence[Any],
    mutated_arg_indices: str = "",
) -> Any:
    changing, count = [*(_stand_in(recorder, carry) for carry in carries), *_rows(sequences)], len(carries)
    # Since PyTorch 2.14 a map may write to its rows. They are stand-ins, so they are stacked and copied back.
    written = [position for position in range(count, len(changing)) if str(position) in mutated_arg_indices.split(",")]
    recording = _body(recorder, body, changing, additional_inputs, written)
    last = [_stand_in(recorder, result) for result in recording.results[:count]]
    stacks = _stacks(recording.results[count:], sequences[0].shape[0])
    results = list(recorder.add(scan_op, [recording, carries, sequences], (*last, *stacks)))
    with recorder:
        for position in reversed(written):
            sequences[position - count][: sequences[0].shape[0]].copy_(results.pop())
    return tuple(results)


def _map(recorder: Recorder, op: Any, body: Any, sequences: Sequence[Any], fixed: Sequence[Any], **options: Any) -> Any:
    return _scan(recorder, op, body, [], sequences, fixed, **options)


def _with_effects(recorder: Recorder, op: Any, token: Any, inner: Any, *args: Any, **kwargs: Any) -> Any:
    """Host ops keep their order anyway."""
    with recorder:
        result = inner(*args, **kwargs)
        return token, *(result if isinstance(result, tuple) else [result])


_RECORDERS: dict[Any, Callable[..., Any]] = {
    cond_op: _cond,
    while_loop_op: _while_loop,
    while_loop_stack_output_op: _while_loop,
    scan_op: _scan,
    map_impl: _map,
    with_effects: _with_effects,
}
CONTROL_OPS = frozenset({*_RECORDERS, print_op})
