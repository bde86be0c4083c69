"""Seeded random graphs of views, maps, reductions, contractions and state."""

import random

from differential import state, tensor

from graphkiln.ir import DType, ops
from graphkiln.ir.symbolic import hint_of, product, symbol

N = symbol("n", low=2, hint=16)
SIZES = [1, 2, 3, 4, 8, 12, 17, 64, 140, 700, N, N + 1]


class RandomGraph:
    def __init__(self, seed, steps=14):
        self.rng = random.Random(seed)
        self.parameters, self.values, self.refs = [], [], []
        self.effects = ops.Effects()
        self.sizes = self.rng.sample(SIZES, 3)
        self.fresh(self.shape())
        makers = [getattr(self, name) for name in dir(self) if name.startswith("make_")]
        for _ in range(steps):
            value = self.rng.choice(makers + [self.make_binary] * 3)(self.pick())
            if value is not None and hint_of(value.numel) < 100_000:
                self.values.append(value)
        self.outputs = [self.values[-1], *(self.pick() for _ in range(self.rng.randrange(3)))]

    def shape(self):
        shape = [self.rng.choice(self.sizes) for _ in range(self.rng.randint(1, 3))]
        return shape if hint_of(product(shape)) < 50_000 else shape[:2]

    def pick(self):
        return self.rng.choice(self.values[-4:] if self.rng.random() < 0.7 else self.values)

    def axis(self, x):
        return self.rng.randrange(x.rank)

    def fresh(self, shape):
        if self.rng.random() < 0.4:
            self.refs.append(state(*shape))
            self.parameters.append(self.refs[-1])
            self.values.append(self.effects.load(self.refs[-1]))
        else:
            self.parameters.append(tensor(*shape))
            self.values.append(self.parameters[-1])
        return self.values[-1]

    def like(self, shape):
        found = [each for each in self.values if each.shape == tuple(shape)]
        return self.rng.choice(found) if found and self.rng.random() < 0.8 else self.fresh(shape)

    def make_unary(self, x):
        return ops.elementwise(self.rng.choice(["tanh", "neg", "abs", "erf"]), x)

    def make_binary(self, x):
        shape = [1 if self.rng.random() < 0.15 else size for size in x.shape]
        other = self.rng.choice([self.like(shape)] * 5 + [0.5, 1.0])
        return ops.elementwise(self.rng.choice(["add", "sub", "mul", "max"]), x, other)

    def make_transpose(self, x):
        return ops.transpose(x, self.rng.sample(range(x.rank), x.rank))

    def make_reshape(self, x):
        shuffled = self.rng.sample(x.shape, x.rank)
        cut = self.rng.randint(0, x.rank)
        return ops.reshape(x, self.rng.choice([shuffled, [product(shuffled[:cut]), *shuffled[cut:]]]))

    def make_broadcast(self, x):
        return ops.broadcast(x, [self.rng.choice(self.sizes) if size == 1 else size for size in x.shape])

    def make_slice(self, x):
        if not x.rank:
            return None
        axis = self.axis(x)
        size = x.shape[axis]
        choices = [(size - 1, size, -1), (0, (size + 1) // 2, 2), (size // 2, size - size // 2, 1)]
        return ops.narrow(x, axis, *self.rng.choice(choices))

    def make_pad(self, x):
        before, after = ([self.rng.randrange(3) for _ in x.shape] for _ in range(2))
        return ops.pad(x, before, after, 0.25)

    def make_concat(self, x):
        if not x.rank:
            return None
        axis = self.axis(x)
        parts = [x, *(self.like(x.shape) for _ in range(self.rng.choice([1, 1, 2, 4])))]
        return ops.concat([*parts, *[ops.narrow(x, axis, 0, 1)] * self.rng.randrange(2)], axis)

    def make_sum_of_sums(self, x):
        if x.rank != 2:
            return None
        parts = [x, *(self.like(x.shape) * factor for factor in (2, 3))]
        if self.rng.random() < 0.5 and hint_of(x.shape[1]) < 300:
            return sum(ops.contract("km,kn->mn", part, self.like(x.shape)) for part in parts) * 0.1
        return sum(ops.reduce("add", part, [0]) for part in parts) * 0.1

    def make_reduce(self, x):
        axes = [axis for axis in range(x.rank) if self.rng.random() < 0.5]
        return ops.reduce(self.rng.choice(["add", "max"]), x, axes, self.rng.random() < 0.5) * 0.1

    def make_normalise(self, x):
        return x - ops.reduce("max", x, [self.axis(x)], keep_axes=True) if x.rank else None

    def make_contract(self, x):
        if not 0 < x.rank < 5:
            return None
        left = "abcd"[: x.rank]
        sizes = {**dict(zip(left, x.shape, strict=True)), "z": self.rng.choice(self.sizes)}
        summed, *others = self.rng.sample(left, len(left))
        right = [summed, "z", *(letter for letter in others if self.rng.random() < 0.4)]
        result = [*others, "z"]
        for letters in (right, result):
            if self.rng.random() < 0.5:
                self.rng.shuffle(letters)
        if hint_of(product(sizes.values())) > 3_000_000:
            return None
        other = self.like([sizes[letter] for letter in right])
        return ops.contract(f"{left},{''.join(right)}->{''.join(result)}", x, other) * 0.1

    def make_gather_and_scatter(self, x):
        if not x.rank:
            return None
        self.parameters.append(targets := tensor(x.shape[0], dtype=DType.I64))
        if self.rng.random() < 0.5:
            return ops.scatter_reduce("add", x, targets, self.rng.choice(self.sizes))
        rows = ops.reshape(targets, (x.shape[0], *[1] * (x.rank - 1)))
        return ops.gather(x, [rows, *range(1, x.rank)], x.shape)

    def make_assign(self, x):
        fitting = [ref for ref in self.refs if ref.type.tensor == x.type]
        if not fitting:
            return None
        self.effects.assign(self.rng.choice(fitting), x)
        return self.effects.load(self.rng.choice(self.refs))
