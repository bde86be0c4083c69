"""Turns an optimizer's calls on real tensors and traced numbers into calls on fake tensors."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from graphkiln.compat.dispatch import FakeTensor, functions_disabled, modes_disabled
from graphkiln.compat.pytrees import tree_flatten, tree_map, tree_unflatten
from graphkiln.compat.tensors import version_of
from graphkiln.frontends.torch.tracing import foreach
from graphkiln.training.optimizers.parameters import is_like
from graphkiln.training.optimizers.tracing.numbers import Numbers, TracedNumber
from graphkiln.training.optimizers.tracing.refusals import refuse
from graphkiln.training.optimizers.tracing.tape import Term

_ARITHMETIC = {
    "add", "radd", "iadd", "sub", "rsub", "isub", "subtract", "mul", "rmul", "imul", "multiply", "div", "rdiv", "idiv",
    "divide", "true_divide", "truediv", "rtruediv", "itruediv", "lt", "le", "gt", "ge", "eq", "ne", "clamp", "clip",
    "clamp_min", "clamp_max", "fill", "full", "full_like",
}  # fmt: skip
_POWERS = {"pow", "rpow", "ipow"}
_CONVERSIONS = {"tensor", "as_tensor", "scalar_tensor", "new_tensor"}
# A number in any other function, such as an axis or a count, is a constant of the trace.
_TAKE_SYMBOLS = _ARITHMETIC | {"lerp", "addcmul", "addcdiv", "where", "masked_fill", "setitem", "new_full"}
# The host can repeat these on scalars, to learn which way a branch goes.
_REPEATABLE = {
    *_ARITHMETIC, *_POWERS, *_CONVERSIONS, "zeros", "ones", "zero", "copy", "clone", "detach", "to", "cpu", "squeeze",
    "float", "double", "long", "neg", "abs", "sqrt", "mod", "remainder", "floordiv", "maximum", "minimum",
}  # fmt: skip
_READ_FROM_REAL = {"requires_grad", "is_leaf"}
_LEAVE_PYTORCH = {"tolist", "numpy", "array", "data_ptr", "untyped_storage", "storage", "repr", "format", "backward"}


class _Known(NamedTuple):
    """The host knows what a fake scalar holds, until something else writes to it."""

    fake: torch.Tensor
    version: int
    term: Term


def _repeat(function: Callable[..., Any], names: Sequence[str], *values: Any) -> Any:
    """The last values are keyword arguments. The first is copied, since the function may write to it."""
    first, *others = values[: len(values) - len(names)]
    options = dict(zip(names, values[1 + len(others) :], strict=True)) if names else {}
    return function(first.clone() if isinstance(first, torch.Tensor) else first, *others, **options)


class TensorCalls(torch.overrides.TorchFunctionMode):
    """The optimizer keeps its real tensors, as keys and values. Each has a fake copy that takes its place in calls."""

    def __init__(
        self,
        numbers: Numbers,
        inputs: Mapping[int, torch.Tensor],
        gradients: Mapping[int, torch.Tensor],
        owned: set[int],
    ) -> None:
        """Both mappings hold fake tensors, by the id of a real one. `owned` has those of the optimizer's parameters."""
        self._numbers, self._inputs, self._owned = numbers, inputs, owned
        self._gradients: dict[int, torch.Tensor | None] = {key: fake.clone() for key, fake in gradients.items()}
        self._copies: dict[int, torch.Tensor] = {}
        self._reals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # with the first copy, by the id of that
        self._known: dict[int, _Known] = {}

    def value_of(self, tensor: torch.Tensor) -> torch.Tensor:
        if type(tensor) is FakeTensor:
            return self._copies.get(id(tensor), tensor)
        if id(tensor) not in self._copies:
            if id(tensor) not in self._inputs:
                refuse("uses a tensor that cannot be found by following the names in its code")
            copy = self._copies[id(tensor)] = self._inputs[id(tensor)].clone()
            self._reals[id(copy)] = tensor, copy
            if copy.ndim == 0 and not tensor.requires_grad:
                self._known[id(copy)] = _Known(copy, version_of(copy), self._numbers.tape.constant(tensor))
        return self._copies[id(tensor)]

    def used(self) -> list[torch.Tensor]:
        return [real for real, _ in self._reals.values()]

    def changed(self) -> list[torch.Tensor]:
        return [real for real, copy in self._reals.values() if version_of(copy) or self._copies[id(real)] is not copy]

    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            return self._attribute(function, function.__self__.__name__, *args)
        if name == "__hash__":
            return id(args[0])
        if name == "__deepcopy__":
            return self._call(torch.Tensor.clone, args[:1], {})
        if (module := str(getattr(function, "__module__", None))).endswith("profiler"):
            with modes_disabled():
                return function(*args, **kwargs)
        if name.strip("_") in _LEAVE_PYTORCH or "distributed" in module or "c10d" in module:
            refuse(f"calls {name}")
        if calls := foreach.calls_for_each(name, args, kwargs):
            results = [self._call(*call) for call in calls]
            return args[0] if name.endswith("_") else results
        return self._call(function, args, kwargs)

    def _attribute(self, access: Callable[..., Any], name: str, tensor: torch.Tensor, *new: Any) -> Any:
        if name == "grad" and tensor.requires_grad and id(tensor) not in self._owned:
            refuse("uses the gradient of a parameter that is not its own")
        elif name == "grad" and new:
            self._gradients[id(tensor)] = new[0]
        elif name == "grad":
            return self._gradients.get(id(tensor))
        elif name == "data" and new:
            old, value = self.value_of(tensor), self.value_of(new[0])
            if type(tensor) is FakeTensor or not is_like(value, old):
                refuse("replaces the `data` of a temporary tensor, or with another shape or dtype")
            self._copies[id(tensor)] = value
        elif new:
            refuse(f"sets a tensor's {name}")
        elif name == "data":
            return self._call(torch.Tensor.detach, (tensor,), {})
        else:
            return access(tensor if name in _READ_FROM_REAL else self.value_of(tensor))
        return None

    def _call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name = getattr(function, "__name__", "").strip("_")
        leaves, structure = tree_flatten((tuple(args), kwargs))
        leaves = [self.value_of(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        args, kwargs = tree_unflatten(leaves, structure)
        if name == "item" or function.__name__ in ("__bool__", "__float__", "__int__", "__index__"):
            number = self._item(args[0])
            return number if name == "item" else self._python_value(name, number)
        is_repeatable = name in _REPEATABLE and args and "out" not in kwargs
        terms = list(map(self._term_of, (*args, *kwargs.values()))) if is_repeatable else [None]
        if any(type(leaf) is TracedNumber for leaf in leaves):
            result = self._call_with_numbers(function, name, args, kwargs)
        else:
            result = function(*args, **kwargs)
        if all(terms) and isinstance(result, torch.Tensor) and result.ndim == 0:
            repeat = functools.partial(_repeat, function, tuple(kwargs))
            self._known[id(result)] = _Known(result, version_of(result), self._on_host(repeat, *terms))
        real, _ = self._reals.get(id(result), (result, None))
        return real if real is result or self._copies[id(real)] is result else result

    def _term_of(self, leaf: Any) -> Term | None:
        if isinstance(leaf, list | tuple) and leaf:
            return None
        if not isinstance(leaf, torch.Tensor):
            return self._numbers.term_of(leaf)
        known = self._known.get(id(leaf))
        return known.term if known and known.version == version_of(leaf) else None

    def _on_host(self, function: Callable[..., Any], *operands: Any) -> Term:
        with modes_disabled(), functions_disabled():
            return self._numbers.tape.call(function, *operands)

    def _item(self, fake: torch.Tensor) -> TracedNumber:
        term = (known := self._term_of(fake)) and self._on_host(torch.Tensor.item, known)
        kind = float if fake.is_floating_point() else bool if fake.dtype is torch.bool else int
        return TracedNumber(self._numbers, term, fake.reshape(()).to(torch.float64, copy=True), kind)

    def _python_value(self, name: str, number: TracedNumber) -> Any:
        if name == "bool" and not number.term:
            refuse("branches on a tensor's value")
        return {"bool": bool, "float": float, "int": int, "index": int}[name](number)

    def _call_with_numbers(self, function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        dtype = kwargs.get("dtype") or next((x.dtype for x in tensors if x.is_floating_point()), None)

        def is_live(value: Any) -> bool:
            return type(value) is TracedNumber and (isinstance(value, float) or bool(dtype and dtype.is_floating_point))

        def converted(value: Any, may_be_live: bool) -> Any:
            if may_be_live and is_live(value):
                return value.symbol
            return tree_map(lambda leaf: leaf.pinned() if type(leaf) is TracedNumber else leaf, value)

        if name in _CONVERSIONS and is_live(args[-1]):
            device = kwargs.get("device") or next((x.device for x in tensors), None)
            return torch.full((), args[-1].symbol, dtype=dtype or torch.get_default_dtype(), device=device)
        if name in _POWERS and len(args) == 2 and not kwargs and any(map(is_live, args)):
            return self._power(function, dtype or torch.get_default_dtype(), *args)
        if name in ("sub", "subtract") and is_live(kwargs.get("alpha")):  # Its fake kernel asks whether that is 1.
            add = torch.Tensor.add_ if function.__name__.endswith("_") else torch.add
            with self:
                alpha = -kwargs["alpha"]
            return self._call_with_numbers(add, "add", args, kwargs | {"alpha": alpha})
        takes_symbols = name in _TAKE_SYMBOLS
        given = [converted(x, takes_symbols and (name, position) != ("setitem", 1)) for position, x in enumerate(args)]
        return function(*given, **{key: converted(value, takes_symbols) for key, value in kwargs.items()})

    def _power(self, function: Callable[..., Any], dtype: torch.dtype, *operands: Any) -> torch.Tensor:
        """Its fake kernel would ask for the number's value."""
        wide = torch.promote_types(dtype, torch.float32)
        first, second = ((x if isinstance(x, torch.Tensor) else self._numbers.tensor_of(x)).to(wide) for x in operands)
        power = (second**first if function.__name__ == "__rpow__" else first**second).to(dtype)
        result: torch.Tensor = operands[0].copy_(power) if function.__name__ in ("pow_", "__ipow__") else power
        return result
