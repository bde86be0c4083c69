"""The differential oracle: runs a program compiled and eagerly, and compares all that a caller can observe."""

import itertools
import traceback
from typing import NamedTuple

import torch
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from conformance.comparing import distance, moving_strides
from fuzzing import rounding
from fuzzing.guard_pages import guarded_programs
from fuzzing.inputs import CALLS, Input, make_inputs
from fuzzing.program import COMPILED, EAGER
from graphkiln.frontends.torch.backend import CompiledParts, compiled_parts
from graphkiln.frontends.torch.tracing.trace import Unsupported, trace

PASSES = "compiled", "with host ops", "ran eagerly", "refused by PyTorch"
_NOISY_RUNS = 48


class Verdict(NamedTuple):
    outcome: str  # one of PASSES, or the kind of failure
    detail: str = ""
    notes: tuple[str, ...] = ()

    @property
    def is_failure(self):
        return self.outcome not in PASSES


class _Stop(Exception):
    """Ends a check early. Its arguments are the verdict's fields."""


def with_gradients(function):
    def forward_and_backward(*inputs):
        leaves = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]  # A write can make others require it.
        results = function(*inputs)
        ends = [x for x in results if torch.is_tensor(x) and x.requires_grad]
        if not ends:
            return results
        weights = [((torch.arange(x.numel()) % 7 - 2.5) / 4).to(x.dtype).reshape(x.shape) for x in ends]
        return [*results, *torch.autograd.grad(ends, leaves, weights, allow_unused=True, materialize_grads=True)]

    return forward_and_backward


class _Traced:
    """Compiles a program without Dynamo, so that views and in-place ops reach the importer unchanged."""

    def __init__(self, program):
        self._program, self._function = program, with_gradients(program.function(COMPILED))
        self.parts = CompiledParts()

    def __call__(self, *inputs):
        suitable = (
            executable for executable in self.parts.executables if executable.signature.sizes_for(inputs) is not None
        )
        if not (executable := next(suitable, None)):
            examples = self._examples(inputs) if self._program.symbolic else [None] * len(inputs)
            executable = trace(self._function, inputs, examples).finish()
            self.parts.executables.append(executable)
        return executable(inputs)

    def _examples(self, inputs):
        """Sizes that change between calls are symbolic, and so are Python integers."""
        shape_env, symbols = ShapeEnv(duck_shape=False), {}

        def symbolic(key, value):
            if key not in symbols:
                symbol = shape_env.create_symbol(value, ConstantSource(f"s{len(symbols)}"), DimDynamic.DYNAMIC)
                symbols[key] = shape_env.create_symintnode(symbol, hint=value)
            return symbols[key]

        def example(spec, given):
            if not isinstance(spec, Input):
                return symbolic(spec.name, given) if type(given) is int and given > 1 else None
            sizes = zip(spec.shape, given.shape, strict=True)
            shape = [n if isinstance(size, int) or n < 2 else symbolic(size, n) for size, n in sizes]
            if spec.layout in ("sliced", "expanded"):
                strides = [n if n < 4 else symbolic((spec.name, axis), n) for axis, n in enumerate(given.stride())]
                return torch.empty_strided(shape, strides)
            return torch.empty_permuted(shape, given.dim_order())

        with FakeTensorMode(shape_env=shape_env):
            return list(map(example, self._program.inputs, inputs))


class _Run(NamedTuple):
    error: Exception | None
    values: list  # the results, the gradients, then the inputs' buffers
    visible: list  # the results and the inputs


def _run(program, function, call):
    made = make_inputs(program.inputs, call).values()
    inputs, buffers = [x for x, _ in made], [x for _, x in made if x is not None]
    try:
        results = function(*inputs)
    except Exception as error:
        return _Run(error, [], [])
    values = [x.detach() if torch.is_tensor(x) else torch.tensor(x, dtype=torch.float64) for x in (*results, *buffers)]
    return _Run(None, values, [*results[: len(program.outputs)], *inputs])


def _on_one_thread(function):
    """On several, which of two writes to one place wins is a race."""

    def run(*inputs):
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return function(*inputs)
        finally:
            torch.set_num_threads(threads)

    return run


