"""Test case reduction: makes a failing program smaller for as long as it fails in the same way."""

import torch

from fuzzing.inputs import CALLS, Input, make_inputs, size_in, size_of
from fuzzing.program import EAGER, names_in


def shrink(program, fails, stand_ins, attempts=60):
    """`fails` tells whether a program still has the fault. `stand_ins` come from `inputs_for_values`."""
    tried = set()
    while len(tried) < attempts:
        for smaller in _smaller(program, stand_ins):
            smaller = smaller.pruned()
            if smaller.statements and repr(smaller) not in tried and smaller != program:
                tried.add(repr(smaller))
                if fails(smaller):
                    program = smaller
                    break
        else:
            break
    return program


def inputs_for_values(program):
    """For each value, an input of the same type that can take its place."""
    names = [statement.result for statement in program.statements if statement.result]
    function, runs = program._replace(outputs=tuple(names)).function(EAGER), []
    for call in range(CALLS):
        try:
            runs.append(function(*(x for x, _ in make_inputs(program.inputs, call).values())))
        except Exception:
            runs += runs[:1]
    return {
        name: Input(name, x[0].dtype, tuple(map(size_of, zip(*(y.shape for y in x), strict=True))),
                    "dense" if x[0].is_contiguous() else "permuted", "special", grad=x[0].requires_grad)
        for name, x in zip(names, zip(*runs, strict=True), strict=False)
        if len(x) == CALLS and torch.is_tensor(x[0])
    }  # fmt: skip


def _smaller(program, stand_ins):
    statements = program.statements
    for output in program.outputs:
        yield _only_needed(program._replace(outputs=(output,)))
    yield _only_needed(program._replace(outputs=()))
    for position in reversed(range(len(statements))):
        yield from _without(program, position, stand_ins)
    for output in program.outputs:
        yield _only_needed(program._replace(outputs=tuple(x for x in program.outputs if x != output)))
    if program.route != "traced":
        yield program._replace(route="traced")
    if program.symbolic:
        yield program._replace(symbolic=False)
    for change in ({"grad": False}, {"window_of": None}, {"layout": "dense"}):
        yield _with_inputs(program, lambda x, change=change: x._replace(**change))
    yield _with_inputs(program, lambda x: x if x.limit is not None else x._replace(fill="small"))
    sizes = dict.fromkeys(size for x in program.inputs if isinstance(x, Input) for size in x.shape)
    for old in sizes:
        for new in (2, 3, 9, 17):
            if not isinstance(old, int) or new < old:
                yield _with_inputs(program, lambda x, old=old, new=new: _resized(x, old, new))
        if not isinstance(old, int):
            for call in range(CALLS):
                yield _with_inputs(program, lambda x, old=old, call=call: _resized(x, old, size_in(old, call)))


def _with_inputs(program, change):
    return program._replace(inputs=tuple(change(x) if isinstance(x, Input) else x for x in program.inputs))


def _resized(spec, old, new):
    shape = tuple(new if size == old else size for size in spec.shape)
    return spec._replace(shape=shape, limit=new if spec.limit == old else spec.limit)


def _only_needed(program):
    """Without the values that nothing reads. Dynamo would drop them, and their errors with them."""
    needed, kept = set(program.outputs), []
    for statement in reversed(program.statements):
        if statement.result is None or statement.result in needed:
            kept.append(statement)
            needed.update(names_in(statement.text))
    return program._replace(statements=tuple(kept[::-1]))


def _without(program, position, stand_ins):
    """The statement's value becomes an input, or its operands become outputs."""
    text, result = program.statements[position]
    rest = program.statements[:position] + program.statements[position + 1 :]
    outputs = tuple(x for x in program.outputs if x != result)
    operands = tuple(x.result for x in rest if x.result in names_in(text) and x.result not in outputs)
    if not any(result in names_in(statement.text) for statement in rest):
        yield _only_needed(program._replace(statements=rest, outputs=outputs + operands))
    elif result in stand_ins:
        yield _only_needed(
            program._replace(inputs=(*program.inputs, stand_ins[result]), statements=rest, outputs=outputs)
        )
