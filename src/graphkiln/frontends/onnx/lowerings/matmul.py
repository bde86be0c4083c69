"""Matrix products."""

import re
import string
from collections import Counter

from graphkiln.frontends.onnx import patterns
from graphkiln.frontends.onnx.context import Context
from graphkiln.frontends.onnx.lowerings.registry import lowers
from graphkiln.ir import Node, ops
from graphkiln.ir.graph import require
from graphkiln.ir.ops.views import transpose_by_letters
from graphkiln.ir.symbolic import Shape, Size, product

_BATCH_LETTERS = "abcdefghijlopq"
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def as_matrices(context: Context, a: Node, b: Node) -> tuple[Node, Node, Shape]:
    """`[*batch, m, k]`, then `[k, n]` or `[*batch, k, n]`, then the shape of their product as NumPy has it."""
    require(a.rank > 0 and b.rank > 0, "a scalar is no matrix")
    rows, columns = a.shape[-2:-1], b.shape[-1:] * (b.rank > 1)
    a = a if rows else ops.reshape(a, (1, *a.shape))
    b = b if columns else ops.reshape(b, (*b.shape, 1))
    depth = b.shape[-2] if isinstance(b.shape[-2], int) else a.shape[-1]
    a, b = context.fit(a, (*a.shape[:-1], depth)), context.fit(b, (*b.shape[:-2], depth, b.shape[-1]))
    batch = context.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    is_shared = all(size == 1 for size in b.shape[:-2]) and not (b.rank > 2 and all(size == 1 for size in batch))
    b = ops.reshape(b, b.shape[-2:]) if is_shared else context.broadcast_to(b, (*batch, *b.shape[-2:]))
    return context.broadcast_to(a, (*batch, *a.shape[-2:])), b, (*batch, *rows, *columns)


def product_of(context: Context, a: Node, b: Node) -> Node:
    a, b, shape = as_matrices(context, a, b)
    if b.rank == 2:
        return ops.reshape(ops.contract("mk,kn->mn", ops.reshape(a, (product(a.shape[:-1]), a.shape[-1])), b), shape)
    batch = _BATCH_LETTERS[: a.rank - 2]
    return ops.reshape(ops.contract(f"{batch}mk,{batch}kn->{batch}mn", a, b), shape)


@lowers("MatMul", widens=True)
def matmul(context: Context, a: Node, b: Node) -> Node:
    result = product_of(context, a, b)
    return patterns.attention(context, result) or result


@lowers("Gemm", since=7, widens=True)
def gemm(
    context: Context,
    a: Node,
    b: Node,
    c: Node | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    def scaled(x: Node, factor: float) -> Node:
        require(x.dtype.is_float or factor == int(factor), "integers cannot be scaled by a fraction")
        return x if factor == 1 else x * factor

    require(b.rank == 2, "its second operand is no matrix")
    a = patterns.swapped(a) if transA and a.rank > 1 else a
    result = scaled(product_of(context, a, patterns.swapped(b) if transB else b), alpha)
    return result + scaled(context.broadcast_to(c, result.shape), beta) if c and beta else result


def _terms(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """The operands' letters and the result's, with an ellipsis written out."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    matches = [_TERM.fullmatch(term) for term in (*given.split(","), wanted)]
    *inputs, output = (match for match in matches if match)
    require(all(matches) and len(inputs) == len(ranks), f"{equation!r:.80} is no equation for {len(ranks)} operands")
    spares = [rank - len(match[1] + match[3]) for match, rank in zip(inputs, ranks, strict=True)]
    require(all(n >= 0 if match[2] else n == 0 for match, n in zip(inputs, spares, strict=True)), "ranks do not fit")
    hidden = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(spares)]
    terms = [match[1] + hidden[len(hidden) - n :] + match[3] for match, n in zip(inputs, spares, strict=True)]
    if arrow:
        return terms, output[1] + hidden * bool(output[2]) + output[3]
    return terms, hidden + "".join(sorted(x for x, count in Counter(given).items() if count == 1 and x.isalpha()))


@lowers("Einsum", widens=True)
def _einsum(context: Context, *operands: Node, equation: str) -> Node:
    terms, result = _terms(equation, [operand.rank for operand in operands])
    require(len(set(result)) == len(result) and set(result) <= set("".join(terms)), "the result's letters do not fit")
    sizes: dict[str, Size] = {}
    for term, x in zip(terms, operands, strict=True):
        for letter, size in zip(term, x.shape, strict=True):
            (sizes[letter],) = context.broadcast_shapes((sizes.get(letter, 1),), (size,))

    def only(x: Node, term: str, needed: str) -> tuple[Node, str]:
        """Takes diagonals, and sums over the letters that nothing else has."""
        x, once = context.broadcast_to(x, [sizes[letter] for letter in term]), "".join(dict.fromkeys(term))
        if once != term:
            x = ops.remap(x, list(map(sizes.__getitem__, once)), lambda *at: [at[once.index(name)] for name in term])
        summed = ops.reduce("add", x, [axis for axis, letter in enumerate(once) if letter not in needed])
        return summed, "".join(letter for letter in once if letter in needed)

    total, letters = only(operands[0], terms[0], "".join([*terms[1:], result]))
    for number in range(1, len(operands)):
        later = "".join([*terms[number + 1 :], result])
        x, term = only(operands[number], terms[number], letters + later)
        kept = "".join(
            letter for letter in dict.fromkeys(result + letters + term) if letter in later and letter in letters + term
        )
        total, letters = ops.contract(f"{letters},{term}->{kept}", total, x), kept
    return transpose_by_letters(total, letters, result)
