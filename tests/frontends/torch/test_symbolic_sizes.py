import torch
import torch.nn.functional as F
from against_eager import assert_matches_eager, both_routes, kilned, randn

from graphkiln.frontends.torch.backend import compiled_parts


@both_routes
def test_one_program_serves_every_length(route):
    def mixed(x, weight):
        hidden = F.layer_norm(x @ weight, (3,)).softmax(1)
        flipped = x.flatten(0, 1)[1:].flip(0).repeat(2, 1)
        return hidden.mean(1), flipped, torch.cat([x, x], 1)[:, -3:] * x.shape[1] ** -0.5, x.var(1), x.cumsum(1)

    def inputs(length):
        return randn(2, length, 4, dtype=torch.float64), randn(4, 3, dtype=torch.float64)

    parts = assert_matches_eager(mixed, inputs, route, sizes=[7, 15, 16, 17, 33], backward=True)
    assert len(parts.executables) == (1 if route == "traced" else 1 + 5)  # a backward pass from each result


@both_routes
def test_sizes_as_values_and_symbolic_strides(route):
    def sized(x):
        rows = x.shape[0]
        return x + torch.arange(rows)[:, None], x[rows // 2 :] / rows, x[::3] + 1, x[-1] * 2, rows * 2

    parts = assert_matches_eager(sized, lambda n: (torch.randn(n, n + 9)[:, 1:4],), route, sizes=[8, 11, 20])
    assert len(parts.executables) == 1


def test_a_failed_guard_traces_another_specialisation():
    def branching(x):
        return x * 2 if x.shape[0] % 2 else x.view(2, -1).sum(0)

    parts = assert_matches_eager(branching, lambda n: (torch.randn(n),), sizes=[5, 6, 7, 10, 1])
    assert len(parts.executables) == 3


def test_a_size_with_no_symbolic_form_is_specialised():
    parts = assert_matches_eager(
        lambda x: x.new_ones(torch.sym_int(x.shape[0] ** 1.5)) * x[0], lambda n: (torch.randn(n),), sizes=[4, 6, 4]
    )
    assert len(parts.executables) == 2


def test_python_numbers_never_go_stale():
    def scaled(x, factor, shift):
        return x * factor + shift

    compiled, x = kilned(scaled), torch.randn(9)
    for factor, shift in [(0.5, 3), (2.0, 4), (-1.25, 0), (7.0, -2), (0.1, 1), (3.5, 9)]:
        torch.testing.assert_close(compiled(x, factor, shift), scaled(x, factor, shift))
    count = len(compiled_parts(compiled).executables)
    torch.testing.assert_close(compiled(x, 0.75, 12), scaled(x, 0.75, 12))
    assert len(compiled_parts(compiled).executables) == count


def test_numbers_read_out_of_tensors_stay_live():
    def scaled(x, factor, count):
        return x * (1 - factor.item()) + count.item() * 2, x.masked_fill(x > 0, factor.item()), factor.item() / 2

    def inputs():
        return torch.randn(9), torch.rand((), dtype=torch.float64), torch.randint(0, 99, ())

    assert len(assert_matches_eager(scaled, inputs).executables) == 1


def test_a_float_that_an_op_needs_as_a_constant_is_guarded():
    def normalized(x, epsilon):
        return F.layer_norm(x, (9,), eps=epsilon.item())

    parts = assert_matches_eager(normalized, lambda: (torch.randn(9), torch.rand((), dtype=torch.float64)))
    assert len(parts.executables) == 3


def test_a_float64_product_first_seen_with_two_rows_keeps_its_precision():
    def inputs(rows):
        return torch.randn(rows, 40, dtype=torch.float64), torch.randn(40, 9, dtype=torch.float64)

    assert_matches_eager(torch.mm, inputs, sizes=[2, 30], rtol=1e-12, atol=1e-12)
