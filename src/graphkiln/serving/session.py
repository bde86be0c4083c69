"""`graphkiln.Session`: the inference interface, which sends each call to the fast path, the CPU or a GPU."""

import copy
import functools
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from graphkiln.compat.collector import collector_paused
from graphkiln.compat.pickling import public, with_version, without_version
from graphkiln.compat.system import in_forked_child, unbind_thread
from graphkiln.diagnostics.checking.comparison import precision_errors
from graphkiln.diagnostics.inspectable import Inspectable
from graphkiln.diagnostics.report import Report, report_of
from graphkiln.frontends.errors import InputError, ModelError
from graphkiln.frontends.fallbacks import HostOp
from graphkiln.frontends.model import Model, OptionalPort, Port
from graphkiln.frontends.signature import require_declared
from graphkiln.ir.interpreter import Array
from graphkiln.ir.ops.control import all_nodes
from graphkiln.ir.ops.effects import HOST
from graphkiln.runtime.calls import address_of
from graphkiln.runtime.program import BoundProgram
from graphkiln.serving.arrays import as_array, gpu_of, in_order, is_tensor, without_absent
from graphkiln.serving.fast_path import Shortcut, no_shortcut, shortcuts
from graphkiln.serving.onnx_runtime.methods import Metadata, OnnxRuntimeMethods
from graphkiln.serving.onnx_runtime.settings import review_providers, threads_of, unless_terminated, warn_once
from graphkiln.serving.pickling import source_of, state_of
from graphkiln.serving.precision import AtPrecision, at_precision, require_known
from graphkiln.serving.runner import Binding
from graphkiln.serving.saving import save_source
from graphkiln.serving.sources import Given, Importable, opened
from graphkiln.serving.specializations import Specializations
from graphkiln.serving.state import State

_REPEATS_FOR_A_SHORTCUT = 4
_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


