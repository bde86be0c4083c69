"""FlashAttention: attention with an online softmax, and its gradients. Scores exist only as tiles in registers."""

import math
from collections.abc import Iterator

from graphkiln.backends.gpu.codegen.arithmetic import cast, constant
from graphkiln.backends.gpu.codegen.contraction import dot_operand, dot_text, narrowed
from graphkiln.backends.gpu.codegen.emitter import Emitter, Tile
from graphkiln.backends.gpu.codegen.kernel import Body, Schedule
from graphkiln.backends.gpu.device import Gpu, power_of_two
from graphkiln.ir import DType, Graph, Node
from graphkiln.ir.ops.sources import CONSTANT
from graphkiln.ir.ops.target_ops import ATTEND, ATTEND_QUERY_GRADIENT
from graphkiln.ir.ops.views import flatten, unflatten
from graphkiln.ir.symbolic import Shape, Size, Symbol, ceil_divide, divides, hint_of, product
from graphkiln.tile.elements import Elements
from graphkiln.tile.program import Program, Range, Value

_MINUS_INFINITY = constant(-math.inf, DType.F32)
_FEWEST_TILES_TO_SPLIT = 3


class _Attention:
    """A unit owns a tile of queries, or for the keys' gradient a tile of keys, and loops over the others.

    Scores have the owned positions along axis 0. A range that is needed along both axes has a copy for each.
    """

    def __init__(self, body: Graph, node: Node, schedule: Schedule, gpu: Gpu) -> None:
        self.node, self.program = node, Program()
        self.elements = Elements(body, self.program)
        self.query, self.key, self.value, self.mask, self.kept, self.scale, self.clear, *self.saved = node.inputs
        self.dtype, self.owns_queries = node.attrs["dtype"], node.op in (ATTEND, ATTEND_QUERY_GRADIENT)
        self.gpu = gpu
        owner, other = (self.query, self.key) if self.owns_queries else (self.key, self.query)
        self.down, self.across = schedule.rows, schedule.columns
        # A scale that is a power of two commutes with rounding, so it moves out of the loop over scores.
        scale = self.scale.attrs["value"] if self.scale.op is CONSTANT and self.mask.dtype is DType.BOOL else 0
        self.deferred_scale = scale if math.frexp(scale)[0] == 0.5 and scale < 1 else 1.0
        self.is_masking = True
        self.emitter = emitter = Emitter({})
        counts = *owner.shape[:2], ceil_divide(owner.shape[2], self.down)
        self.batch, self.head, piece = unflatten(self.program.grid(product(counts)), counts)
        self.batch, self.head = map(self.program.named, (self.batch, self.head), counts)
        self.group = self.query.shape[1] // self.key.shape[1]
        if self.owns_queries and node.attrs["skips_later_keys"]:
            piece = counts[2] - 1 - piece  # The longest start first.
        emitter.bind_scalar(self.program.unit, "unit")
        self.first = emitter.let(f"{emitter.index(piece)} * {self.down} + unit * 0")
        self.owned = self._range(owner.shape[2], 0, self.down)
        emitter.bind_tile(self.owned, Tile(0, self.down), self.first)
        self.others, self.others_down = (self._range(other.shape[2], axis, self.across) for axis in (1, 0))
        self._features: dict[Size, Range] = {}

    def _range(self, stop: Size, axis: int, size: int) -> Range:
        over = self.program.range(stop, tiled=True)
        self.emitter.tiles[over.symbol] = Tile(axis, size)
        return over

    def features(self, x: Node) -> Range:
        if (count := x.shape[3]) not in self._features:
            over = self._features[count] = self._range(count, 1, power_of_two(hint_of(count), 16))
            self.emitter.bind_tile(over, self.emitter.tiles[over.symbol])
        return self._features[count]

    def zeros_like(self, x: Node) -> str:
        return self.emitter.variable(constant(0, DType.F32, self.emitter.extents(self._free(x, self.owned))))

    def _free(self, x: Node, positions: Range) -> frozenset[Symbol]:
        return frozenset([positions.symbol, self.features(x).symbol])

    def tile(self, x: Node, head: Size, positions: Range) -> str:
        """`[positions, features]`, with zeros beyond the end of either."""
        features = self.features(x)
        element = narrowed(self.elements.at(x, (self.batch, head, positions.index, features.index)), self.dtype)
        return dot_operand(self.emitter, element, self.emitter.extents(self._free(x, positions)), positions, features)

    def dot(self, left: str, right: str, total: str | None = None) -> str:
        total = total or constant(0, DType.F32, (self.down, self.across))
        return dot_text(left, right, total, self.dtype, self.gpu)

    def rounded(self, name: str) -> str:
        return cast(self.emitter.let(name), DType.F32, self.dtype)

    @property
    def pair(self) -> tuple[Range, Range]:
        """The queries and keys of a tile of scores."""
        return (self.owned, self.others) if self.owns_queries else (self.others, self.owned)

    def at_scores(self, x: Node, head: Size) -> Value:
        queries, keys = self.pair
        index: Shape = self.batch, head, queries.index, 0 if x.rank and x.shape[3] == 1 else keys.index
        return self.elements.at(x, index if x.rank else ())

    def _clear_count(self, head: Size) -> str:
        """How many leading keys, or trailing queries, the mask allows for every owned position."""
        count, emitter = self.others.stop, self.emitter
        if not self.mask.rank:
            return emitter.index(count)
        index = (self.owned.index, 0) if self.owns_queries else (0, self.owned.index)
        counts = self.elements.at(self.clear, (self.batch, head, *index))
        counts_text = emitter.spread(counts, (self.down, 1), [self.owned.symbol], DType.I32.highest)
        return f"tl.minimum(lib.reduce(lib.reduce({counts_text}, 1, lib.min), 0, lib.min), {emitter.index(count)})"

    def _spans(self, head: Size) -> list[tuple[str, str, bool]]:
        """The start and stop of each loop over the others, and whether its tiles need masks."""
        emitter, attrs, step = self.emitter, self.node.attrs, self.across
        count, first, last = emitter.index(self.others.stop), self.first, f"{self.first} + {self.down}"
        skips, is_ragged = attrs["skips_later_keys"], not divides(step, self.others.stop)
        start = emitter.let(f"{first} // {step} * {step}") if skips and not self.owns_queries else "0"
        stop = emitter.let(f"tl.minimum({last}, {count})") if skips and self.owns_queries else count
        is_masked = bool(self.mask.rank or attrs["causal"] or (is_ragged and self.owns_queries))
        is_short = hint_of(self.others.stop) < _FEWEST_TILES_TO_SPLIT * step
        if not is_masked or is_short or (self.mask.rank and not self.clear.rank):
            return [(start, stop, True)]
        clear = self._clear_count(head)
        if self.owns_queries:
            clear = f"tl.minimum({clear}, {first} + 1)" if skips else clear
            middle = emitter.let(f"{clear} // {step} * {step} + {first} * 0")
            return [(start, middle, False), (middle, stop, True)]
        hidden = f"tl.maximum({count} - {clear}, {last} - 1)" if skips else f"{count} - {clear}"
        middle = emitter.let(f"({hidden} + {step - 1}) // {step} * {step} + {first} * 0")
        return [(start, f"tl.minimum({middle}, {stop})", True), (middle, stop, False)]

    def loops(self, head: Size) -> Iterator[None]:
        """Yields inside each loop over the others. Most tiles hide no score, and have a loop with no masks."""
        for start, stop, is_masking in self._spans(head):
            self.is_masking = is_masking
            with self.emitter.counted(start, stop, self.across) as first:
                for over in (self.others, self.others_down):
                    is_inside = self.owns_queries and not self.is_masking
                    self.emitter.bind_tile(over, self.emitter.tiles[over.symbol], first, is_inside)
                yield

    def hoist(self, head: Size) -> None:
        for x in (self.query, self.value):
            self.features(x)
        self.emitter.hoist([self.at_scores(x, head) for x in (self.mask, self.kept, self.scale)])

    def _scaled(self, text: str, head: Size) -> str:
        return text if self.deferred_scale != 1 else f"{text} * {self.emitter.value(self.at_scores(self.scale, head))}"

    def exp(self, score: str, shift: str) -> str:
        return self.emitter.let(f"lib.exp2(({score} - {shift}) * {self.deferred_scale * math.log2(math.e)})")

    def scores(self, owned: str, others: str, head: Size) -> str:
        emitter, (queries, keys) = self.emitter, self.pair
        scores = self._scaled(self.dot(owned, f"tl.trans({others})"), head)
        if self.mask.rank and self.is_masking:
            mask = emitter.value(self.at_scores(self.mask, head))
            # Added rather than selected, so that a masked NaN shows as in PyTorch.
            scores += f" + tl.where({mask}, 0.0, {_MINUS_INFINITY})" if self.mask.dtype is DType.BOOL else f" + {mask}"
        is_earlier = f"({emitter.index(keys.index)} <= {emitter.index(queries.index)})"
        seen = emitter.mask([self.others.symbol], is_earlier if self.node.attrs["causal"] and self.is_masking else None)
        return emitter.let(f"tl.where({seen}, {scores}, {_MINUS_INFINITY})" if seen else scores)

    def dropped(self, name: str, head: Size) -> str:
        return f"{name} * {self.emitter.value(self.at_scores(self.kept, head))}" if self.kept.rank else name

    def probabilities(self, owned: str, others: str, head: Size) -> str:
        shift, factor = (self.emitter.value(self.at_scores(saved, head)) for saved in self.saved[1:3])
        shift = self.emitter.let(f"{shift} * {1 / self.deferred_scale}")
        return self.emitter.let(f"{self.exp(self.scores(owned, others, head), shift)} * {factor}")

    def score_gradients(self, probabilities: str, product: str, delta: str, head: Size) -> str:
        text = f"{probabilities} * ({self.dropped(self.emitter.let(product), head)} - {delta})"
        return self.rounded(self._scaled(text, head))

    def store(self, number: int, name: str, like: Node) -> None:
        """Results have their heads inside their positions, as the next projection reads them."""
        index = self.batch, self.owned.index, self.head, self.features(like).index
        position, buffer = flatten(index, self.elements.body.outputs[number].shape), self.elements.output_buffer(number)
        self.emitter.store(buffer, position, self.rounded(name), self._free(like, self.owned))

    def store_statistic(self, number: int, name: str) -> None:
        position = flatten((self.batch, self.head, self.owned.index), self.query.shape[:3])
        self.emitter.store(self.elements.output_buffer(number), position, name, frozenset([self.owned.symbol]))

    def forward(self) -> None:
        emitter, head = self.emitter, self.head
        self.hoist(head)
        query, result = self.tile(self.query, head, self.owned), self.zeros_like(self.value)
        peak, total = (emitter.variable(constant(start, DType.F32, (self.down, 1))) for start in (-math.inf, 0))
        for _ in self.loops(head):
            key, value = (self.tile(x, head // self.group, self.others_down) for x in (self.key, self.value))
            scores = self.scores(query, key, head)
            higher = emitter.let(f"tl.maximum({peak}, lib.reduce({scores}, 1, lib.max, keep_dims=True))")
            shift = emitter.let(f"tl.where({higher} == {_MINUS_INFINITY}, 0.0, {higher})")
            weights, decay = (self.exp(term, shift) for term in (scores, peak))
            emitter.line(f"{total} = {total} * {decay} + lib.reduce({weights}, 1, lib.add, keep_dims=True)")
            emitter.line(
                f"{result} = {self.dot(self.rounded(self.dropped(weights, head)), value, f'{result} * {decay}')}"
            )
            emitter.line(f"{peak} = {higher}")
        factor = emitter.let(f"tl.where({total} == 0, 0.0, 1 / {total})")
        self.store(0, f"{result} * {factor}", self.value)
        self.store_statistic(
            1, emitter.let(f"tl.where({peak} == {_MINUS_INFINITY}, 0.0, {peak} * {self.deferred_scale})")
        )
        self.store_statistic(2, factor)

    def query_gradient(self) -> None:
        emitter, head = self.emitter, self.head
        self.hoist(head)
        emitter.hoist([self.at_scores(saved, head) for saved in self.saved[1:3]])
        query, grad, output = (self.tile(x, head, self.owned) for x in (self.query, self.saved[0], self.saved[3]))
        terms = " * ".join(cast(factor, self.dtype, DType.F32) for factor in (grad, output))
        delta, result = emitter.let(f"lib.reduce({terms}, 1, lib.add, keep_dims=True)"), self.zeros_like(self.query)
        for _ in self.loops(head):
            key, value = (self.tile(x, head // self.group, self.others_down) for x in (self.key, self.value))
            probabilities = self.probabilities(query, key, head)
            slopes = self.score_gradients(probabilities, self.dot(grad, f"tl.trans({value})"), delta, head)
            emitter.line(f"{result} = {self.dot(slopes, key, result)}")
        self.store(0, f"{result} * {self.deferred_scale}", self.query)
        self.store_statistic(1, delta)

    def key_gradient(self) -> None:
        emitter, members = self.emitter, self.program.range(self.group)
        head = self.head * self.group + members.index
        self.hoist(head)
        key, value = (self.tile(x, self.head, self.owned) for x in (self.key, self.value))
        for_key, for_value = self.zeros_like(self.key), self.zeros_like(self.value)
        with emitter.counted("0", emitter.index(self.group)) as member:
            emitter.bind_scalar(members.symbol, member)
            for _ in self.loops(head):
                query, grad = (self.tile(x, head, self.others_down) for x in (self.query, self.saved[0]))
                probabilities = self.probabilities(key, query, head)
                kept = self.rounded(self.dropped(probabilities, head))
                emitter.line(f"{for_value} = {self.dot(kept, grad, for_value)}")
                delta = emitter.value(self.at_scores(self.saved[3], head))
                slopes = self.score_gradients(probabilities, self.dot(value, f"tl.trans({grad})"), delta, head)
                emitter.line(f"{for_key} = {self.dot(slopes, query, for_key)}")
        self.store(0, f"{for_key} * {self.deferred_scale}", self.key)
        self.store(1, for_value, self.value)


def attention_kernel(body: Graph, node: Node, schedule: Schedule, gpu: Gpu) -> Body:
    kernel = _Attention(body, node, schedule, gpu)
    {ATTEND: kernel.forward, ATTEND_QUERY_GRADIENT: kernel.query_gradient}.get(node.op, kernel.key_gradient)()
    return Body(kernel.emitter.lines, kernel.program.units, schedule)
