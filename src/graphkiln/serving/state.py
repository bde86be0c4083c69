"""The buffers that a session's model changes as it runs, for one sequence of calls."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from graphkiln.frontends.errors import InputError
from graphkiln.frontends.model import Port, is_blank
from graphkiln.frontends.signature import require_declared
from graphkiln.ir.interpreter import Array
from graphkiln.runtime.calls import aligned_zeros
from graphkiln.serving.arrays import as_array, gpu_of, in_order

# Takes the outputs' names, and the inputs followed by the buffers, which it updates in place.
Run = Callable[[Sequence[str] | None, Sequence[Any]], list[Any]]


def _own_copy(array: Array) -> Array:
    """A blank one's pages stay untouched until they are used."""
    copied = aligned_zeros(array.shape, array.dtype)
    if not is_blank(array):
        copied[...] = array
    return copied


class State:
    """Runs its session on buffers of its own. `Session.new_state` makes it, and its calls take turns."""

    def __init__(self, run: Run, ports: Sequence[Port], first: Sequence[Array]) -> None:
        """`ports` are the inputs, and then the buffers."""
        self._run, self._first, self.lock = run, first, threading.Lock()
        self._inputs, self._ports = ports[: len(ports) - len(first)], ports[len(ports) - len(first) :]
        self._buffers: list[Any] = list(map(_own_copy, first))
        self._device: str | None = None  # the GPU that they lie on, as tensors

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """As a call of the session."""
        outputs = self.run_in_order(None, in_order(self._inputs, inputs, named))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """As the session's `run`."""
        return self.run_in_order(output_names, in_order(self._inputs, (), input_feed))

    def run_in_order(self, output_names: Sequence[str] | None, inputs: Sequence[Any]) -> list[Any]:
        with self.lock:
            if (device := gpu_of(inputs)) != self._device:
                self._move_to(device)
            return self._run(output_names, [*inputs, *self._buffers])

    def _move_to(self, device: str | None) -> None:
        from graphkiln.frontends.torch.aten.arrays import to_tensor

        arrays = self._copies()
        self._buffers, self._device = [to_tensor(x).to(device) for x in arrays] if device else arrays, device

    def _copies(self) -> list[Array]:
        return list(map(_own_copy, map(as_array, self._ports, self._buffers)))

    def state_dict(self) -> dict[str, Array]:
        """A copy of each buffer, by its name in the model."""
        with self.lock:
            return dict(zip((port.name for port in self._ports), self._copies(), strict=True))

    def load_state_dict(self, buffers: Mapping[str, Any]) -> None:
        """Takes tensors or arrays, and ignores other names, so the module's `state_dict()` will do."""
        if missing := [port.name for port in self._ports if port.name not in buffers]:
            raise InputError(f"The state lacks {missing[0]!r}.")
        require_declared(self._ports, arrays := [as_array(port, buffers[port.name]) for port in self._ports])
        self._restart_from(arrays)

    def reset(self) -> None:
        """Goes back to the values that the model was exported with."""
        self._restart_from(self._first)

    def _restart_from(self, arrays: Sequence[Array]) -> None:
        with self.lock:
            self._buffers, self._device = list(map(_own_copy, arrays)), None

    def copy(self) -> "State":
        """One that goes on from here on its own."""
        other = State(self._run, [*self._inputs, *self._ports], self._first)
        other._buffers = list(self.state_dict().values())
        return other

    def __copy__(self) -> "State":
        return self.copy()

    def __deepcopy__(self, memo: object) -> "State":
        return self.copy()

    def __reduce__(self) -> Any:
        raise TypeError("A session's state cannot be pickled alone. Pickle its state_dict().")
