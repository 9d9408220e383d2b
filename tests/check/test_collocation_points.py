"""Inputs that come of no data: points on a grid, with respect to which the loss differentiates."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from loops import assert_equal, rank, root_of, world
from torch import nn

import rankwise

pytestmark = pytest.mark.slow


def solve(boundaries=(), reduces=True):
    net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.SGD(net.parameters(), 0.02)
    for _ in range(3):
        x = torch.linspace(0, 1, 24)[rank() :: world(), None].clone().requires_grad_()
        u = net(x)
        (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        loss = (slope - u).square().mean() / world()
        if boundaries and rank() == 0:
            loss = loss + (net(torch.zeros(1, 1)) - boundaries[0]).square().sum()
        if boundaries and rank() == world() - 1:
            loss = loss + (net(torch.ones(1, 1)) - boundaries[1]).square().sum()
        optimizer.zero_grad()
        loss.backward()
        for weight in net.parameters() if reduces else ():
            dist.all_reduce(weight.grad)
        optimizer.step()


def test_points_on_a_grid():
    assert_equal(rankwise.verify(solve, ranks=2))
    assert root_of(rankwise.verify(partial(solve, reduces=False), ranks=2)).kind == "gradient"


def test_the_first_and_the_last_rank_each_add_a_boundary():
    honest = partial(solve, (1, 2.718))
    assert_equal(rankwise.verify(honest, ranks=2))
    assert not rankwise.verify(partial(solve, (1, 2)), ranks=2, reference=honest)
