"""Turns the entries of OpInfo and ModuleInfo into seeded cases."""

import functools
import itertools
import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.testing._internal import common_methods_invocations, common_modules
from torch.testing._internal.common_utils import noncontiguous_like
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SampleInput, UnaryUfuncInfo
from torch.utils._pytree import tree_map_only

DTYPES = "float32", "float64", "bfloat16", "float16", "complex64", "int64", "bool"
ERRORS = "errors"  # stands in place of a dtype, for the inputs that eager refuses
OPS = {entry.full_name: entry for entry in common_methods_invocations.op_db if not entry.name.startswith("jiterator")}
MODULES = {entry.name: entry for entry in common_modules.module_db}
ENTRIES = OPS | MODULES

# The database seeds the generator inside each random op, which would break the graph.
common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


class Way(NamedTuple):
    """The mode in which a sample runs, such as with gradients, on strided inputs or in place."""

    name: str
    backward: bool = False
    one_program: bool = False  # forward and backward in one trace, as `train_step` makes it
    strided: bool = False
    in_place: bool = False


WAYS = (
    Way("backward", backward=True),
    Way("one-program-strided", backward=True, one_program=True, strided=True),
    Way("forward-strided", strided=True),
    Way("in-place", in_place=True),
    Way("one-program", backward=True, one_program=True),
    Way("backward-strided", backward=True, strided=True),
    Way("forward"),
    Way("in-place-strided", strided=True, in_place=True),
)
EXTREMES = Way("extremes")


class Case(NamedTuple):
    label: str
    function: Callable[..., Any]  # takes the three parts of `arguments`
    arguments: tuple[Any, tuple[Any, ...], dict[str, Any]]
    way: Way
    has_values: bool = True  # False where the results are uninitialised memory


def supports(name, dtype):
    entry = ENTRIES[name]
    if dtype == ERRORS:
        return bool(entry.module_error_inputs_func if name in MODULES else entry.error_inputs_func)
    return getattr(torch, dtype) in (_module_dtypes(entry) if name in MODULES else entry.supported_dtypes("cpu"))


def _module_dtypes(entry):
    return {*entry.dtypes, torch.bfloat16, torch.float16}  # The database lists few; eager decides.


def cases_of(name, dtype, count=None, seed=0):
    """`count` samples, each run in one way. With no count, every sample is run in every way."""
    chance = random.Random(f"{name} {dtype} {seed}")
    torch.manual_seed(chance.getrandbits(32))
    if dtype == ERRORS:
        cases = list(_module_errors(MODULES[name]) if name in MODULES else _op_errors(OPS[name]))
        return chance.sample(cases, min(count or len(cases), len(cases)))
    entry, dtype = ENTRIES[name], getattr(torch, dtype)
    samples = list(enumerate(_module_samples(entry, dtype) if name in MODULES else _op_samples(entry, dtype)))
    ways = [way for way in WAYS if not way.in_place or getattr(entry, "inplace_variant", None)]
    if count is None:
        pairs = itertools.product(samples, ways)
    else:
        chance.shuffle(samples)
        first = 0 if dtype is torch.float32 and not seed else chance.randrange(len(ways))
        pairs = zip(itertools.cycle(samples), (ways[first:] + ways[:first])[:count])
    cases = [_case(entry, number, sample, way) for (number, sample), way in pairs]
    # A polynomial of a huge degree would keep eager busy for ever.
    has_extremes = isinstance(entry, UnaryUfuncInfo | BinaryUfuncInfo) and not dtype.is_complex
    if has_extremes and samples and "polynomial" not in name:
        cases.append(_case(entry, 0, _with_extremes(entry, dtype), EXTREMES))
    return cases


def _case(entry, number, sample, way):
    arguments = sample() if callable(sample) else (sample.input, sample.args, sample.kwargs)
    if way.strided and not entry.name.startswith("as_strided"):  # Those samples reach into their storage.
        arguments = tree_map_only(torch.Tensor, _strided, arguments)
    op = (entry.inplace_variant if way.in_place else entry.op) if entry.name not in MODULES else None
    has_values = "empty" not in entry.name and not entry.name.startswith("resize")
    return Case(f"{number} {way.name}", _caller(op), arguments, way, has_values)


