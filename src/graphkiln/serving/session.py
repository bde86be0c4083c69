"""`graphkiln.Session`: the inference interface, which sends each call to the fast path, the CPU or a GPU."""

import copy
import functools
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from graphkiln._version import __version__
from graphkiln.compat.pickling import public, with_version, without_version
from graphkiln.compat.system import in_forked_child, unbind_thread
from graphkiln.compiler.driver import collector_paused
from graphkiln.diagnostics.checking.comparison import precision_errors
from graphkiln.diagnostics.inspectable import Inspectable
from graphkiln.diagnostics.report import Report, report_of
from graphkiln.frontends.errors import InputError, ModelError
from graphkiln.frontends.fallbacks import HostOp
from graphkiln.frontends.model import Model, Port
from graphkiln.ir.interpreter import Array
from graphkiln.ir.ops.control import all_nodes
from graphkiln.ir.ops.effects import HOST
from graphkiln.runtime.calls import address_of
from graphkiln.runtime.program import BoundProgram
from graphkiln.serving.arrays import as_array, gpu_of, in_order, is_tensor
from graphkiln.serving.fast_path import Shortcut, no_shortcut, shortcuts
from graphkiln.serving.kiln.privacy import portable_model
from graphkiln.serving.kiln.writer import save_model
from graphkiln.serving.pickling import source_of, state_of
from graphkiln.serving.precision import AtPrecision, at_precision, require_known
from graphkiln.serving.runner import Binding
from graphkiln.serving.signature import require_declared
from graphkiln.serving.sources import Given, Importable, opened
from graphkiln.serving.specializations import Specializations

_REPEATS_FOR_A_SHORTCUT = 4
_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


class Metadata(NamedTuple):
    custom_metadata_map: dict[str, str]


