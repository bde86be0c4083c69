"""The statements that programs are made of. Each takes the generator and a value, and may fail for one that is unfit.

They avoid what eager leaves undefined: a float outside an integer's range, and a write that overlaps its source.
"""

from math import inf, nan

import torch

from fuzzing.inputs import size_in

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
_WHOLE = [0, 1, -1, 2, 3, -2, 4, 7, 100, 255, 300]
_NUMBERS = [*_WHOLE, 0.0, -0.0, 1.0, 0.5, -0.25, 0.1, 2.0, 3.5, 1e-3, 1e5, inf, -inf, nan, True]


def words(g, text):
    return g.choice(text.split())


def axis(g, x):
    return g.randrange(-x.rank, x.rank) if x.rank else g.choice([0, -1])


def axes(g, x):
    return tuple(g.sample(range(x.rank), g.randint(1, x.rank)))


def scalar(g, x):
    return g.number(_NUMBERS if x.dtype.is_floating_point or g.chance(0.2) else _WHOLE)


def storable(g, x):
    return g.number(_NUMBERS if x.dtype.is_floating_point else _WHOLE[:8])


def operand(g, x):
    return scalar(g, x) if g.chance(0.3) else g.beside(x)


def converted(x, dtype):
    is_narrowed = x.dtype.is_floating_point and dtype in INTEGERS
    return f"{x}{'.nan_to_num().clamp(-120, 120)' * is_narrowed}.to({dtype})"


def mask(g, x):
    y = g.beside(x, within=True)
    return y if y.dtype is torch.bool else f"({y} {words(g, '> < >= !=')} {g.choice([0, 0, 1])})"


def span(g, x, dim):
    size = f"{x}.shape[{dim}]"
    start = g.choice(["", "", "1", "2", "-3", "-1", f"{size} // 2", f"{size} // 3", g.number([0, 2, 3, 5, 9])])
    return f"{start}:{g.choice(['', '', '', '-1', '-2', '5', '16', f'{size} - 1'])}{g.choice(['', '', '', ':2', ':3'])}"


def subscript(g, x):
    parts = [g.choice([":", ":", span(g, x, n), span(g, x, n), words(g, "0 -1 1 2")]) for n in range(x.rank)]
    parts = parts[: g.randint(1, x.rank)] if g.chance(0.4) else parts
    if g.chance(0.12):
        parts.insert(g.randint(0, len(parts)), "None")
    return ", ".join(parts) or "..."


def replaced(shape, dim, size):
    return tuple(size if n == dim % len(shape) else extent for n, extent in enumerate(shape))


def apart(x, y):
    """`y`, copied if writing to `x` would change it."""
    return f"{y}.clone()" if not isinstance(y, str) and y.shares_with(x) else y


def source(g, x, shape=None):
    return apart(x, g.beside(x, x.dtype, within=True) if shape is None else g.shaped(shape, x.dtype))


