"""A small ONNX model with its inputs, built from random choices, and ways to run it."""

import contextlib
import random

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from graphkiln.frontends.errors import InputError
from graphkiln.frontends.model import Model
from graphkiln.frontends.signature import Signature, fallback_for
from graphkiln.ir.interpreter import interpret
from graphkiln.serving.kiln.safety import secured

onnxruntime.set_default_logger_severity(4)
FLOATS = ["float32", "float32", "float32", "float64", "float16"]
SIGNED = ["int8", "int16", "int32", "int64"]
UNSIGNED = ["uint8", "uint16", "uint32", "uint64"]
NUMBERS = [*FLOATS, "int32", "int64", *SIGNED, *UNSIGNED]
ANY = [*NUMBERS, "bool"]
NEWEST_OPSET = 24
GENERATORS = {}
_TOLERANCES = {"float16": 4e-3, "float32": 2e-5, "float64": 2e-5}  # Some float64 kernels have float32 constants.
_SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 0.5, -0.5, 1.5, 2.5, -2.5, 1, -1, 1e-4, 100, -100]


def generates(kinds, since=11):
    """Registers a function that takes a `Case`, and adds a node of `case.kind` to it."""

    def register(function):
        GENERATORS.update(dict.fromkeys(kinds.split(), (function, since)))
        return function

    return register


class Input:
    """An operand that the call gives. Bare arrays are initializers. `fixed` axes are never declared as free."""

    def __init__(self, array, fixed=()):
        self.array, self.fixed = np.asarray(array), fixed


def ints(values):
    return np.array(values, np.int64)


