"""A session's fast path for a small model that is called repeatedly with the same shapes.

The inputs and outputs are copied through staging buffers, so that every address in the task table is fixed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphkiln.backends.cpu.executor.staging import STATUS, StagedProgram
from graphkiln.ir.interpreter import Array
from graphkiln.runtime import observers
from graphkiln.runtime.calls import array_allocators
from graphkiln.serving.runner import Binding

# Takes the inputs by name or by position. It gives None for any call that must go the usual way.
Shortcut = Callable[[Any], list[Array] | None]
_MOST_COPIED_BYTES = 1 << 16
_MOST_WORKSPACE_BYTES = 1 << 22


def no_shortcut(given: Any) -> None:
    return None


def shortcuts(binding: Binding, arrays: Sequence[Array]) -> tuple[Shortcut, Shortcut]:
    """One for a dict of inputs, and one for a tuple. `arrays` are those of a call that the binding serves."""
    model, frozen = binding.model, binding.program
    is_small = binding.passed_bytes <= _MOST_COPIED_BYTES and binding.bound.workspace_bytes <= _MOST_WORKSPACE_BYTES
    if not is_small or model.takes_seed or model.states or frozen.program.has_late_outputs:
        return no_shortcut, no_shortcut
    inputs = [allocate() for allocate in array_allocators(model.inputs, binding.sizes)]
    outputs = [allocate() for allocate in array_allocators(model.graph.outputs, binding.sizes)]
    program = StagedProgram(frozen.program, binding.sizes, [*frozen.arrays, *inputs, *outputs])
    if not program.is_brief:
        return no_shortcut, no_shortcut
    idle, walk, words = [program], program.walk, program.words
    ndarray, copy, is_observed = np.ndarray, np.ndarray.copy, observers.is_observed

    def by(kind: Any, keys: Sequence[Any]) -> Shortcut:
        count, places = len(keys), [(key, x.shape, x.dtype, x) for key, x in zip(keys, inputs, strict=True)]
        flags = [(keys[position], arrays[position].tobytes()) for position in model.deciding_inputs]

        def shortcut(given: Any) -> list[Array] | None:
            if type(given) is not kind or len(given) != count or is_observed():
                return None
            try:
                token = idle.pop()
            except IndexError:  # Another thread has it.
                return None
            try:
                for key, shape, dtype, place in places:
                    if type(array := given[key]) is not ndarray or array.shape != shape or array.dtype != dtype:
                        return None
                    place[...] = array
                for key, value in flags:
                    if given[key].tobytes() != value:
                        return None
                walk()
                if words[STATUS]:
                    words[STATUS] = 0
                    return None
                return [*map(copy, outputs)]
            except KeyError:
                return None
            finally:
                idle.append(token)

        return shortcut

    return by(dict, [port.name for port in model.interface.inputs]), by(tuple, range(len(inputs)))
