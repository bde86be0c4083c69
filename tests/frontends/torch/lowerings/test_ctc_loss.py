"""CTC loss, which Dynamo cannot capture by itself."""

import pytest
import torch
import torch.nn.functional as F
from against_eager import assert_matches_eager, kilned


@pytest.mark.parametrize("concatenated, zero_infinity, reduction", [(False, False, "none"), (True, True, "mean")])
def test_losses_and_gradients(concatenated, zero_infinity, reduction):
    """The targets repeat labels. One is empty, and one is too long for its input."""

    def inputs(time):
        frames, counts = torch.tensor([time, time - 2, 3, 2, 0]), torch.tensor([5, 3, 0, 4, 0])
        targets = torch.randint(3, (5, 7))
        targets = targets[torch.arange(7) < counts[:, None]] if concatenated else targets
        return torch.randn(time, 5, 4, requires_grad=True), targets, frames, counts

    def loss(x, *rest):
        return F.ctc_loss(x.log_softmax(2), *rest, blank=3, reduction=reduction, zero_infinity=zero_infinity)

    assert_matches_eager(loss, inputs, "compiled", sizes=[11, 30], backward=True, rtol=1e-4, atol=1e-5)


def test_one_sequence_and_its_errors():
    x, targets, loss = torch.randn(6, 4).log_softmax(1), torch.tensor([1, 2]), torch.nn.CTCLoss()
    compiled = kilned(lambda *arguments: loss(*arguments), fullgraph=True)
    torch.testing.assert_close(compiled(x, targets, (6,), (2,)), loss(x, targets, (6,), (2,)))
    with pytest.raises(RuntimeError, match="input_lengths"):
        compiled(x, targets, (7,), (2,))
    with pytest.raises(RuntimeError, match="number of classes"):
        compiled(x, targets + 2, (6,), (2,))
