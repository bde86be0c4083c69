"""Dense 3x3 convolution by Winograd's F(2x2, 3x3), which needs 16 multiplications where the direct sum needs 36.

Its coefficients are 1 and 1/2, so it is about as accurate as the direct sum. Tensors are channels-last. Along one
axis, inputs d0..d3 and taps g0..g2 give two outputs:

    m = (d0 - d2) g0,  (d1 + d2) (g0 + g1 + g2) / 2,  (d1 - d2) (g0 - g1 + g2) / 2,  (d1 - d3) g2
    y[u] = m[u] + m[u + 1] - m[u + 2]
"""

from collections.abc import Callable, Sequence

from graphkiln.ir import Node, ops
from graphkiln.ir.library.spatial.windows import Window, windows
from graphkiln.ir.symbolic import Shape, Size, ceil_divide, hint_of, product

Transform = Callable[..., Sequence[Node]]
_FEWEST_TILES = 192  # to repay transforming the weights
_FEWEST_FROZEN_TILES = 12  # to repay reading 16 weights for every 9
_FEWEST_CHANNELS = 48  # to repay transforming the activations


def pays(batch: Size, counts: Shape, inputs: Size, outputs: Size, frozen: bool) -> bool:
    tiles = hint_of(batch * product(ceil_divide(count, 2) for count in counts))
    is_wasteful = 4 * tiles > 1.4 * hint_of(batch * product(counts))
    has_enough = tiles >= (_FEWEST_FROZEN_TILES if frozen else _FEWEST_TILES)
    return has_enough and min(hint_of(inputs), hint_of(outputs)) >= _FEWEST_CHANNELS and not is_wasteful


def _transformed(element: Callable[[int, int], Node], side: int, transform: Transform) -> Node:
    """Applies a transform to the rows and columns of a square of tensors, and stacks the results as a square."""
    rows = [transform(*(element(i, j) for j in range(side))) for i in range(side)]
    square = list(zip(*(transform(*column) for column in zip(*rows, strict=True)), strict=True))
    parts = [ops.reshape(part, (1, *part.shape)) for row in square for part in row]
    return ops.reshape(ops.concat(parts, 0), (len(square), len(square), *parts[0].shape[1:]))


def _transformed_tiles(x: Node, counts: Shape, starts: Sequence[Size], side: int, transform: Transform) -> Node:
    """`[4, 4, batch, *tiles, channels]`."""
    tiles = windows(x, [Window(ceil_divide(n, 2), side, start, 2, 1) for n, start in zip(counts, starts, strict=True)])
    shape = (*tiles.shape[:3], x.shape[3])
    return _transformed(lambda i, j: ops.remap(tiles, shape, lambda n, p, q, c: (n, p, q, i, j, c)), side, transform)


def _transformed_square(x: Node, transform: Transform) -> Node:
    side = hint_of(x.shape[0])
    return _transformed(lambda i, j: ops.remap(x, x.shape[2:], lambda *at: (i, j, *at)), side, transform)


def _inputs(d0: Node, d1: Node, d2: Node, d3: Node) -> Sequence[Node]:
    return d0 - d2, d1 + d2, d1 - d2, d1 - d3


def _taps(g0: Node, g1: Node, g2: Node) -> Sequence[Node]:
    ends = g0 + g2
    return g0, (ends + g1) * 0.5, (ends - g1) * 0.5, g2


def _output_gradients(y0: Node, y1: Node) -> Sequence[Node]:
    return y0, y0 + y1, y1 - y0, -y1


def _tap_gradients(u0: Node, u1: Node, u2: Node, u3: Node) -> Sequence[Node]:
    middle = (u1 + u2) * 0.5
    return u0 + middle, (u1 - u2) * 0.5, middle + u3


def correlate(x: Node, taps: Node, counts: Shape, starts: Sequence[Size], order: str) -> Node:
    """`taps` is `[3, 3, ...]` with its inputs and outputs in the `order` "co" or "oc".

    Output (0, 0) has its first tap at `starts`.
    """
    inputs, weights = _transformed_tiles(x, counts, starts, 4, _inputs), _transformed_square(taps, _taps)
    products = ops.contract(f"abnpqc,ab{order}->abnpqo", inputs, weights)
    shape = (x.shape[0], *counts, products.shape[-1])

    def element(i: int, j: int) -> Node:
        return ops.remap(products, shape, lambda n, h, w, o: (h % 2 + i, w % 2 + j, n, h // 2, w // 2, o))

    first, second, third = (element(i, 0) + element(i, 1) - element(i, 2) for i in range(3))
    return first + second - third


def tap_gradients(x: Node, dy: Node, starts: Sequence[Size]) -> Node:
    """`[outputs, 3, 3, inputs]`."""
    counts = dy.shape[1:3]
    spread = _transformed_tiles(dy, counts, (0, 0), 2, _output_gradients)
    # Without the marker, CSE would keep the forward pass's transform in memory until here.
    inputs = _transformed_tiles(ops.recompute(x, dy), counts, starts, 4, _inputs)
    sums = ops.contract("abnpqo,abnpqc->aboc", spread, inputs)
    return ops.transpose(_transformed_square(sums, _tap_gradients), [2, 0, 1, 3])
