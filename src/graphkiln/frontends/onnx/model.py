"""An ONNX model that has been read, and can be imported for any inputs."""

import numbers
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from graphkiln.frontends.model import Interface, Model, Port
from graphkiln.frontends.onnx.importer import NeedsExample, import_model
from graphkiln.frontends.onnx.reader import read_source
from graphkiln.frontends.onnx.source import Source
from graphkiln.frontends.onnx.support import require_supported
from graphkiln.frontends.onnx.weights import fingerprint, spill_weights
from graphkiln.ir.interpreter import Array


class OnnxModel(NamedTuple):
    source: Source

    @staticmethod
    def read(file: Path | bytes, sizes: Mapping[str, int], options: Any = None) -> "OnnxModel":
        """`sizes` fixes free sizes by name."""
        require_supported(source := read_source(file, options))
        spill_weights(source)
        inputs, outputs, metadata = source.interface
        free = list(dict.fromkeys(size for port in inputs for size in port.shape or () if isinstance(size, str)))
        for name, value in sizes.items():
            if name not in free:
                raise ValueError(f"The model has no size named {name!r}. Its free sizes are {free}.")
            if not isinstance(value, numbers.Integral) or value < 0:
                raise ValueError(f"The size {name!r} must be a whole number, not {value!r}.")

        def fixed(port: Port) -> Port:
            shape = port.shape and [int(sizes[n]) if isinstance(n, str) and n in sizes else n for n in port.shape]
            return port._replace(shape=shape)

        return OnnxModel(
            source._replace(interface=Interface(tuple(map(fixed, inputs)), tuple(map(fixed, outputs)), metadata))
        )

    @property
    def interface(self) -> Interface:
        return self.source.interface

    @property
    def optional(self) -> tuple[Port, ...]:
        return self.source.optional

    @property
    def about(self) -> Mapping[str, Any]:
        return self.source.about

    def taking(self, names: Collection[str]) -> "OnnxModel":
        """With these optional inputs as required ones, after the others."""
        main, interface = self.source.main, self.interface
        inputs = *interface.inputs, *(Port(*port) for port in self.optional if port.name in names)
        order = dict.fromkeys((*(port.name for port in inputs), *main.inputs))
        defaults = {name: array for name, array in main.initializers.items() if name not in names}
        main = main._replace(inputs=tuple(order), initializers=defaults)
        return OnnxModel(self.source._replace(main=main, interface=interface._replace(inputs=inputs), optional=()))

    def fingerprint(self) -> tuple[str, list[Array]]:
        return fingerprint(self.source)

    def imported(self, examples: Sequence[Array] | None, flags: Mapping[int, int] = {}) -> Model | str:
        try:
            return import_model(self.source, examples, flags)
        except NeedsExample as need:
            return str(need)