@public
class Session(Inspectable, OnnxRuntimeMethods):
    """A compiled model with fixed weights. It takes the place of ONNX Runtime's `InferenceSession`.

    Many threads may call it at once. It can be pickled, and works after a fork.

    Args:
        model: The path or the bytes of an ONNX model or a `.kiln` file. It may also be passed as `path_or_bytes`.
        sess_options: ONNX Runtime's `SessionOptions`. Its thread count, initializers and sizes are honoured.
        providers, provider_options: ONNX Runtime's. A session runs on the CPU, and warns once of any other provider.
        sizes: Fixes free sizes of an ONNX model by name, such as `{"batch": 1}`, for code that is made for them.
        precision: "bfloat16", "int8" or "int4" narrows the weights. None keeps the model's own.
        threads: How many threads each call runs on. None takes the process's default.
    """

    def __init__(
        self,
        model: Given | None = None,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: object = None,
        *,
        sizes: Mapping[str, int] | None = None,
        precision: str | None = None,
        threads: int | None = None,
        path_or_bytes: Given | None = None,
        disabled_optimizers: Collection[str] | None = None,
        enable_fallback: object = None,
    ) -> None:
        require_known(precision)
        review_providers(providers)
        if disabled_optimizers:
            warn_once("disabled_optimizers")
        model, threads = path_or_bytes if model is None else model, threads_of(sess_options, threads)
        path = os.fspath(model) if isinstance(model, str | os.PathLike) else None
        self._model_path, self._sess_options = path, sess_options
        try:
            with collector_paused():
                self._open(at_precision(opened(model, sizes or {}, sess_options), precision), threads)
        except ModelError as error:
            raise ModelError(f"Cannot open {path or 'the model'}: {error}.") from error.__cause__

    @classmethod
    def of(cls, source: Model | Importable, threads: int | None = None) -> "Session":
        session = cls.__new__(cls)
        session._open(source, threads)
        return session

    def __getstate__(self) -> dict[str, Any]:
        added = {name: value for name, value in vars(self).items() if name not in self._own_attributes}  # by a subclass
        buffers = {"buffers": self.state.state_dict()} if self._states else {}
        return with_version({**state_of(self._source), **buffers, "threads": self._threads, "attributes": added})

    def __setstate__(self, state: dict[str, Any] | Importable) -> None:
        """The first release pickled an ONNX model as the object that it is."""
        if isinstance(state, dict):
            self._open(source_of(without_version(state)), state.get("threads"))
            if "buffers" in state:
                self.state.load_state_dict(state["buffers"])
            vars(self).update(state.get("attributes", {}))
        else:
            self._open(state, None)

    def _open(self, source: Model | Importable, threads: int | None) -> None:
        earlier = vars(self).keys() - {"_model_path", "_sess_options"}
        self._source, self._threads = source, threads
        self._optional, self._about = source.optional, {} if isinstance(source, Model) else source.about
        self._variants: dict[frozenset[str], Session] = {}  # by the optional inputs that they take
        self._states = source.states if isinstance(source, Model | AtPrecision) else ()
        self._ports, outputs, self._metadata = source.interface  # with the state's
        self._inputs, self._outputs = (ports[: len(ports) - len(self._states)] for ports in (self._ports, outputs))
        self._state = self.new_state() if self._states else None
        self._positions = {port.name: position for position, port in enumerate(self._outputs)}
        self._graphs = Specializations(source, threads)
        self._latest: Binding | None = None
        self._reported: BoundProgram | None = None
        self._repeats = 0
        self._by_name: Shortcut = no_shortcut
        self._by_position: Shortcut = no_shortcut
        self._forget_threads()
        self._own_attributes: set[str] = {*vars(self).keys() - earlier, "_own_attributes"}
        _sessions.add(self)

    def _forget_threads(self) -> None:
        self._graphs.lock = threading.Lock()
        if self._state:
            self._state.lock = threading.Lock()
        self._queue = ThreadPoolExecutor(1, "graphkiln", unbind_thread)  # It starts its thread on first use.

    @property
    def precision(self) -> str | None:
        """None if it is the model's own."""
        return self._source.precision if isinstance(self._source, Model | AtPrecision) else None

    def new_state(self) -> State:
        """For one sequence of calls, such as a stream. It has its own copy of the buffers that the model changes."""
        return State(self._run_on, self._ports, self._states)

    @property
    def state(self) -> State:
        """The one that the session's own calls use."""
        return self._state or self.new_state()

    def errors_against_original(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, float]:
        """What `precision` costs each output of a call. It is empty without the original, as for a `.kiln` file."""
        if not isinstance(self._source, AtPrecision):
            return {}
        arrays = list(map(as_array, self._inputs, in_order(self._inputs, args, kwargs)))
        sessions = self, Session.of(self._source.original, self._threads)
        results = (x._execute([*arrays, *self.state.state_dict().values()]) for x in sessions)
        narrow, original = (dict(zip(self._positions, outputs, strict=True)) for outputs in results)
        return precision_errors(narrow, original)

    def get_inputs(self) -> list[Port]:
        """Each has a `name`, a `shape`, a `type` such as "tensor(float)", and a `dtype`."""
        return _copies((*self._inputs, *(port for port in self._optional if isinstance(port, OptionalPort))))

    def get_overridable_initializers(self) -> list[Port]:
        return _copies(port for port in self._optional if not isinstance(port, OptionalPort))

    def get_outputs(self) -> list[Port]:
        return _copies(self._outputs)

    def get_modelmeta(self) -> Metadata:
        return Metadata(dict(self._metadata), **self._about)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Gives a lone output bare, and several as a tuple."""
        if named or not (outputs := self._by_position(inputs)):
            session, given = self._taking(inputs, named)
            outputs = session._run(None, given)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Gives the named outputs, or all of them for None. They are tensors if any input is, on that input's GPU."""
        if run_options is not None:
            return unless_terminated(run_options, functools.partial(Session.run, self, output_names, input_feed))
        if outputs := self._by_name(input_feed):
            return outputs if output_names is None else self._named(output_names, outputs)
        session, given = self._taking((), input_feed)
        return session._run(output_names, given)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object] | None = None,
        user_data: Any = None,
        run_options: Any = None,
    ) -> "Future[list[Any]]":
        """`run` on a copy of the inputs. Runs finish in the order of their calls, and an error goes to the future.

        `callback` gets the outputs, `user_data`, and the error's message or an empty string.
        """
        try:
            session, given = self._taking((), input_feed)
            run = session._deferred(output_names and list(output_names), given)
        except InputError as error:
            run = functools.partial(_raise, error)
        run = run if run_options is None else functools.partial(unless_terminated, run_options, run)
        return self._queue.submit(functools.partial(_reporting, run, callback, user_data) if callback else run)

    def _taking(self, positional: Sequence[Any], named: Mapping[str, Any]) -> tuple["Session", list[Any]]:
        """The session for the optional inputs that a call gives, and the call's inputs in its order."""
        named, session = without_absent(named), self
        if self._optional and (added := frozenset(port.name for port in self._optional if port.name in named)):
            with self._graphs.lock:
                if added not in self._variants:
                    self._variants[added] = Session.of(self._source.taking(added), self._threads)
            session = self._variants[added]
        return session, in_order(session._inputs, positional, named)

    def _deferred(self, names: Sequence[str] | None, given: Sequence[Any]) -> Callable[[], list[Any]]:
        if not (device := gpu_of(given)):
            arrays = [array.copy() for array in map(as_array, self._inputs, given)]
            run = functools.partial(self._run, names, arrays)
            return (lambda: _tensors(run())) if any(map(is_tensor, given)) else run
        from graphkiln.serving.gpu_models import on_callers_stream

        copies = [value.detach().clone() if is_tensor(value) else copy.deepcopy(value) for value in given]
        return on_callers_stream(device, functools.partial(self._run, names, copies))

    def _run(self, names: Sequence[str] | None, given: Sequence[Any]) -> list[Any]:
        return self._state.run_in_order(names, given) if self._state else self._run_on(names, given)

    def _run_on(self, names: Sequence[str] | None, given: Sequence[Any]) -> list[Any]:
        """Any buffers follow the inputs."""
        if device := gpu_of(given):
            return self._named(names, self._execute_on_gpu(given, device))
        arrays = list(map(as_array, self._ports, given))
        outputs: list[Any] = self._by_position(tuple(arrays)) or self._execute(arrays)
        return self._named(names, _tensors(outputs) if any(map(is_tensor, given)) else outputs)

    def _execute_on_gpu(self, given: Sequence[Any], device: str) -> list[Any]:
        from graphkiln.serving.gpu_models import stand_in

        inputs = [x if is_tensor(x) else as_array(port, x) for port, x in zip(self._ports, given, strict=True)]
        arrays = [value if isinstance(value, np.ndarray) else stand_in(value) for value in inputs]
        require_declared(self._ports, arrays)
        # Only a model whose structure its inputs decide needs their values on the host.
        general = self._graphs.general
        binding = None if isinstance(general, str) or general.model.deciding_inputs else general.binding_for(arrays)
        if not isinstance(binding, Binding):
            binding = self._graphs.binding_for(list(map(as_array, self._ports, given)))
        runner = next(runner for runner in self._graphs.runners if runner.model is binding.model)
        self._reported, outputs = runner.on_gpu(device).run(inputs, binding.sizes)
        return outputs

    def _named(self, names: Sequence[str] | None, outputs: list[Any]) -> list[Any]:
        if isinstance(names, str) or not self._positions.keys() >= set(names or ()):
            raise InputError(f"The outputs {names!r} are not a list of the model's, which are {list(self._positions)}.")
        return [outputs[self._positions[name]] for name in names] if names else outputs

    def _execute(self, arrays: list[Array]) -> list[Array]:
        require_declared(self._ports, arrays)
        if (binding := self._graphs.binding_for(arrays)) is not self._latest:
            self._latest, self._repeats = binding, 0
            self._by_name = self._by_position = no_shortcut
        self._repeats, self._reported = self._repeats + 1, binding.bound
        if self._repeats == _REPEATS_FOR_A_SHORTCUT:
            self._by_name, self._by_position = shortcuts(binding, arrays)
        return binding.run(list(map(address_of, arrays)))[0]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a `.kiln` file, atomically."""
        save_source(self._source, Path(path))

    def report(self) -> Report:
        """For the latest call's sizes or, before any, for typical ones."""
        runners, recompiles = self._graphs.runners, list(self._graphs.recompiles)
        typical = [runner.program.bind(runner.signature.typical_sizes) for runner in runners[: not self._reported]]
        nodes = (node for runner in runners for node in all_nodes(runner.model.graph) if node.op is HOST)
        fallbacks = [HostOp(node.attrs["name"], node.source).fallback for node in nodes]
        bound = [self._reported] if self._reported else typical
        return report_of(bound, fallbacks, self._graphs.compilations, recompiles=recompiles)

    def verdict(self, args: Sequence[Any], kwargs: dict[str, Any], eager: Callable[..., Any] | None) -> Any:
        def trial(*inputs: Any, **named: Any) -> Any:
            return (self._state.copy() if self._state else self)(*inputs, **named)

        if eager is not None:
            from graphkiln.diagnostics.checking.trials import check_against_module

            return check_against_module(trial, eager, args, kwargs, is_narrowed=bool(self.precision))
        from graphkiln.diagnostics.checking.verdict import verdict_against_interpreter

        verdict = verdict_against_interpreter(lambda: trial(*args, **kwargs))
        return replace(verdict, precision_errors=self.errors_against_original(args, kwargs))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{x.name}: {x}" for x in ports) for ports in (self._inputs, self._outputs))
        return f"<Session ({inputs}) -> ({outputs})>"


def _copies(ports: Iterable[Port]) -> list[Port]:
    return [port._replace(shape=port.shape and list(port.shape)) for port in ports]


def _tensors(arrays: list[Array]) -> list[Any]:
    from graphkiln.frontends.torch.aten.arrays import to_tensor

    return list(map(to_tensor, arrays))


def _reporting(run: Callable[[], list[Any]], callback: Callable[..., object], user_data: Any) -> list[Any]:
    try:
        outputs = run()
    except Exception as error:
        callback([], user_data, str(error))
        raise
    callback(outputs, user_data, "")
    return outputs


def _raise(error: Exception) -> Any:
    raise error


def _forget_parents_threads() -> None:
    for session in _sessions:
        session._forget_threads()


in_forked_child(_forget_parents_threads)