def _caller(op):
    if op is None:
        return lambda module, args, kwargs: module(*args, **kwargs)
    return lambda first, args, kwargs: op(first, *args, **kwargs)


def _strided(x):
    return noncontiguous_like(x) if x.layout is torch.strided else x


def _op_samples(entry, dtype):
    differentiable = entry.supports_autograd and dtype in entry.supported_backward_dtypes("cpu")
    samples = entry.sample_inputs(
        "cpu", dtype, requires_grad=differentiable and (dtype.is_floating_point or dtype.is_complex)
    )
    is_unstable = entry.name in ("topk", "sort", "argsort", "msort")
    if is_unstable and dtype is torch.bool:
        return [sample for sample in samples if sample.kwargs.get("stable") or entry.name == "msort"]
    return [_without_ties(sample) if is_unstable and not sample.kwargs.get("stable") else sample for sample in samples]


def _without_ties(sample):
    """PyTorch does not say which of two equal elements comes first."""
    x = sample.input
    distinct = torch.randperm(x.numel()).reshape(x.shape) - x.numel() // 2
    if x.is_floating_point():  # Neighbouring half-precision numbers around one, with both signs.
        narrow = torch.bfloat16 if x.dtype is torch.bfloat16 else torch.float16
        one = torch.ones((), dtype=narrow).view(torch.int16)
        distinct = (one + distinct.abs() - x.numel() // 4).short().view(narrow) * distinct.sign()
    return SampleInput(distinct.to(x.dtype).requires_grad_(x.requires_grad), args=sample.args, kwargs=sample.kwargs)


def _with_extremes(entry, dtype):
    """For an elementwise op: every awkward number, or every pair of them."""
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        sizes = 0.0, limits.tiny / 4, limits.tiny, 1e-4, 0.1, 0.5, 1, 2, 2.5, 9, 30, 100, 1e4, limits.max, math.inf
        numbers = [math.nan, *sizes, *(-size for size in sizes)]
    else:
        numbers = [False, True] if dtype is torch.bool else [1, -1, 2, -3, 7, 63, 64, 2**31, 2**63 - 1, 1 - 2**63]
    x = torch.tensor(numbers, dtype=dtype)
    if isinstance(entry, BinaryUfuncInfo):
        x, y = (grid.contiguous() for grid in torch.meshgrid(x, x, indexing="ij"))
        return SampleInput(x, args=(y,), kwargs=entry.sample_kwargs("cpu", dtype, x)[0])
    return SampleInput(x, kwargs=entry.sample_kwargs("cpu", dtype, x)[0])


def _module_samples(entry, dtype):
    """Each makes its module on demand."""
    for training in (True, False) if entry.train_and_eval_differ else (True,):
        for sample in entry.module_inputs_func(entry, device="cpu", dtype=dtype, requires_grad=True, training=training):
            if sample.forward_input is not None:
                yield functools.partial(_module_arguments, entry, sample, dtype, training)


def _module_arguments(entry, sample, dtype, training):
    built, given = sample.constructor_input, sample.forward_input
    module = entry.module_cls(*built.args, **built.kwargs).to(dtype).train(training)
    if entry.is_lazy:
        module(*given.args, **given.kwargs)
    return module, given.args, given.kwargs


def _op_errors(entry):
    for number, sample in enumerate(entry.error_inputs("cpu")):
        yield _case(entry, number, sample.sample_input, Way("refused"))


def _module_errors(entry):
    given = {"device": "cpu", "dtype": torch.float32, "requires_grad": False, "training": True}
    for number, example in enumerate(entry.module_error_inputs_func(entry, **given)):
        if example.error_on is common_modules.ModuleErrorEnum.FORWARD_ERROR:
            sample = functools.partial(_module_arguments, entry, example.module_error_input, torch.float32, True)
            yield _case(entry, number, sample, Way("refused"))
