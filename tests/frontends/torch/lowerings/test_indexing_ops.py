import pytest
import torch
import torch.nn.functional as F
from against_eager import Traced, assert_matches_eager, assert_raises_as_eager, both_routes, kilned, randn


def table_and_indices():
    return randn(5, 6, 7), torch.randint(-5, 5, (4, 3)), torch.randint(0, 5, (3,)), torch.randint(0, 5, (2, 4, 3))


@both_routes
def test_reads_and_their_gradients(route):
    def reads(x, signed, plain, full):
        return (
            [x[signed], x[:, signed], x[signed, :, plain], x[:, signed, plain], x.take(signed)],
            [x.index_select(1, plain), x.index_select(0, plain.int()), x.gather(1, full)],
            [
                F.embedding(full, x[0]),
                F.embedding(full, x[1], padding_idx=2),
                F.embedding(full, x[2], 1, None, 2, True),
            ],
        )

    assert_matches_eager(reads, table_and_indices, route, backward=True)


def test_writes_with_duplicate_targets():
    def writes(x, signed, plain, full):
        source, unique = x[:2, :5] * 2, (torch.arange(3) + plain[0]) % 5
        return (
            [x.index_put((signed,), x[0], True), x.index_put((unique, unique), x[0, :3]), x.index_fill(2, plain, 3)],
            [x.index_add(1, plain, x[:, :3], alpha=2), x.index_copy(0, unique, x[:3]), x.scatter(2, full, 1.5)],
            [x.scatter_add(1, full, source[:, :4, :3]), x.index_put((x > 0,), torch.tensor(2.0))],
            [
                x.detach().scatter_reduce(0, full, source.detach(), how, include_self=own)
                for how, own in (("amax", False), ("amin", True), ("prod", True), ("mean", False))
            ],
            x.detach().scatter(1, full, source.detach()) if x.is_cpu else [],  # On a GPU, eager lets any write win.
        )

    assert_matches_eager(writes, table_and_indices, backward=True)


def test_rearrangements_and_their_gradients():
    def rearranged(x, y):
        return (
            [torch.cat([x, y, x], 1), torch.stack([x, y], -1), x.flip(0, 2), x.repeat(2, 1, 2, 1), x.roll(2, 1)],
            [F.pad(x, (1, 2, -1, 0), value=3), F.pad(x, (2, 1), mode="reflect"), x.repeat_interleave(2, 1)],
            [
                x[1:, ::2, -3:] * 2,
                x[-1] * 2,
                x.diagonal(1, 1, 2) * 2,
                x.unfold(2, 3, 2) * 2,
                x.expand(2, -1, -1, -1) * 2,
            ],
            [[each * 2 for each in (*x.split([1, 3], 1), *x.unbind(0))], x.slice_scatter(y[:, :2], 1, 1, 4, 2)],
        )

    assert_matches_eager(rearranged, lambda: (randn(2, 4, 7), randn(2, 4, 7)), backward=True)


BAD_INDICES = {
    "index": (lambda x, i: x[i], [4, -5]),
    "constant index": (lambda x, i: x[torch.tensor([0, 9])], [0]),
    "embedding": (lambda x, i: F.embedding(i, x), [4, -1]),
    "select rows": (lambda x, i: x.index_select(0, i), [4, -1]),
    "select columns": (lambda x, i: x.index_select(1, i), [4, -1]),
    "gather": (lambda x, i: x.gather(0, i[None]), [4, -1]),
    "scatter": (lambda x, i: x.scatter(0, i[None], 1.0), [4, -1]),
    "index_put": (lambda x, i: x.index_put((i,), x[0]), [4, -5]),
    "index_add": (lambda x, i: x.index_add(0, i, x[:1]), [4, -1]),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[:1]), [4, -1]),
    "label": (lambda x, i: F.cross_entropy(x[:1], i), [4, -1]),
    "division": (lambda x, i: x.long() // i, [0]),
    "remainder": (lambda x, i: x.long() % i, [0]),
}


@pytest.mark.parametrize("name", BAD_INDICES)
def test_a_bad_index_raises_and_changes_nothing(name):
    use, bad_values = BAD_INDICES[name]

    def function(x, index):
        return use(x.add_(1), index)

    traced = Traced(function)
    for bad in bad_values:
        assert_raises_as_eager(traced, function, lambda bad=bad: (torch.randn(4, 4), torch.tensor([bad])))


def test_a_bad_index_raises_through_torch_compile():
    def inputs():
        return torch.tensor([1, 2**40]), torch.randn(4, 4)

    assert_raises_as_eager(kilned(lambda *each: F.embedding(*each)), F.embedding, inputs)


@pytest.mark.parametrize("picked", [1, 9, 30])
def test_scatters_into_many_more_places_than_values(picked):
    def scatters(x, index, values):
        reduced = [x.scatter_reduce(1, index, values, how, include_self=how != "mean") for how in ("amax", "mean")]
        return reduced, x.gather(1, index), x.scatter_add(1, index, values), x.scatter(1, index[:, :1], values[:, :1])

    def inputs(width):
        x, values = (torch.randn(3, each, dtype=torch.float64, requires_grad=True) for each in (width, picked))
        return x, torch.randint(width, (3, picked)), values

    assert_matches_eager(scatters, inputs, sizes=[67, 5, 200], backward=True)


@pytest.mark.parametrize("width", [4, 3])
def test_a_scatter_whose_index_is_expanded_over_rows(width):
    def scatters(x, index, values):
        index = index.expand(-1, -1, width, 5)
        reduced = [x.scatter_reduce(1, index, values, how, include_self=False) for how in ("amin", "mean")]
        return reduced, x.gather(-3, index), x.scatter_add(1, index, values), x.scatter(1, index, 7)

    def inputs():
        x, values = torch.randn(2, 6, 4, 5, requires_grad=True), torch.randn(2, 9, width, 5, requires_grad=True)
        return x, torch.randint(6, (2, 9, 1, 1)), values

    assert_matches_eager(scatters, inputs, backward=True)
