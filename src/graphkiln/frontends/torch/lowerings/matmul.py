"""Matrix products."""

import functools
import string
from typing import Any

from graphkiln.frontends.torch.lowerings.registry import Context, Number, lowers, wide
from graphkiln.ir import Node, ops
from graphkiln.ir.symbolic import hint_of, product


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
    term = scaled(_product(equation, context, a, b), alpha)
    return term if beta == 0 else term + scaled(addend, beta)


for _equation, _plain, _added in (
    ("mk,kn->mn", "mm.default", "addmm.default"),
    ("bmk,bkn->bmn", "bmm.default", "baddbmm.default"),
    ("bmk,bkn->mn", "", "addbmm.default"),
    ("mk,k->m", "mv", "addmv"),
    ("k,k->", "dot vdot", ""),
):
    lowers(_plain)(functools.partial(_product, _equation))
    lowers(_added)(functools.partial(_added_product, _equation))


@lowers("_trilinear")
def _trilinear(context: Context, *args: Any) -> Any:
    """Sums the product of three tensors, each of which lacks some axes. The cheapest pair goes first."""
    tensors, lacking, summed = args[:3], args[3:6], args[6]
    letters = string.ascii_letters[: tensors[0].rank + len(lacking[0])]

    def without(axes: list[int]) -> str:
        return "".join(letter for letter in letters if letter not in [letters[axis] for axis in axes])

    terms, result = [(without(axes), wide(x)) for axes, x in zip(lacking, tensors, strict=True)], without(summed)
    sizes = {letter: size for term, x in terms for letter, size in zip(term, x.shape, strict=True)}
    if any(x.shape != tuple(map(sizes.get, term)) for term, x in terms) or any(
        sum(letter in term for term in (result, *dict(terms))) < 2 for letter in letters
    ):
        return NotImplemented

    def kept(last: int) -> str:
        paired = "".join(term for number, (term, _) in enumerate(terms) if number != last)
        return "".join(letter for letter in letters if letter in paired and letter in terms[last][0] + result)

    last = min(range(3), key=lambda operand: hint_of(product(sizes[letter] for letter in kept(operand))))
    (left, a), (right, b) = terms[:last] + terms[last + 1 :]
    pair = ops.contract(f"{left},{right}->{kept(last)}", a, b)
    return ops.contract(f"{kept(last)},{terms[last][0]}->{result}", pair, terms[last][1])
