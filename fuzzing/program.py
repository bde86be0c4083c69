"""A generated program, and its text."""

import re
import textwrap
from typing import NamedTuple

import torch
from torch._higher_order_ops.scan import scan_op

from fuzzing.inputs import Input, Number

_NAME = re.compile(r"\b[vxn]\d+\b")


class _WithZeroGradients(torch.autograd.Function):
    """PyTorch's `cond` gives zeros to an operand that the branch leaves unused, and they can meet an infinity."""

    @staticmethod
    def forward(context, result, *operands):
        context.zeros = [torch.zeros_like(operand) for operand in operands]
        return result.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient, *context.zeros


def _python_cond(predicate, if_true, if_false, operands):
    results = (if_true if predicate else if_false)(*operands)
    return tuple(_WithZeroGradients.apply(result, *filter(torch.is_tensor, operands)) for result in results)


def _python_while_loop(condition, body, carries, fixed):
    while condition(*carries, *fixed):
        carries = body(*carries, *fixed)
    return tuple(carry.clone() for carry in carries)


def _python_scan(body, carries, sequences, fixed):
    (carry,), rows = carries, []
    for element in sequences[0]:
        carry, row = body(carry, element, *fixed)
        rows.append(row)
    return carry, torch.stack(rows)


_COMMON = {"torch": torch, "F": torch.nn.functional, "inf": float("inf"), "nan": float("nan")}
EAGER = _COMMON | {"cond": _python_cond, "while_loop": _python_while_loop, "scan": _python_scan}
COMPILED = (
    _COMMON | {name: getattr(torch.ops.higher_order, name) for name in ("cond", "while_loop")} | {"scan": scan_op}
)


def names_in(text):
    return list(dict.fromkeys(_NAME.findall(text)))


class Statement(NamedTuple):
    text: str
    result: str | None = None  # the name that it defines


class Program(NamedTuple):
    inputs: tuple[Input | Number, ...]
    statements: tuple[Statement, ...]
    outputs: tuple[str, ...]
    route: str = "traced"  # below Dynamo as `train_step` enters, or "compiled" by `torch.compile`
    symbolic: bool = False

    @property
    def source(self):
        lines = [*(statement.text for statement in self.statements), f"return [{', '.join(self.outputs)}]"]
        return (
            f"def program({', '.join(x.name for x in self.inputs)}):\n{textwrap.indent(chr(10).join(lines), '    ')}\n"
        )

    def function(self, names):
        scope = {"__name__": "fuzzed", **names}
        exec(self.source, scope)
        return scope["program"]

    def pruned(self):
        """Without the inputs that nothing uses."""
        used = {*self.outputs, *names_in(" ".join(statement.text for statement in self.statements))}
        return self._replace(inputs=tuple(spec for spec in self.inputs if spec.name in used))

    def script(self):
        """A Python file that checks this program again. Run it from the repository's root."""

        def described(spec):
            defaults = spec._field_defaults
            given = [repr(x) for name, x in spec._asdict().items() if name not in defaults]
            given += [f"{name}={x!r}" for name, x in spec._asdict().items() if x != defaults.get(name, x)]
            return f"    {type(spec).__name__}({', '.join(given)}),\n"

        body = "\n".join(statement.text for statement in self.statements)
        return (
            "from fuzzing.replay import *\n\n"
            f"inputs = [\n{''.join(map(described, self.inputs))}]\n"
            f'body = """\n{body}\n"""\n'
            f"replay(inputs, body, {list(self.outputs)}, route={self.route!r}, symbolic={self.symbolic})\n"
        )
