"""Builds a generator's three graphs from a model's step: the encoder, the prompt, and the loop that makes tokens."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from graphkiln.frontends.errors import ModelError
from graphkiln.frontends.model import Model
from graphkiln.frontends.step_layout import StepInputs, StepLayout
from graphkiln.ir import DType, Graph, Node, Tensor, ops
from graphkiln.ir.attributes import symbols_in
from graphkiln.ir.library import decoding
from graphkiln.ir.library.indexing import put_rows, take
from graphkiln.ir.ops.sources import PARAMETER
from graphkiln.ir.symbolic import Shape, Symbol, symbol
from graphkiln.ir.types import TOKEN
from graphkiln.passes.query_groups import fold_query_groups
from graphkiln.passes.state import with_state
from graphkiln.serving.generation.settings import Filters

Value = TypeVar("Value")
LENGTH = "length"  # the symbol for the number of rows of `tokens`


class LoopInputs(NamedTuple, Generic[Value]):
    """What the loop takes beside the model's own inputs. It changes the last four."""

    numbers: Value  # the temperature, top-k, top-p, min-p and repetition penalty
    integers: Value  # the prompt's length, the least length, the position to pause at, the padding and the seed
    allowed: Value  # `[vocabulary]`
    stops: Value  # `[vocabulary]`
    tokens: Value  # `[length, batch]`, the prompt first
    seen: Value  # `[batch, vocabulary]`
    finished: Value  # `[batch]`
    goes_on: Value  # The program runs again while this is not zero.


def _part(model: Model, taken: Sequence[Node], results: Sequence[Node]) -> Graph:
    """With the model's weights, and those of its checks that need no other inputs."""
    lacking, unknown = set(model.inputs) - set(taken), set[Symbol]()  # and the sizes that their data decides
    for node in model.graph.nodes:
        has_unknown_size = unknown and not unknown.isdisjoint(symbols_in((node.type, *node.attrs.values())))
        if node.op is not PARAMETER and (has_unknown_size or not lacking.isdisjoint(node.inputs)):
            lacking.add(node)
            unknown |= symbols_in(node.attrs.get("defines", ()))
    if not lacking.isdisjoint(results):
        raise ModelError("The model's encoder cannot run apart from its decoder.")
    tokens = [node for node in model.graph.nodes if node.type == TOKEN and node not in lacking]
    return Graph([*model.weight_nodes, *taken], results, tokens)


def _outputs(model: Model, layout: StepLayout) -> tuple[Node, Sequence[Node], Sequence[Node]]:
    logits, *rest = model.graph.outputs
    return logits, rest[: len(layout.length_axes)], rest[len(layout.length_axes) :]


def decoder_inputs(inputs: StepInputs[Value]) -> list[Value]:
    """In the order in which the prompt and the loop take them, after the prompt's tokens."""
    return [inputs.position, inputs.mask, *inputs.states, *inputs.source[1:], *inputs.encoded]


def encoder_graph(model: Model, layout: StepLayout) -> Graph:
    return _part(model, layout.inputs(model.inputs).source, _outputs(model, layout)[2])


def _stateful(graph: Graph, inputs: StepInputs[Node], states: Sequence[Node], more: Mapping[Node, Node]) -> Graph:
    following = {inputs.position: inputs.position + ops.size_value(inputs.ids.shape[1])}
    following |= zip(inputs.states, states, strict=True)
    # A step that fails leaves the position alone, so the rows that it has stored do not count.
    stateful = with_state(Graph(graph.parameters, [], graph.effects), {**following, **more}, is_atomic=False)
    return fold_query_groups(stateful)


def prompt_graph(model: Model, layout: StepLayout) -> Graph:
    """It only fills the cache. The loop takes the prompt's last token, so no logits are computed here."""
    inputs, (_, states, _) = layout.inputs(model.inputs), _outputs(model, layout)
    return _stateful(_part(model, [inputs.ids, *decoder_inputs(inputs)], states), inputs, states, {})


def _chosen(logits: Node, numbers: Node, seed: Node, filters: Filters, effects: ops.Effects) -> Node:
    temperature, count, mass, share = (_element(numbers, number) for number in range(4))
    if not filters.samples:
        return decoding.greedy(logits)
    largest = ops.reduce("max", logits, [1])
    effects.check(ops.elementwise("abs", largest) < math.inf, RuntimeError, "the logits hold NaN or infinity")
    logits = logits / temperature
    logits = decoding.top_k(logits, count) if filters.top_k else logits
    logits = decoding.top_p(logits, mass) if filters.top_p else logits
    return decoding.sampled(decoding.min_p(logits, share) if filters.min_p else logits, seed)


def _element(vector: Node, number: int) -> Node:
    return ops.reshape(ops.narrow(vector, 0, number, 1), ())


def loop_graph(model: Model, layout: StepLayout, filters: Filters) -> Graph:
    """One trip reads the token at the position, and writes the next unless the prompt has one there."""
    inputs, (logits, states, _) = layout.inputs(model.inputs), _outputs(model, layout)
    (batch, vocabulary), taken = (inputs.ids.shape[0], logits.shape[1]), decoder_inputs(inputs)
    types: list[tuple[DType, Shape]] = [(DType.F32, (5,)), (DType.I64, (5,)), *[(DType.BOOL, (vocabulary,))] * 2]
    types += [(DType.I64, (symbol(LENGTH, 1, 256), batch)), (DType.BOOL, (batch, vocabulary)), (DType.BOOL, (batch,))]
    goes_on = PARAMETER(name="goes_on", type=Tensor(DType.I64, ()), repeats=True)
    own = LoopInputs(*[*map(ops.parameter, LoopInputs._fields, itertools.starmap(Tensor, types)), goes_on])
    step = _part(model, [inputs.ids, *taken], [logits, *states])
    ids = ops.reshape(take(own.tokens, inputs.position, 0), inputs.ids.shape)
    logits, *ends = Graph(step.parameters, [*step.outputs, *step.effects]).inlined([*model.weight_nodes, ids, *taken])

    prompt_length, least_length, pause, padding, seed = (_element(own.integers, number) for number in range(5))
    place, effects = inputs.position + 1, ops.Effects()
    logits = ops.reshape(logits, own.seen.shape)
    logits = decoding.penalized(logits, own.seen, _element(own.numbers, 4)) if filters.penalizes else logits
    logits = ops.select(own.allowed & ~(own.stops & (place < least_length)), logits, -math.inf)
    token = ops.select(own.finished, padding, _chosen(logits, own.numbers, seed + place, filters, effects))
    token = ops.select(is_given := place < prompt_length, take(own.tokens, place, 0), token)
    finished = own.finished | (take(own.stops, token, 0) & ~is_given)
    following = {
        own.tokens: put_rows(own.tokens, ops.reshape(place, (1,)), ops.reshape(token, (1, batch))),
        own.finished: finished,
        own.goes_on: ops.cast((place < pause) & ~ops.reduce("min", finished, [0]), DType.I64),
    }
    if filters.penalizes:
        following[own.seen] = own.seen | ops.iota(own.seen.shape, 1).equals(ops.reshape(token, (batch, 1)))
    graph = Graph([*model.weight_nodes, *taken, *own], [], [*ends[len(states) :], *effects.tokens()])
    return _stateful(graph, inputs, ends[: len(states)], following)
