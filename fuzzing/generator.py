"""Writes a random program one statement at a time, and keeps those that eager can run at each call's sizes."""

import itertools
import random
import re
import textwrap

import torch

from fuzzing import vocabulary
from fuzzing.inputs import CALLS, LAYOUTS, Input, Number, make_inputs, size_in, size_of
from fuzzing.oracle import with_gradients
from fuzzing.program import EAGER, Program, Statement, names_in
from fuzzing.vocabulary import FLOATS, INTEGERS

_SIZES = [1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 15, 16, 16, 17, 24, 31, 32, 33]
_LONG_SIZES = [48, 63, 64, 65, 97, 128, 130, 255, 257, 600, 1025, 4099]
_METADATA = re.compile(r"\w+\.(shape|size|numel)|full_like\(\w+")
_SHARES = {"compiled": 0.06, "symbolic": 0.12, "gradients": 0.2, "large": 0.1, "control": 0.06}


class Value:
    """A tensor of the program, as it is in each call."""

    def __init__(self, name, tensors):
        self.name, self.tensor, self.dtype, self.rank = name, tensors[0], tensors[0].dtype, tensors[0].ndim
        self.shape = tuple(map(size_of, zip(*(tensor.shape for tensor in tensors), strict=True)))
        self.is_empty = not all(tensor.numel() for tensor in tensors)  # Eager then checks no dtype.
        self.is_writable = all(map(_has_distinct_cells, tensors))

    def __str__(self):
        return self.name

    def shares_with(self, other):
        return self.tensor.untyped_storage().data_ptr() == other.tensor.untyped_storage().data_ptr()


def _has_distinct_cells(x):
    span = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= span:
            return False
        span += stride * max(size - 1, 0)
    return True


