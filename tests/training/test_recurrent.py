"""`nn.LSTM`, `nn.GRU` and `nn.RNN` as loops."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import graphkiln

NETWORKS = {
    "lstm": partial(nn.LSTM, 5, 7),
    "deep two-way lstm": partial(nn.LSTM, 5, 7, 2, bidirectional=True, batch_first=True, proj_size=3),
    "gru": partial(nn.GRU, 5, 7, bidirectional=True),
    "gru without biases": partial(nn.GRU, 5, 18, bias=False),
    "tanh": partial(nn.RNN, 5, 7, 2),
    "relu": partial(nn.RNN, 5, 7, nonlinearity="relu", batch_first=True),
}


def loss_of(network):
    def loss(x):
        _, states = first = network(x)
        return sum((each * each.cos()).mean() for each in tree_leaves([first, network(x * 2, states)]))

    return loss


@pytest.mark.parametrize("name", NETWORKS)
def test_steps_match_eager_and_compile_once_for_all_lengths(name):
    torch.manual_seed(0)
    networks = [network := NETWORKS[name]().double(), copy.deepcopy(network)]
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.05) for each in networks]
    step = graphkiln.train_step(loss_of(network), optimizers[0], strict=True)
    for length in (6, 2, 3, 30, 11):
        x = torch.randn((4, length, 5) if network.batch_first else (length, 4, 5), dtype=torch.float64)
        torch._dynamo.mark_dynamic(x, int(network.batch_first))
        (expected := loss_of(networks[1])(x)).backward()
        optimizers[1].step()
        optimizers[1].zero_grad()
        torch.testing.assert_close(step(x), expected)
    torch.testing.assert_close(*(each.state_dict() for each in networks))
    assert graphkiln.explain(step).compilations == 1


def test_dropout_between_layers_differs_at_each_step_and_repeats_with_the_seed():
    network, x = nn.GRU(5, 7, 2, dropout=0.5), torch.randn(6, 5)
    step = graphkiln.train_step(loss_of(network), torch.optim.SGD(network.parameters(), lr=0), strict=True)
    losses = []
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        losses.append(step(x))
    assert losses[0] == losses[2] != losses[1]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo gives the states an axis too many, and stops")
def test_torch_compile_takes_them_where_dynamo_allows_it():
    network, x = nn.LSTM(5, 7), torch.randn(6, 4, 5, requires_grad=True)
    compiled = torch.compile(loss_of(network), backend="graphkiln", options={"strict": True}, fullgraph=True)
    with torch._dynamo.config.patch(allow_rnn=True):
        losses = compiled(x), loss_of(network)(x)
    torch.testing.assert_close(*([each, *torch.autograd.grad(each, [x, *network.parameters()])] for each in losses))


def test_a_gradient_penalty_gets_eagers_result():
    def penalised(network):
        def loss(x):
            outputs = network(x := x.detach().requires_grad_())[0].sum()
            return outputs + torch.autograd.grad(outputs, x, create_graph=True)[0].square().sum()

        return loss

    networks, x = [network := nn.GRU(5, 7), copy.deepcopy(network)], torch.randn(3, 2, 5)
    graphkiln.train_step(penalised(network), torch.optim.SGD(network.parameters(), lr=1))(x)
    penalised(networks[1])(x).backward()
    torch.optim.SGD(networks[1].parameters(), lr=1).step()
    torch.testing.assert_close(*(each.state_dict() for each in networks))


@pytest.mark.parametrize("make", [partial(nn.GRU, 5, 7), partial(nn.RNN, 5, 7), partial(nn.LSTM, 5, 7, proj_size=3)])
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_autocast_gives_eagers_dtypes(make):
    network, x = make(), torch.randn(3, 2, 5)
    optimizer = torch.optim.SGD(network.parameters(), lr=0)
    step = graphkiln.train_step(lambda x: ((found := network(x))[0].sum(), found), optimizer, strict=True)
    with torch.autocast("cpu"):
        for ours, theirs in zip(tree_leaves(step(x)[1]), tree_leaves(network(x)), strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=4 * torch.finfo(torch.bfloat16).eps)