def _piece(g, x):
    """PyTorch takes a minute to trace thousands of pieces."""
    return max(g.choice([2, 3, 8]), max(x.tensor.shape, default=0) // 64)


def split_axis(g, x):
    dim = g.randrange(x.rank)
    factor = g.choice([n for n in (2, 3, 4, 5, 8) if size_in(x.shape[dim], 0) % n == 0])
    return f"{x}.unflatten({dim}, {g.choice([(factor, -1), (-1, factor)])})"


def expanded(g, x):
    y = g.pick(lambda y: y.rank)
    sizes = ["-1"] * x.rank
    sizes.insert(dim := g.randint(0, x.rank), g.choice(["2", "3", "8", f"{y}.shape[-1]"]))
    return f"{x}.unsqueeze({dim}).expand({', '.join(sizes)})"


def joined(g, x):
    dim = axis(g, x)

    def part():
        found = g.chance(0.7) and g.pick(
            lambda y: y.rank == x.rank and replaced(y.shape, dim, 0) == replaced(x.shape, dim, 0)
        )
        return found or g.new(replaced(x.shape, dim, g.size()) if g.chance(0.9) else (0,))

    parts = [x, *(part() for _ in range(g.choice([1, 1, 2, 5])))]
    return f"torch.cat([{', '.join(map(str, g.sample(parts, len(parts))))}], {dim})"


def divided(g, x):
    y, form = operand(g, x), words(g, "{}//{} {}%{} torch.fmod({},{}) torch.div({},{},rounding_mode='trunc')")
    if not x.dtype.is_floating_point and ("trunc" in form or g.chance(0.85)):
        y = f"({g.beside(x)} % 7 * 6 - 15)"  # Eager dies of the smallest integer over -1.
    return form.replace(",", ", ").format(x, y)


def product(g, x):
    g.require_small((*x.shape, 1 + 7 * (x.dtype.itemsize == 2)))  # Eager is slow in half precision.
    if g.chance(0.5):
        found = g.chance(0.6) and g.pick(lambda y: y.dtype == x.dtype and y.rank > 1 and y.shape[-2] == x.shape[-1])
        batch = x.shape[:-2] if g.chance(0.3) else ()
        return f"{x} @ {found or g.new((*batch, x.shape[-1], g.size()), x.dtype)}"
    y = g.shaped((g.size(), x.shape[-1]), x.dtype)
    bias = g.shaped(y.shape[:1], x.dtype)
    return g.choice([f"F.linear({x}, {y})", f"F.linear({x}, {y}, {bias})", f"{y} @ {x}.mT"])


def convolution(g, x):
    """Its weights are finite, since only some of eager's kernels multiply them by the padding."""
    rank, channels = x.rank - 2, size_in(x.shape[1], 0)
    g.require_small((*x.shape, 2))
    groups = g.choice([1, 1, channels])
    weight = g.new((groups * g.choice([1, 2, 9]), channels // groups, *g.choices([1, 2, 3], k=rank)), x.dtype, "normal")
    options = f"stride={g.choice([1, 1, 2])}, padding={g.randint(0, 2)}, dilation={g.choice([1, 1, 2])}"
    return f"F.conv{g.choice([n for n in (1, 2) if n == rank])}d({x}, {weight}, {options}, groups={groups})"


def attention(g, x):
    key = g.shaped(replaced(x.shape, -2, g.size()), x.dtype)
    g.require_small((*x.shape[:-1], key.shape[-2]))
    value, scores = g.shaped(key.shape, x.dtype), f"{x} @ {key}.mT * {g.choice([0.125, 0.3, 1])}"
    if g.chance(0.3):
        return f"F.scaled_dot_product_attention({x}, {key}, {value}, is_causal={g.chance(0.5)})"
    hidden = f".masked_fill(torch.ones({x}.shape[-2], {key}.shape[-2]).triu(1).bool(), -inf)" * g.chance(0.4)
    return f"({scores}){hidden}.softmax({g.choice([-1, -1, -2])}) @ {value}"


def gathered(g, x):
    dim = axis(g, x)
    return f"{x}.gather({dim}, {g.index(replaced(x.shape, dim, g.size()), x.shape[dim])})"


def picks(g, x):
    shape, chosen = g.new_shape(g.choice([1, 1, 2])), g.sample(range(x.rank), min(x.rank, g.choice([1, 1, 2])))
    g.require_small([*shape, *(size for n, size in enumerate(x.shape) if n not in chosen)])
    return ", ".join(str(g.index(shape, x.shape[n], True)) if n in chosen else ":" for n in range(max(chosen) + 1))


def scattered(g, x, suffix=""):
    dim, count = axis(g, x), g.size()
    shape = replaced(x.shape, dim, count)
    values, kind = source(g, x, shape), words(g, "scatter scatter_add scatter_reduce index_add index_copy index_fill")
    index = g.index(shape if "scatter" in kind else (count,), x.shape[dim])
    if kind == "scatter_reduce":
        values = f"{values}, '{words(g, 'sum prod amax amin mean')}', include_self={g.chance(0.5)}"
    elif kind == "index_fill" or (kind == "scatter" and g.chance(0.3)):
        values = storable(g, x)
    return f"{x}.{kind}{suffix}({dim}, {index}, {values})"


def accumulated(g, x, suffix=""):
    count = g.size()
    return (
        f"{x}.index_put{suffix}(({g.index((count,), x.shape[0], True)},), {source(g, x, (count, *x.shape[1:]))}, True)"
    )


def assigned(g, x):
    part = subscript(g, x)
    other = g.shaped(x.shape, x.dtype)
    value = storable(g, x) if g.chance(0.3) else f"{other}[{part}]{'.clone()' * other.shares_with(x)}"
    return f"{x}[{part}] {words(g, '= = += *= -=')} {value}"


def shifted(g, x):
    lead, (a, b) = ":, " * g.randrange(x.rank), g.sample(g.choice([["1:", ":-1"], ["0", "-1"], [":2", "-2:"]]), 2)
    return f"{x}[{lead}{a}] {words(g, '= +=')} {x}[{lead}{b}]{g.choice(['.clone()', ' * 2', '.flip(-1)'])}"


def reduced(g, x):
    kind = words(g, "sum sum sum mean mean amax amin var std logsumexp any all norm count_nonzero")
    if not x.rank or (g.chance(0.2) and kind != "logsumexp"):
        return f"{x}.{kind}()"
    return f"{x}.{kind}(dim={axes(g, x)}{', keepdim=True' * g.chance(0.5)})"


_UNARY = """neg abs sign floor ceil round trunc relu relu sqrt rsqrt exp expm1 log log1p log2 sin cos tanh sigmoid
    erf atan reciprocal square frac isnan isinf isfinite logical_not bitwise_not nan_to_num clone"""
_VIEWS = [
    lambda g, x: f"{x}[{subscript(g, x)}]",
    lambda g, x: f"{x}[{subscript(g, x)}]",
    lambda g, x: f"{x}.transpose({axis(g, x)}, {axis(g, x)})",
    lambda g, x: f"{x}.permute({g.sample(range(x.rank), x.rank)})",
    lambda g, x: f"{x}.flatten({g.randrange(x.rank)}, {axis(g, x)})",
    lambda g, x: f"{x}.{words(g, 'reshape reshape view')}({g.choice([(-1,), (-1, 2), (3, -1), (2, -1, 4)])})",
    lambda g, x: f"{x}.reshape({x}.shape[{axis(g, x)}], -1)",
    lambda g, x: f"{x}.{words(g, 'squeeze unsqueeze')}({axis(g, x)})",
    lambda g, x: f"{x}.diagonal({g.randint(-2, 2)}, {axis(g, x)}, {axis(g, x)})",
    lambda g, x: f"{x}.unfold({axis(g, x)}, {g.randint(1, 4)}, {g.randint(1, 3)})",
    lambda g, x: f"{x}.{words(g, 'chunk split')}({_piece(g, x)}, {axis(g, x)})[{g.choice([0, 1, -1])}]",
    lambda g, x: f"{x}.{words(g, 'contiguous contiguous detach')}()",
    split_axis,
    expanded,
]
_MOVES = [
    lambda g, x: f"{x}.flip({axes(g, x)})",
    lambda g, x: f"{x}.roll({g.number([1, -1, 2, 5, -9, 16])}{f', {axis(g, x)}' * g.chance(0.8)})",
    lambda g, x: f"{x}.repeat({g.choices([1, 1, 2, 3], k=x.rank + g.chance(0.2))})",
    lambda g, x: f"{x}.repeat_interleave({g.randint(1, 3)}, {axis(g, x)})",
    lambda g, x: f"F.pad({x}, {g.choices([0, 0, 1, 2, 7, -1], k=2 * g.randint(1, x.rank))}, value={storable(g, x)})",
    lambda g, x: f"F.pad({x}, {g.choices([0, 1, 2], k=2)}, '{words(g, 'reflect replicate circular')}')",
    lambda g, x: f"torch.stack([{x}, {g.shaped(x.shape)}], {g.randint(-1, x.rank)})",
    lambda g, x: f"{x}.{words(g, 'tril triu')}({g.randint(-2, 2)})",
    joined,
    joined,
]
_MAPS = [
    *[lambda g, x: f"{x} {words(g, '+ + - * * /')} {operand(g, x)}"] * 5,
    *[lambda g, x: f"{x}.{words(g, _UNARY)}()"] * 3,
    lambda g, x: f"{scalar(g, x)} {words(g, '+ - * /')} {x}",
    lambda g, x: f"{x} {words(g, '< <= > >= == !=')} {operand(g, x)}",
    lambda g, x: f"{x} {words(g, '& | ^')} {operand(g, x)}",
    lambda g, x: f"{x} {words(g, '<< >>')} {g.choice([0, 1, 3, 7, f'({g.beside(x)} & 7)'])}",
    lambda g, x: f"{x}.{words(g, 'maximum minimum fmax atan2 logical_and logical_xor')}({g.beside(x)})",
    lambda g, x: f"{x}.{words(g, 'add sub')}({g.beside(x)}, alpha={g.number([2, -1, 0.5, 0, 3])})",
    lambda g, x: f"{x} ** {g.number([0, 1, 2, 2, 3, 5, 0.5, -1, -0.5, 1.5])}",
    lambda g, x: f"{x}.clamp({g.choice([None, scalar(g, x)])}, {g.choice([None, scalar(g, x)])})",
    lambda g, x: f"torch.where({mask(g, x)}, {x}, {operand(g, x)})",
    lambda g, x: f"{x}.masked_fill({mask(g, x)}, {storable(g, x)})",
    lambda g, x: f"F.{words(g, 'gelu silu leaky_relu softplus elu hardtanh logsigmoid')}({x})",
    lambda g, x: f"{x} {words(g, '+ * / -')} {x}.{words(g, 'numel() size(-1) size(0)')}",
    lambda g, x: f"{x} {words(g, '+ * <')} torch.arange({x}.shape[-1]{g.choice(['', f', dtype={g.dtype()}'])})",
    lambda g, x: f"torch.full_like({x}, {storable(g, x)})",
    *[lambda g, x: converted(x, g.dtype())] * 2,
    divided,
]
_REDUCTIONS = [
    *[reduced] * 5,
    lambda g, x: f"{x} {words(g, '- * /')} {x}.{words(g, 'sum mean amax')}({axis(g, x)}, keepdim=True)",
    lambda g, x: f"{x}.{words(g, 'argmax argmin')}({g.choice(['', axis(g, x), axis(g, x)])})",
    lambda g, x: f"{x}.{words(g, 'max min')}({axis(g, x)}, {g.chance(0.5)})[{g.randrange(2)}]",
    lambda g, x: f"{x}.{words(g, 'cumsum cumsum softmax softmax log_softmax prod')}({axis(g, x)})",
    lambda g, x: f"{x}.{words(g, 'cumsum softmax log_softmax')}({axis(g, x)})",
    lambda g, x: g.choice([f"F.batch_norm({x}, None, None, training=True)", f"F.group_norm({x}, {g.randint(1, 2)})"]),
    lambda g, x: f"F.layer_norm({x}, {x}.shape[-1:], {g.choice([None, g.shaped(x.shape[-1:], x.dtype)])})",
]
_PRODUCTS = [
    *[product] * 5,
    lambda g, x: f"{x}.addmm({g.shaped((x.shape[0], n := g.size()), x.dtype)}, {g.shaped((n, x.shape[1]), x.dtype)})",
    lambda g, x: f"{x}.mT @ {g.shaped(x.shape, x.dtype)}",
    lambda g, x: f"{x} @ {g.shaped(x.shape[-1:], x.dtype)}",
    lambda g, x: f"F.{words(g, 'max_pool2d avg_pool2d')}({x}, {g.randint(2, 3)}, {g.randint(1, 2)}, {g.randint(0, 1)})",
    convolution,
    convolution,
    attention,
]
_INDEXING = [
    lambda g, x: f"{x}[{picks(g, x)}]",
    lambda g, x: f"{x}.index_select({(dim := axis(g, x))}, {g.index((g.size(),), x.shape[dim])})",
    lambda g, x: f"F.embedding({g.index(g.new_shape(g.randint(1, 2)), x.shape[0])}, {x})",
    lambda g, x: f"{x}.gather({(dim := axis(g, x))}, {g.shaped(x.shape)}.argmax({dim}, True))",
    lambda g, x: f"F.cross_entropy({x}, {g.index(x.shape[:1] + x.shape[2:], x.shape[1])})",
    gathered,
    scattered,
    scattered,
    accumulated,
]
_WRITES = [
    *[lambda g, x: f"{x}.{words(g, 'add_ add_ sub_ mul_ div_')}({apart(x, g.beside(x, within=True))})"] * 2,
    lambda g, x: f"{x}.{words(g, 'add_ mul_ fill_ clamp_min_')}({storable(g, x)})",
    lambda g, x: f"{x}.{words(g, 'zero_ neg_ abs_ relu_ tanh_ floor_ tril_')}()",
    lambda g, x: f"{x}.copy_({source(g, x)})",
    lambda g, x: f"{x}.copy_({converted(g.beside(x, within=True), x.dtype)}.clone())",
    lambda g, x: f"{x}.masked_fill_({mask(g, x)}.clone(), {storable(g, x)})",
    lambda g, x: f"{x}[{g.shaped(x.shape[: g.randint(1, x.rank)])} > 0] = {storable(g, x)}",
    lambda g, x: f"{x}[{picks(g, x)}] {words(g, '= +=')} {storable(g, x)}",
    lambda g, x: f"torch.mul({source(g, x, x.shape)}, {source(g, x)}, out={x})",
    lambda g, x: scattered(g, x, "_"),
    lambda g, x: accumulated(g, x, "_"),
    assigned,
    assigned,
    shifted,
]
FAMILIES = {
    "views": (5, _VIEWS),
    "moves": (3, _MOVES),
    "maps": (7, _MAPS),
    "reductions": (3, _REDUCTIONS),
    "products": (2, _PRODUCTS),
    "indexing": (2, _INDEXING),
    "writes": (4, _WRITES),
}
# These come last in a program, since Dynamo assumes that such a size is not one.
SIZED_BY_DATA = [
    lambda g, x: f"{x}[{g.shaped(x.shape[: g.randint(1, x.rank)])} > 0]{words(g, '*2 .sum(0) .cumsum(0) .clone()')}",
    lambda g, x: f"{x}.nonzero()",
    lambda g, x: f"{x} * {g.pick()}.sum().item()",
]