def check(program):
    eager = _on_one_thread(with_gradients(program.function(EAGER)))
    if program.route == "traced":
        subject = _Traced(program)
    else:
        torch._dynamo.reset()
        dynamic = program.symbolic or None
        compiled = torch.compile(program.function(COMPILED), backend="graphkiln", dynamic=dynamic, fullgraph=True)
        subject = with_gradients(compiled)
    notes = set()
    try:
        for call in range(CALLS):
            expected = _run(program, eager, call)
            if expected.error and not call:
                return Verdict("refused by PyTorch", _summary(expected.error))
            with guarded_programs(at_end=call != 1):
                actual = _run(program, subject, call)
            if actual.error or expected.error:
                _compare_errors(actual.error, expected.error)
                notes.add("raised as eager")
                continue
            _compare_metadata(actual, expected)
            if not _has_equal_values(actual, expected, (_noisy(program, eager, call, n) for n in range(_NOISY_RUNS))):
                notes.add("differed by rounding")
    except _Stop as stop:
        return Verdict(stop.args[0], f"call {call}: {stop.args[1]}")
    parts = subject.parts if program.route == "traced" else compiled_parts(compiled)
    if parts.eager_reasons or not parts.executables:
        return Verdict("ran eagerly", "; ".join(parts.eager_reasons) or "Dynamo gave no graph")
    host_ops = sorted({fallback.name for executable in parts.executables for fallback in executable.fallbacks})
    return Verdict("with host ops" if host_ops else "compiled", " ".join(host_ops), tuple(notes))


def _noisy(program, eager, call, seed):
    def function(*inputs):
        with rounding.Noise(seed):
            return eager(*inputs)

    return _run(program, function, call)


def _summary(error):
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def _frames(error):
    while error.__cause__ or isinstance(error, BackendCompilerFailed):
        error = error.__cause__ or error.inner_exception
    return traceback.extract_tb(error.__traceback__)


def _compare_errors(actual, expected):
    if type(actual) is type(expected):
        return
    if actual is None:
        raise _Stop("missing error", _summary(expected))
    last = _frames(actual)[-1]
    is_ours = "/graphkiln/" in last.filename
    where = f"{_summary(actual)} at {last.filename.rpartition('/')[2]}:{last.lineno}"
    if isinstance(actual, Unsupported):
        is_slip = is_ours and actual.__cause__ and not isinstance(actual.__cause__, Unsupported)
        raise _Stop("importer error" if is_slip and not expected else "ran eagerly", where)
    if isinstance(actual, TorchDynamoException) and not is_ours:
        raise _Stop("refused by PyTorch", where)
    raise _Stop("wrong error" if expected else f"raised {type(actual).__name__}", f"{where}; eager: {expected!r:.200}")


def _compare_metadata(actual, expected):
    def require_equal(kind, where, ours, theirs):
        if ours != theirs:
            raise _Stop(kind, f"{where}: {ours}, but eager has {theirs}")

    require_equal("gradients", "the number of values", len(actual.values), len(expected.values))
    for position, (ours, theirs) in enumerate(zip(actual.values, expected.values, strict=True)):
        require_equal("dtype", f"value {position}", ours.dtype, theirs.dtype)
    pairs = enumerate(zip(actual.visible, expected.visible, strict=True))
    tensors = [(i, a, b) for i, (a, b) in pairs if torch.is_tensor(b) and b.numel() and a.shape == b.shape]
    for position, ours, theirs in tensors:
        require_equal("strides", f"value {position}", moving_strides(ours), moving_strides(theirs))
    for (i, a, eager_a), (j, b, eager_b) in itertools.combinations(tensors, 2):
        require_equal("sharing", f"the distance of values {i} and {j}", distance(a, b), distance(eager_a, eager_b))


def _has_equal_values(actual, expected, noisy_runs):
    """False if rounding explains all differences."""
    pairs = dict(enumerate(zip(actual.values, expected.values, strict=True)))
    wrong = {i: rounding.differs(a, b) if a.shape == b.shape else torch.tensor(True) for i, (a, b) in pairs.items()}
    if not (wrong := {i: mask for i, mask in wrong.items() if mask.any()}):
        return True
    for noisy in noisy_runs:
        if noisy.error:
            continue
        for position in list(wrong):
            (ours, theirs), other = pairs[position], noisy.values[position]
            if ours.shape == theirs.shape == other.shape:
                wrong[position] &= ~rounding.is_within(ours, theirs, other)
            if other.shape != theirs.shape or not wrong[position].any():
                del wrong[position]
        if not wrong:
            return False
    position, mask = next(iter(wrong.items()))
    ours, theirs = pairs[position]
    if ours.shape != theirs.shape:
        raise _Stop("shape", f"value {position}: {ours.shape}, but eager has {theirs.shape}")
    samples = f"{ours[mask][:4].tolist()}, but eager has {theirs[mask][:4].tolist()}"
    raise _Stop("values", f"value {position}, {int(mask.sum())} of {mask.numel()} elements: {samples}")
