"""A kernel's description to Triton text, and several kernels to one launch.

A kernel finds its arguments in one row of a table in device memory, so a CUDA graph can be replayed on new
addresses, and equal kernels can share a launch. A row holds the gate, the buffers and then the sizes. The gate is
the address of a word, and the kernel does nothing unless that is zero. Word 0 of the table is the run's status.
"""

import json
import textwrap
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from graphkiln.backends.gpu.codegen.arithmetic import INTEGER_POWER, triton_type
from graphkiln.backends.gpu.codegen.attention import attention_kernel
from graphkiln.backends.gpu.codegen.contraction import contraction_kernel
from graphkiln.backends.gpu.codegen.kernel import POINTER_ALIGNMENT, Body, Schedule, main_node
from graphkiln.backends.gpu.codegen.memory_bound import map_kernel, rows_kernel, scan_kernel
from graphkiln.backends.gpu.device import Gpu
from graphkiln.ir import DType, Graph, Node, Tensor
from graphkiln.ir.ops.reductions import CONTRACT, SCAN
from graphkiln.ir.ops.target_ops import LIBRARY
from graphkiln.ir.ops.views import without_reshapes
from graphkiln.ir.serialization import to_json
from graphkiln.ir.symbolic import Size, Symbol, divides, hint_of, of_atom

LARGEST_NARROW_TOTAL = 1 << 30  # of a kernel's `cycles`, for 32-bit indices


class Uses(NamedTuple):
    """What a kernel must know of its place in the graph: whether a failed check skips it, and what is unaligned."""

    is_gated: bool = False
    unaligned: tuple[int, ...] = ()  # arguments


@dataclass(frozen=True)
class Source:
    """One generated kernel or library call. `cycles` adds up all extents and sizes, so it also bounds every index."""

    name: str
    text: str
    call: dict[str, Any] | None  # for a library
    argument_bytes: list[Size]
    body: Body | None
    row_length: int
    cycles: Size
    scratch_bytes: Size = 0

    @property
    def units(self) -> Size:
        return self.body.units if self.body else 1

    @property
    def overwrites(self) -> list[tuple[int, int]]:
        return self.body.overwrites if self.body else []


def _kernel_body(body: Graph, uses: Uses, schedule: Schedule | None, gpu: Gpu) -> Body:
    if not schedule:
        return scan_kernel(body, gpu) if body.outputs[0].op is SCAN else map_kernel(body, gpu)
    if not (main := main_node(body)):
        return rows_kernel(body, schedule)
    if main.op is CONTRACT:
        return contraction_kernel(body, schedule, uses.unaligned, gpu)
    return attention_kernel(body, main, schedule, gpu)


def _argument(number: int, node: Node, unaligned: Collection[int]) -> str:
    word = f"tl.load(row + {1 + number})"
    if not isinstance(node.type, Tensor):
        return f"p{number} = {word}"  # a check's code
    pointer = f"{word}.to(tl.pointer_type({triton_type(DType.U8 if node.dtype is DType.BOOL else node.dtype)}))"
    is_aligned = divides(POINTER_ALIGNMENT, node.tensor.nbytes) and number not in unaligned
    return f"p{number} = " + (f"tl.multiple_of({pointer}, {POINTER_ALIGNMENT})" if is_aligned else pointer)


def _library_call(body: Graph, call: Node) -> dict[str, Any]:
    arguments = [body.parameters.index(without_reshapes(operand)) for operand in call.inputs]
    dtypes = [operand.dtype for operand in call.inputs]
    return {**call.attrs, "arguments": arguments, "dtypes": dtypes, "results": [x.tensor for x in body.outputs]}


def generate(
    name: str, body: Graph, sizes: Sequence[Symbol], uses: Uses, schedule: Schedule | None, gpu: Gpu
) -> Source:
    arguments = [*body.parameters, *body.outputs]
    extents = dict.fromkeys(node.numel for node in body.nodes if isinstance(node.type, Tensor))
    figures = 1 + len(arguments) + len(sizes), sum([*extents, *map(of_atom, sizes)])
    nbytes = [argument.tensor.nbytes if isinstance(argument.type, Tensor) else 0 for argument in arguments]
    if (main := main_node(body)) and main.op is LIBRARY:
        return Source(name, "", _library_call(body, main), nbytes, None, *figures)
    kernel = _kernel_body(body, uses, schedule, gpu)
    lines = [_argument(number, node, uses.unaligned) for number, node in enumerate(arguments)]
    lines += [f"{size.name} = tl.load(row + {number})" for number, size in enumerate(sizes, 1 + len(arguments))]
    lines += ["gate = tl.load(row).to(tl.pointer_type(tl.int64))"] * uses.is_gated
    lines += ["lib.await_earlier_kernels()"] * gpu.overlaps_launches
    lines += ["if tl.load(gate) == 0:", *(f"    {line}" for line in kernel.lines)] if uses.is_gated else kernel.lines
    text = f"@jit\ndef {name}(table, row, unit, INDEX: tl.constexpr):\n" + textwrap.indent("\n".join(lines), "    ")
    return Source(name, text, None, nbytes, kernel, *figures)


def launch_name(kernels: Collection[str]) -> str:
    return "+".join(sorted(set(kernels)))


def launch_text(sources: Collection[Source]) -> str:
    """JSON. For each kernel, in the order of their names, a launch takes its first block, units and first row."""
    sources = sorted(sources, key=lambda source: source.name)
    bodies = [source.body for source in sources if source.body]
    symbolic = to_json({"call": sources[0].call, "bytes": {source.name: source.argument_bytes for source in sources}})
    if not bodies:
        return json.dumps({"symbolic": symbolic})
    entry = f"{sources[0].name}_of_{len(sources)}"
    parameters = "".join(f"first{n}, units{n}, row{n}, " for n in range(len(sources)))
    lines = ["block = tl.program_id(0)"]
    for n, source in reversed(list(enumerate(sources))):
        keyword = "if" if n + 1 == len(sources) else "elif"
        row = f"table + row{n} + (block - first{n}) // units{n} * {source.row_length}"
        call = f"{source.name}(table, {row}, ((block - first{n}) % units{n}).to(INDEX), INDEX)"
        lines += [f"{keyword} block >= first{n}:" if n else "else:", f"    {call}"] if len(sources) > 1 else [call]
    main = f"@jit\ndef {entry}(table, {parameters}INDEX: tl.constexpr):\n" + textwrap.indent("\n".join(lines), "    ")
    functions = [source.text for source in sources]
    functions += [INTEGER_POWER] * any("integer_power(" in function for function in functions)
    schedule = bodies[0].schedule
    launch: dict[str, Any] = {"entry": entry, "warps": schedule.warps, "stages": schedule.stages}
    launch["registers"] = schedule.most_registers if schedule.resident else None
    launch["wide"] = any(hint_of(source.cycles) > LARGEST_NARROW_TOTAL for source in sources)
    launch["accumulators"] = {source.name: source.body.accumulators for source in sources if source.body}
    return json.dumps({**launch, "symbolic": symbolic, "text": "\n\n".join([*functions, main]) + "\n"})