@public
class Session(Inspectable):
    """A compiled model with fixed weights. It takes the place of ONNX Runtime's `InferenceSession`.

    Many threads may call it at once. It can be pickled, and works after a fork.

    Args:
        model: The path or the bytes of an ONNX model or a `.kiln` file.
        sess_options, providers, provider_options: ONNX Runtime's, which have no effect here.
        sizes: Fixes free sizes of an ONNX model by name, such as `{"batch": 1}`, for code that is made for them.
        precision: "bfloat16", "int8" or "int4" narrows the weights. None keeps the model's own.
    """

    def __init__(
        self,
        model: Given,
        sess_options: object = None,
        providers: object = None,
        provider_options: object = None,
        *,
        sizes: Mapping[str, int] | None = None,
        precision: str | None = None,
    ) -> None:
        require_known(precision)
        try:
            with collector_paused():
                self._open(at_precision(opened(model, sizes or {}), precision))
        except ModelError as error:
            name = os.fspath(model) if isinstance(model, str | os.PathLike) else "the model"
            raise ModelError(f"Cannot open {name}: {error}.") from error.__cause__

    @classmethod
    def of(cls, source: Model | Importable) -> "Session":
        session = cls.__new__(cls)
        session._open(source)
        return session

    def __getstate__(self) -> dict[str, Any]:
        return with_version(state_of(self._source))

    def __setstate__(self, state: dict[str, Any] | Importable) -> None:
        """The first release pickled an ONNX model as the object that it is."""
        self._open(source_of(without_version(state)) if isinstance(state, dict) else state)

    def _open(self, source: Model | Importable) -> None:
        self._source = source
        self._inputs, self._outputs, self._metadata = source.interface
        self._positions = {port.name: position for position, port in enumerate(self._outputs)}
        self._general = source if isinstance(source, Model) else source.imported(None)
        self._graphs = Specializations(source, self._general)
        self._latest: Binding | None = None
        self._reported: BoundProgram | None = None
        self._repeats = 0
        self._by_name: Shortcut = no_shortcut
        self._by_position: Shortcut = no_shortcut
        self._forget_threads()
        _sessions.add(self)

    def _forget_threads(self) -> None:
        self._graphs.lock = threading.Lock()
        self._queue = ThreadPoolExecutor(1, "graphkiln", unbind_thread)  # It starts its thread on first use.

    @property
    def precision(self) -> str | None:
        """None if it is the model's own."""
        return self._source.precision if isinstance(self._source, Model | AtPrecision) else None

    def errors_against_original(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, float]:
        """What `precision` costs each output of a call. It is empty without the original, as for a `.kiln` file."""
        if not isinstance(self._source, AtPrecision):
            return {}
        arrays = list(map(as_array, self._inputs, in_order(self._inputs, args, kwargs)))
        sessions = self, Session.of(self._source.original)
        narrow, original = (dict(zip(self._positions, x._execute(arrays), strict=True)) for x in sessions)
        return precision_errors(narrow, original)

    def get_inputs(self) -> list[Port]:
        """Each has a `name`, a `shape`, a `type` such as "tensor(float)", and a `dtype`."""
        return [port._replace(shape=port.shape and list(port.shape)) for port in self._inputs]

    def get_outputs(self) -> list[Port]:
        return [port._replace(shape=port.shape and list(port.shape)) for port in self._outputs]

    def get_modelmeta(self) -> Metadata:
        return Metadata(dict(self._metadata))

    def get_providers(self) -> list[str]:
        return ["CPUExecutionProvider"]

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Gives a lone output bare, and several as a tuple."""
        outputs = (not named and self._by_position(inputs)) or self._run(None, in_order(self._inputs, inputs, named))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Any]:
        """Gives the named outputs, or all of them for None. They are tensors if any input is, on that input's GPU."""
        if output_names is None and (outputs := self._by_name(input_feed)):
            return outputs
        return self._run(output_names, in_order(self._inputs, (), input_feed))

    def run_async(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> "Future[list[Any]]":
        """`run` on a copy of the inputs. Runs finish in the order of their calls, and an error goes to the future."""
        try:
            given, names = in_order(self._inputs, (), input_feed), output_names and list(output_names)
            if device := gpu_of(given):
                return self._submit_to_gpu(names, given, device)
            arrays = [array.copy() for array in map(as_array, self._inputs, given)]
        except InputError as error:
            return self._queue.submit(_raise, error)
        return self._queue.submit(self._run_arrays, names, arrays, any(map(is_tensor, given)))

    def _run(self, names: Sequence[str] | None, given: Sequence[Any]) -> list[Any]:
        if device := gpu_of(given):
            return self._named(names, self._execute_on_gpu(given, device))
        return self._run_arrays(names, list(map(as_array, self._inputs, given)), any(map(is_tensor, given)))

    def _submit_to_gpu(self, names: Sequence[str] | None, given: Sequence[Any], device: str) -> "Future[list[Any]]":
        from graphkiln.serving.gpu_models import on_callers_stream

        copies = [value.detach().clone() if is_tensor(value) else copy.deepcopy(value) for value in given]
        return self._queue.submit(on_callers_stream(device, functools.partial(self._run, names, copies)))

    def _execute_on_gpu(self, given: Sequence[Any], device: str) -> list[Any]:
        from graphkiln.serving.gpu_models import stand_in

        inputs = [x if is_tensor(x) else as_array(port, x) for port, x in zip(self._inputs, given, strict=True)]
        arrays = [value if isinstance(value, np.ndarray) else stand_in(value) for value in inputs]
        require_declared(self._inputs, arrays)
        # Only a model whose structure its inputs decide needs their values on the host.
        binding = self._graphs.runners[0].binding_for(arrays) if isinstance(self._general, Model) else None
        if not isinstance(binding, Binding):
            binding = self._graphs.binding_for(list(map(as_array, self._inputs, given)))
        runner = next(runner for runner in self._graphs.runners if runner.model is binding.model)
        self._reported, outputs = runner.on_gpu(device).run(inputs, binding.sizes)
        return outputs

    def _named(self, names: Sequence[str] | None, outputs: list[Any]) -> list[Any]:
        if isinstance(names, str) or not self._positions.keys() >= set(names or ()):
            raise InputError(f"The outputs {names!r} are not a list of the model's, which are {list(self._positions)}.")
        return [outputs[self._positions[name]] for name in names] if names else outputs

    def _run_arrays(self, names: Sequence[str] | None, arrays: list[Array], gives_tensors: bool) -> list[Any]:
        outputs: list[Any] = self._by_position(tuple(arrays)) or self._execute(arrays)
        if gives_tensors:
            from graphkiln.frontends.torch.aten.arrays import to_tensor

            outputs = list(map(to_tensor, outputs))
        return self._named(names, outputs)

    def _execute(self, arrays: list[Array]) -> list[Array]:
        require_declared(self._inputs, arrays)
        if (binding := self._graphs.binding_for(arrays)) is not self._latest:
            self._latest, self._repeats = binding, 0
            self._by_name = self._by_position = no_shortcut
        self._repeats, self._reported = self._repeats + 1, binding.bound
        if self._repeats == _REPEATS_FOR_A_SHORTCUT:
            self._by_name, self._by_position = shortcuts(binding)
        return binding.run(list(map(address_of, arrays)))[0]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.kiln` file, atomically."""
        if isinstance(self._general, str):
            raise ModelError(f"The model cannot be saved, since its graph differs between calls: {self._general}.")
        save_model(portable_model(self._general), Path(path), f"graphkiln {__version__}")

    def report(self) -> Report:
        """For the latest call's sizes or, before any, for typical ones."""
        runners, recompiles = self._graphs.runners, list(self._graphs.recompiles)
        typical = [runner.program.bind(runner.signature.typical_sizes) for runner in runners[: not self._reported]]
        nodes = (node for runner in runners for node in all_nodes(runner.model.graph) if node.op is HOST)
        fallbacks = [HostOp(node.attrs["name"], node.source).fallback for node in nodes]
        bound = [self._reported] if self._reported else typical
        return report_of(bound, fallbacks, self._graphs.compilations, recompiles=recompiles)

    def verdict(self, args: Sequence[Any], kwargs: dict[str, Any], eager: Callable[..., Any] | None) -> Any:
        if eager is not None:
            from graphkiln.diagnostics.checking.trials import check_against_module

            return check_against_module(self, eager, args, kwargs, is_narrowed=bool(self.precision))
        from graphkiln.diagnostics.checking.verdict import verdict_against_interpreter

        verdict = verdict_against_interpreter(lambda: self(*args, **kwargs))
        return replace(verdict, precision_errors=self.errors_against_original(args, kwargs))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{x.name}: {x}" for x in ports) for ports in (self._inputs, self._outputs))
        return f"<Session ({inputs}) -> ({outputs})>"


def _raise(error: Exception) -> Any:
    raise error


def _forget_parents_threads() -> None:
    for session in _sessions:
        session._forget_threads()


in_forked_child(_forget_parents_threads)
