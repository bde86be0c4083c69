"""Convolution along one axis by overlap-add: multiplies each input element by every tap, then sums the terms."""

from graphkiln.ir import Node, ops
from graphkiln.ir.library.spatial.windows import Window
from graphkiln.ir.symbolic import Size, hint_of


def is_short(size: Size, axis: Window) -> bool:
    """Whether the axis is so short that most taps see only padding. Work by element is quadratic if it can grow."""
    if isinstance(axis.taps, int) and not isinstance(size, int):
        return False
    return abs(axis.tap_step) == 1 and 0 < 2 * hint_of(size) <= min(hint_of(axis.places), hint_of(axis.taps))


def taps_as_outputs(weight: Node, number: int, groups: int, transposed: bool) -> Node:
    """Each group's outputs become (tap, output), and one tap is left on that axis."""
    first, second, *taps = weight.shape
    weight = weight if transposed else ops.reshape(weight, (groups, first // groups, second, *taps))
    moved = weight.rank - len(taps) + number
    weight = ops.transpose(weight, [0, moved, *(axis for axis in range(1, weight.rank) if axis != moved)])
    count, taps[number] = taps[number], 1
    return ops.reshape(weight, (first, count * second, *taps) if transposed else (count * first, second, *taps))


def overlap_added(terms: Node, along: int, axis: Window) -> Node:
    """From `[..., size, ..., groups, taps, outputs]`, sums each window's terms by tap or, if fewer, by element."""
    size, tap_axis = terms.shape[along], terms.rank - 2
    before: list[Size] = [0] * terms.rank
    after = list(before)
    if by_element := is_short(size, axis):
        lowest = -(axis.start + axis.places - 1) if axis.tap_step > 0 else axis.start - size + 1
        before[tap_axis], after[tap_axis] = Window(axis.places, size, lowest, 1, 1).overhang(axis.taps)
    else:
        before[along], after[along] = axis.overhang(size)

    def index_map(*at: Size) -> list[Size]:
        index, place, term = list(at), at[along], at[tap_axis]
        if by_element:
            index[along], index[tap_axis] = term, before[tap_axis] + axis.tap_step * (term - axis.start - place)
        else:
            index[along] = before[along] + axis.start + place + axis.tap_step * term
        return index

    shape = list(terms.shape)
    shape[along], shape[tap_axis] = axis.places, size if by_element else axis.taps
    return ops.reduce("add", ops.remap(ops.pad(terms, before, after), shape, index_map), [tap_axis])
