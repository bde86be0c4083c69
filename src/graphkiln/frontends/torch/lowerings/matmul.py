"""Matrix products."""

import functools

from graphkiln.frontends.torch.lowerings.registry import Context, Number, lowers, wide
from graphkiln.ir import Node, ops


def _product(equation: str, context: Context, a: Node, b: Node) -> Node:
    left, right, _ = equation.replace("->", ",").split(",")
    sizes = dict(zip(right + left, b.shape + a.shape, strict=True))  # One form for each letter's size.
    return ops.contract(equation, wide(a), ops.reshape(wide(b), [sizes[letter] for letter in right]))


def _added_product(
    equation: str, context: Context, addend: Node, a: Node, b: Node, beta: Number = 1, alpha: Number = 1
) -> Node:
    def scaled(x: Node, factor: Number) -> Node:
        x = context.operand(x, context.dtype.widened)
        return x if factor == 1 else x * context.coefficient(factor)

    # As in BLAS, a term with a zero factor is not read, so its NaNs do not spread.
    product = scaled(_product(equation, context, a, b), alpha)
    return product if beta == 0 else product + scaled(addend, beta)


for _equation, _plain, _added in (
    ("mk,kn->mn", "mm.default", "addmm.default"),
    ("bmk,bkn->bmn", "bmm.default", "baddbmm.default"),
    ("mk,k->m", "mv", "addmv"),
    ("k,k->", "dot vdot", ""),
):
    lowers(_plain)(functools.partial(_product, _equation))
    lowers(_added)(functools.partial(_added_product, _equation))
