"""FlashAttention: attention with an online softmax, and its gradients. Scores exist only as tiles in registers."""

import math

from graphkiln.backends.gpu.codegen.arithmetic import cast, constant
from graphkiln.backends.gpu.codegen.contraction import dot_operand, dot_text, narrowed
from graphkiln.backends.gpu.codegen.emitter import Emitter, Tile
from graphkiln.backends.gpu.codegen.kernel import Body
from graphkiln.backends.gpu.device import Gpu, power_of_two
from graphkiln.ir import DType, Graph, Node
from graphkiln.ir.ops.target_ops import ATTEND, ATTEND_QUERY_GRADIENT
from graphkiln.ir.ops.views import flatten, unflatten
from graphkiln.ir.symbolic import Shape, Size, Symbol, ceil_divide, hint_of, product
from graphkiln.tile.elements import Elements
from graphkiln.tile.program import Program, Range, Value

_MINUS_INFINITY = constant(-math.inf, DType.F32)


class _Attention:
    """A unit owns a tile of queries, or for the keys' gradient a tile of keys, and loops over the others.

    Scores have the owned positions along axis 0. A range that is needed along both axes has a copy for each.
    """

    def __init__(self, body: Graph, node: Node, gpu: Gpu) -> None:
        self.node, self.program = node, Program()
        self.elements = Elements(body, self.program)
        self.query, self.key, self.value, self.mask, self.kept, self.scale, *self.saved = node.inputs
        self.dtype, self.owns_queries = node.attrs["dtype"], node.op in (ATTEND, ATTEND_QUERY_GRADIENT)
        self.gpu = gpu
        owner, other = (self.query, self.key) if self.owns_queries else (self.key, self.query)
        row_bytes = power_of_two(max(hint_of(x.shape[3]) for x in (self.query, self.value)), 16) * self.dtype.itemsize
        # The keys' gradient carries two accumulators, and float32 operands are held in three parts.
        pressure = row_bytes * {ATTEND: 1, ATTEND_QUERY_GRADIENT: 2}.get(node.op, 4)
        self.down = power_of_two(hint_of(owner.shape[2]), 16, 64 if pressure <= 1024 else 32)
        self.across = power_of_two(
            hint_of(other.shape[2]), 16, 64 if pressure <= 128 else 32 if pressure <= 512 else 16
        )
        self.warps, self.stages = 4, 2
        self.emitter = emitter = Emitter({})
        counts = *owner.shape[:2], ceil_divide(owner.shape[2], self.down)
        self.batch, self.head, piece = unflatten(self.program.grid(product(counts)), counts)
        self.batch, self.head = map(self.program.named, (self.batch, self.head), counts)
        self.group = self.query.shape[1] // self.key.shape[1]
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

    def enter(self, start: str) -> None:
        for over in (self.others, self.others_down):
            self.emitter.bind_tile(over, self.emitter.tiles[over.symbol], start)

    def hoist(self, head: Size) -> None:
        for x in (self.query, self.value):
            self.features(x)
        self.emitter.hoist([self.at_scores(x, head) for x in (self.mask, self.kept, self.scale)])

    def key_limit(self) -> str:
        keys = self.emitter.index(self.key.shape[2])
        return f"tl.minimum({self.first} + {self.down}, {keys})" if self.node.attrs["skips_later_keys"] else keys

    def scores(self, owned: str, others: str, head: Size) -> str:
        emitter, (queries, keys) = self.emitter, self.pair
        scores = f"{self.dot(owned, f'tl.trans({others})')} * {emitter.value(self.at_scores(self.scale, head))}"
        if self.mask.rank:
            mask = emitter.value(self.at_scores(self.mask, head))
            # Added rather than selected, so that a masked NaN shows as in PyTorch.
            scores += f" + tl.where({mask}, 0.0, {_MINUS_INFINITY})" if self.mask.dtype is DType.BOOL else f" + {mask}"
        is_earlier = f"({emitter.index(keys.index)} <= {emitter.index(queries.index)})"
        seen = emitter.mask([self.others.symbol], is_earlier if self.node.attrs["causal"] else None)
        return emitter.let(f"tl.where({seen}, {scores}, {_MINUS_INFINITY})" if seen else scores)

    def dropped(self, name: str, head: Size) -> str:
        return f"{name} * {self.emitter.value(self.at_scores(self.kept, head))}" if self.kept.rank else name

    def probabilities(self, owned: str, others: str, head: Size) -> str:
        shift, factor = (self.emitter.value(self.at_scores(saved, head)) for saved in self.saved[1:3])
        text = f"tl.exp({self.scores(owned, others, head)} - {shift}) * {factor}"
        inside = self.emitter.mask([self.others.symbol])
        return self.emitter.let(f"tl.where({inside}, {text}, 0.0)" if inside else text)

    def score_gradients(self, probabilities: str, product: str, delta: str, head: Size) -> str:
        scale = self.emitter.value(self.at_scores(self.scale, head))
        text = f"{probabilities} * ({self.dropped(self.emitter.let(product), head)} - {delta}) * {scale}"
        inside = self.emitter.mask([self.others.symbol])
        return self.rounded(f"tl.where({inside}, {text}, 0.0)" if inside else text)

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
        with emitter.counted("0", self.key_limit(), self.across) as start:
            self.enter(start)
            key, value = (self.tile(x, head // self.group, self.others_down) for x in (self.key, self.value))
            scores = self.scores(query, key, head)
            higher = emitter.let(f"tl.maximum({peak}, lib.reduce({scores}, 1, lib.max, keep_dims=True))")
            shift = emitter.let(f"tl.where({higher} == {_MINUS_INFINITY}, 0.0, {higher})")
            weights, decay = (emitter.let(f"tl.exp({term} - {shift})") for term in (scores, peak))
            emitter.line(f"{total} = {total} * {decay} + lib.reduce({weights}, 1, lib.add, keep_dims=True)")
            emitter.line(
                f"{result} = {self.dot(self.rounded(self.dropped(weights, head)), value, f'{result} * {decay}')}"
            )
            emitter.line(f"{peak} = {higher}")
        factor = emitter.let(f"tl.where({total} == 0, 0.0, 1 / {total})")
        self.store(0, f"{result} * {factor}", self.value)
        self.store_statistic(1, emitter.let(f"tl.where({peak} == {_MINUS_INFINITY}, 0.0, {peak})"))
        self.store_statistic(2, factor)

    def query_gradient(self) -> None:
        emitter, head = self.emitter, self.head
        self.hoist(head)
        emitter.hoist([self.at_scores(saved, head) for saved in self.saved[1:3]])
        query, grad, output = (self.tile(x, head, self.owned) for x in (self.query, self.saved[0], self.saved[3]))
        terms = " * ".join(cast(factor, self.dtype, DType.F32) for factor in (grad, output))
        delta, result = emitter.let(f"lib.reduce({terms}, 1, lib.add, keep_dims=True)"), self.zeros_like(self.query)
        with emitter.counted("0", self.key_limit(), self.across) as start:
            self.enter(start)
            key, value = (self.tile(x, head // self.group, self.others_down) for x in (self.key, self.value))
            probabilities = self.probabilities(query, key, head)
            slopes = self.score_gradients(probabilities, self.dot(grad, f"tl.trans({value})"), delta, head)
            emitter.line(f"{result} = {self.dot(slopes, key, result)}")
        self.store(0, result, self.query)
        self.store_statistic(1, delta)

    def key_gradient(self) -> None:
        emitter, members = self.emitter, self.program.range(self.group)
        head = self.head * self.group + members.index
        self.hoist(head)
        key, value = (self.tile(x, self.head, self.owned) for x in (self.key, self.value))
        for_key, for_value = self.zeros_like(self.key), self.zeros_like(self.value)
        first = f"{self.first} // {self.across} * {self.across}" if self.node.attrs["skips_later_keys"] else "0"
        with emitter.counted("0", emitter.index(self.group)) as member:
            emitter.bind_scalar(members.symbol, member)
            with emitter.counted(first, emitter.index(self.query.shape[2]), self.across) as start:
                self.enter(start)
                query, grad = (self.tile(x, head, self.others_down) for x in (self.query, self.saved[0]))
                probabilities = self.probabilities(key, query, head)
                kept = self.rounded(self.dropped(probabilities, head))
                emitter.line(f"{for_value} = {self.dot(kept, grad, for_value)}")
                delta = emitter.value(self.at_scores(self.saved[3], head))
                slopes = self.score_gradients(probabilities, self.dot(value, f"tl.trans({grad})"), delta, head)
                emitter.line(f"{for_key} = {self.dot(slopes, query, for_key)}")
        self.store(0, for_key, self.key)
        self.store(1, for_value, self.value)


def attention_kernel(body: Graph, node: Node, gpu: Gpu) -> Body:
    kernel = _Attention(body, node, gpu)
    {ATTEND: kernel.forward, ATTEND_QUERY_GRADIENT: kernel.query_gradient}.get(node.op, kernel.key_gradient)()
    return Body(kernel.emitter.lines, kernel.program.units, kernel.warps, kernel.stages)