def element_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Case:
    def __init__(self, kind, seed):
        self.kind, self.seed = kind, seed
        self.random = random.Random(f"{kind} {seed}")
        self.numpy = np.random.default_rng(self.random.getrandbits(32))
        self.pick, self.between = self.random.choice, self.random.randint
        generate, since = GENERATORS[kind]
        self.opset = self.between(since, NEWEST_OPSET)
        self.naming = self.pick(["fixed", "fixed", "by size", "anonymous", "all alike"])
        self.is_exact = False  # Floats must be equal, and not only near.
        self.steps = 0  # by how much integers may differ
        self.nodes, self.inputs, self.initializers, self.feed = [], [], [], {}
        generate(self)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def maybe(self, value, since=0):
        """For an attribute or operand that may be left out, and must be before an opset."""
        return value if self.opset >= since and self.chance(0.7) else None

    def flag(self, since=0):
        return self.maybe(self.between(0, 1), since)

    def shape(self, least_rank=1, most_rank=4, may_be_empty=False):
        shape = [self.pick([1, 2, 3, 4, 5, 7]) for _ in range(self.between(least_rank, most_rank))]
        if shape and self.chance(0.3):
            shape[self.axis(shape)] = self.pick([8, 16, 17, 33, 70])
        if shape and may_be_empty and self.chance(0.08):
            shape[self.axis(shape)] = 0
        return shape

    def broadcastable(self, shape):
        return [1 if self.chance(0.25) else size for size in shape[self.pick([0, 0, self.between(0, len(shape))]) :]]

    def axis(self, shape):
        return self.between(-len(shape), len(shape) - 1)

    def axes(self, rank, least=1):
        return [axis - rank * self.chance() for axis in self.random.sample(range(rank), self.between(least, rank))]

    def values(self, shape, dtype="float32", special=False, spread=2):
        """With `special`, some are extreme, halfway between integers or not finite."""
        dtype = np.dtype(dtype)
        if dtype.kind == "b":
            return np.asarray(self.numpy.random(shape) < 0.5)
        if dtype.kind == "f":
            usual, rare = self.numpy.standard_normal(shape) * spread, np.array(_SPECIAL, dtype)
        else:
            usual = self.numpy.integers(-4 * spread * (dtype.kind == "i"), 4 * spread, shape)
            rare = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).max - 1, 0, 1], dtype)
        is_rare = self.numpy.random(shape) < (0.25 if special and self.chance() else 0)
        return np.where(is_rare, self.numpy.choice(rare, shape), np.asarray(usual).astype(dtype))

    def data(self, *arguments, **options):
        return Input(self.values(*arguments, **options))

    def either(self, array):
        """An input of fixed shape, or an initializer."""
        return Input(array, range(np.ndim(array))) if self.chance(0.3) else np.asarray(array)

    def _name(self, operand):
        if operand is None or isinstance(operand, str):
            return operand or ""
        if not isinstance(operand, Input):
            self.initializers.append(numpy_helper.from_array(np.asarray(operand), f"w{len(self.initializers)}"))
            return self.initializers[-1].name
        name, array = f"x{len(self.inputs)}", operand.array
        shape = [
            size if axis in operand.fixed else {"fixed": size, "by size": f"n{size}", "all alike": "n"}.get(self.naming)
            for axis, size in enumerate(array.shape)
        ]
        self.inputs.append(helper.make_tensor_value_info(name, element_type(array.dtype), shape))
        self.feed[name] = array
        return name

    def node(self, *operands, kind=None, outputs=1, skipped=(), **attributes):
        """Gives its first output's name. The last node's outputs are the model's."""
        names = list(map(self._name, operands))
        while names and not names[-1]:
            names.pop()
        results = [f"y{len(self.nodes)}_{number}" * (number not in skipped) for number in range(outputs)]
        domain, _, kind = (kind or self.kind).rpartition(".")
        self.nodes.append(helper.make_node(kind, names, results, domain=domain, **attributes))
        return results[0]

    def model(self, results=None):
        """The outputs take their dtypes from `results`."""
        names = filter(None, self.nodes[-1].output)
        outputs = [helper.make_empty_tensor_value_info(name) for name in names]
        for output, result in zip(outputs, results or (), strict=False):
            output.type.tensor_type.elem_type = element_type(result.dtype)
        graph = helper.make_graph(self.nodes, "case", self.inputs, outputs, self.initializers)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)

    def expected(self):
        """ONNX Runtime's results, or None where it has no kernel for the case or refuses it."""
        options, errors = onnxruntime.SessionOptions(), onnxruntime.capi.onnxruntime_pybind11_state
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        try:
            return onnxruntime.InferenceSession(self.model().SerializeToString(), options).run(None, self.feed)
        except (
            errors.Fail,
            errors.InvalidArgument,
            errors.InvalidGraph,
            errors.NotImplemented,
            errors.RuntimeException,
        ):
            return None

    def compare(self, actual, expected):
        for ours, theirs in zip(actual, expected, strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            if theirs.dtype.kind == "f" and not self.is_exact:
                tolerance, scale = _TOLERANCES[theirs.dtype.name], abs(theirs[np.isfinite(theirs)]).max(initial=1)
                np.testing.assert_allclose(ours, theirs, tolerance, tolerance * min(float(scale), 50))
            elif self.steps and theirs.dtype.kind in "iu":
                np.testing.assert_allclose(ours.astype(float), theirs, 0, self.steps)
            else:
                np.testing.assert_array_equal(ours, theirs)

    def __str__(self):
        inputs = {name: f"{x.dtype}{list(x.shape)}" for name, x in self.feed.items()}
        for tensor in self.initializers:
            array = numpy_helper.to_array(tensor)
            inputs[tensor.name] = array.tolist() if array.size <= 10 else f"{array.dtype}{list(array.shape)}"
        nodes = "; ".join(map(helper.printable_node, self.nodes))
        return f"{self.kind} seed {self.seed}, opset {self.opset}, sizes {self.naming}: {nodes} on {inputs}"


def interpreted(source, arrays):
    """What a session would give, by the IR's interpreter, which is far quicker than compiling."""

    def run(model):
        graph, conditions = secured(model.graph)
        sizes = Signature(model, conditions).sizes_for([array.shape for array in arrays])
        return interpret(graph, [*arrays, *[np.array(0)] * model.takes_seed, *model.weights], sizes)

    is_saved = isinstance(source, Model)
    if isinstance(usual := source if is_saved else source.imported(None), Model):
        with contextlib.suppress(InputError):
            return run(usual)
    return run(fallback_for(source, arrays) if is_saved else source.imported(arrays))