class Generator(random.Random):
    """Builds one random program. `vocabulary` makes its statements with this class's public methods."""

    def __init__(self, seed):
        super().__init__(seed)
        self._has = {name: self.random() < share for name, share in _SHARES.items()}
        self._has["gradients"] &= not self._has["control"] or self.chance(0.3)  # PyTorch takes seconds over these.
        self._most_elements = 100_000 if self._has["large"] else 6_000
        self._calls = range(CALLS if self._has["symbolic"] else 1)
        self._scopes, self._made = [dict(EAGER) for _ in self._calls], [{} for _ in self._calls]
        self._numbers = itertools.count()
        self._inputs, self._values, self._depth = [], [], 0
        self._sizes = [self._new_size() for _ in range(3)]
        self._dtypes = [self.choice([*FLOATS[:1] * 6, *FLOATS, *INTEGERS]) for _ in range(self.choice([1, 1, 2, 3]))]
        self._fills = self.choices(["normal", "small", "special"], [4, 3, 2], k=2)
        # Each program leans toward a few families, so that their ops meet.
        self._weights = [weight * self.choice([0, 1, 1, 4]) + 0.1 for weight, _ in vocabulary.FAMILIES.values()]

    def program(self):
        self.new(self.new_shape())
        statements, sealed = [], []
        for _ in range(self.choice([2, 2, 3, 3, 4, 5, 6, 10])):
            is_control = self._has["control"] and self.chance(0.25)
            statements += self._statement(self._control_flow if is_control else None)
        if self.chance(0.04):
            sealed = self._statement(lambda x: self.choice(vocabulary.SIZED_BY_DATA)(self, x))
        statements += sealed
        # Returning a value that is also used would switch off fusion, so few are.
        used = _read_by(statements)
        outputs = [x.result for x in statements if x.result and (x.result not in used or self.chance(0.08))]
        route = "compiled" if self._has["compiled"] else "traced"
        inputs = map(_tamed, self._inputs) if any(value.is_empty for value in self._values) else self._inputs
        program = Program(tuple(inputs), tuple(statements), tuple(outputs), route, self._has["symbolic"]).pruned()
        return program if self._has_gradients(program) else _without_gradients(program)

    def _has_gradients(self, program):
        if not self._has["gradients"]:
            return False
        try:
            with_gradients(program.function(EAGER))(*(x for x, _ in make_inputs(program.inputs, 0).values()))
        except RuntimeError:  # A saved tensor was overwritten, or an op has no derivative.
            return False
        return True

    def chance(self, probability):
        return self.random() < probability

    def _new_size(self):
        sizes = _LONG_SIZES if self._has["large"] and self.chance(0.6) else _SIZES
        draws = [0 if self.chance(0.012) else self.choice(sizes) for _ in self._calls]
        return size_of(draws) if self.chance(0.7) else draws[0]

    def size(self):
        return self.choice(self._sizes) if self.chance(0.75) else self._new_size()

    def new_shape(self, rank=None):
        rank = self.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4]) if rank is None else rank
        shape = [self.size() for _ in range(rank)]
        while self._count(shape) > self._most_elements:
            shape[self.randrange(rank)] = self.choice([1, 2, 3])
        return tuple(shape)

    def _count(self, shape):
        return max(torch.Size(size_in(size, call) for size in shape).numel() for call in self._calls)

    def require_small(self, shape):
        if self._count(shape) > self._most_elements:
            raise ValueError("too large")

    def dtype(self):
        return self.choice(self._dtypes if self.chance(0.7) else [*FLOATS, *INTEGERS, torch.bool])

    def _declare(self, spec):
        self._inputs.append(spec)
        for call in self._calls:
            self._scopes[call][spec.name] = make_inputs([_tamed(spec)], call, self._made[call])[spec.name][0]

    def _value(self, name):
        return Value(name, [scope[name] for scope in self._scopes])

    def new(self, shape, dtype=None, fill=None, limit=None):
        """A new input."""
        self.require_small(shape)
        name, dtype = f"x{next(self._numbers)}", dtype or self.dtype()
        grad = self._has["gradients"] and dtype.is_floating_point and self.chance(0.8)
        layout = self.choices(LAYOUTS, [6, 2, 2, 0.7])[0]
        spec = Input(name, dtype, tuple(shape), layout, fill or self.choice(self._fills), limit, grad)
        twins = [x for x in self._inputs if x[1:3] == spec[1:3] and not (x.limit or x.window_of or x.grad)]
        if twins and not fill and self.chance(0.1):
            spec = twins[0]._replace(name=name, window_of=twins[0].name)
        self._declare(spec)
        value = self._value(name)
        if not fill:
            self._values.insert(0, value)
        return value

    def number(self, values):
        """A Python number: a literal, or an argument that changes between calls."""
        if self._depth or not self.chance(0.3 if self._has["compiled"] or self._has["symbolic"] else 0.01):
            return repr(self.choice(values))
        kind = type(self.choice(values))
        spec = Number(f"n{next(self._numbers)}", tuple(self.choices([x for x in values if type(x) is kind], k=CALLS)))
        self._declare(spec)
        return spec.name

    def index(self, shape, size, signed=False):
        if 0 in (size_in(size, call) for call in self._calls):
            raise ValueError("no index suits an empty axis")
        fill = "stray index" if self.chance(0.08) else "signed index" if signed else "index"
        return self.new(shape, torch.int64, fill, size)

    def pick(self, suits=lambda x: True):
        """An existing value, most often a recent one."""
        found = [value for value in self._values if suits(value)]
        return found[-1 - min(int(self.expovariate(0.7)), len(found) - 1)] if found else None

    def shaped(self, shape, dtype=None):
        found = self.chance(0.8) and self.pick(lambda x: x.shape == tuple(shape) and dtype in (None, x.dtype))
        return found or self.new(shape, dtype)

    def beside(self, x, dtype=None, within=False):
        """A value that broadcasts with `x`, or with `within` to it."""

        def suits(y):
            pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
            fits = all(b in (a, 1) or (a == 1 and not within) for a, b in pairs) and (y.rank <= x.rank or not within)
            return fits and dtype in (None, y.dtype) and (y is not x or self.chance(0.15))

        shape = [1 if self.chance(0.25) else size for size in x.shape[self.choice([0, 0, 0, 1, 2, 4]) :]]
        y = (self.chance(0.8) and self.pick(suits)) or self.new(shape, dtype)
        self.require_small(
            [a if b == 1 else b for a, b in itertools.zip_longest(x.shape[::-1], y.shape[::-1], fillvalue=1)]
        )
        return y

    def _statement(self, write=None):
        """One statement, or none if no attempt runs."""
        for _ in range(12):
            family = self.choices(list(vocabulary.FAMILIES), self._weights)[0]
            name, known, x = f"v{next(self._numbers)}", (len(self._inputs), list(self._values)), self.pick()
            is_write = family == "writes" and not write
            if (is_write and (self._depth or not x.is_writable)) or (x.is_empty and not x.dtype.is_floating_point):
                continue
            try:
                text = write(x) if write else self.choice(vocabulary.FAMILIES[family][1])(self, x)
                *before, last = text.split("\n")
                text = text if is_write else "\n".join([*before, f"{name} = {last}"])
                code = compile(text, "<statement>", "exec")
                for scope in self._scopes:
                    exec(code, scope)
                if is_write:
                    return [Statement(text)]
                value = self._value(name)
                self.require_small(value.shape)
                if value.rank <= 5:
                    self._values.append(value)
                    return [Statement(text, name)]
            except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError, AssertionError, AttributeError):
                pass
            del self._inputs[known[0] :]
            self._values = known[1]
        return []

    def _body(self, parameters, like):
        """Statements over new names for some expressions, and a last expression of the same type as `like`."""
        outer, lines = list(self._values), []
        for name, expression in parameters.items():
            for scope in self._scopes:
                scope[name] = eval(expression, scope)
            self._values.append(self._value(name))
        self._depth += 1
        try:
            for _ in range(self.randint(1, 3)):
                lines += self._statement(self._control_flow if self._depth < 2 and self.chance(0.12) else None)
            first = next(iter(parameters))
            made = [value for value in self._values if value.name in {x.result for x in lines}]
            used = _read_by(lines)
            terms = [vocabulary.converted(x, like.dtype) + ("" if x.shape == like.shape else ".sum()")
                     for x in made if x.name not in used]  # fmt: skip
        finally:
            self._depth -= 1
            self._values = outer
        result = f"({' + '.join([first, *terms])}).to({like.dtype}).clone(memory_format=torch.contiguous_format)"
        return "".join(textwrap.indent(line.text, "    ") + "\n" for line in lines), result

    def _control_flow(self, x):
        label, carry, row = f"f{next(self._numbers)}", f"v{next(self._numbers)}", f"v{next(self._numbers)}"
        outer, start = {value.name for value in self._values}, f"{x}.clone(memory_format=torch.contiguous_format)"
        kind = self.choice(["cond", "cond", "while_loop", "scan"])
        if kind == "while_loop" and self._has["gradients"]:
            kind = "cond"  # PyTorch's derivative of a loop is wrong at zero trips.
        sequence = self.pick(lambda y: y.rank and self._count(y.shape[:1]) < 40) if kind == "scan" else None
        parameters = {carry: start} | ({row: f"{sequence}[0]"} if kind == "scan" else {})
        bodies = [self._body(parameters, x) for _ in range(1 + (kind == "cond"))]
        outer |= {spec.name for spec in self._inputs}
        fixed = "".join(f"{name}, " for name in names_in(" ".join(map(" ".join, bodies))) if name in outer)
        (lines, result), count = bodies[0], self.new((), torch.int64, "index", 2 if kind == "cond" else 4)
        if kind == "cond":
            branches = [
                f"def {label}_{n}({carry}, {fixed}):\n{a}    return ({b},)\n" for n, (a, b) in enumerate(bodies)
            ]
            return f"{''.join(branches)}cond({count} > 0, {label}_0, {label}_1, ({start}, {fixed}))[0]"
        if kind == "while_loop":
            body = f"def {label}(left, {carry}, {fixed}):\n{lines}    return left - 1, {result}\n"
            return f"{body}while_loop(lambda left, *_: left > 0, {label}, ({count}.clone(), {start}), ({fixed}))[1]"
        body = f"def {label}({carry}, {row}, {fixed}):\n{lines}    return [{result}, {carry}.clone()]\n"
        return f"{body}scan({label}, [{start}], [{sequence}], ({fixed}))[{self.randrange(2)}]"


def _tamed(spec):
    """With no index out of range. Whether eager notices one that moves no elements depends on the op."""
    return spec._replace(fill="index") if getattr(spec, "fill", "") == "stray index" else spec


def _read_by(statements):
    """The names whose values reach a result or a write. PyTorch drops other values, and their errors with them."""
    read = set()
    for text, result in statements:
        target = result or names_in(text.rpartition("out=")[2])[0]
        read = (read | set(names_in(_METADATA.sub("", text)))) - {target}
    return read


def _without_gradients(program):
    return program._replace(inputs=tuple(x._replace(grad=False) if isinstance(x, Input) else x for x in program.inputs))
