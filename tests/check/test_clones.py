"""Layers that start with the same values, of which each rank holds some."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from free_runs import diff_runs
from loops import assert_equal, assert_inconclusive, is_parallel, mlp, rank, root_of, train, world
from peers import Sum
from torch import nn

import rankwise

pytestmark = pytest.mark.slow


def rows(step):
    return torch.randn(6, 12, generator=torch.Generator().manual_seed(step))


class Upcycled(nn.Module):
    """Six experts, dealt round the ranks. Step 1 uses three of them, and no step the last."""

    def __init__(self):
        super().__init__()
        expert = mlp()
        self.experts = nn.ModuleList(copy.deepcopy(expert) for _ in range(6 // world()))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        routes = torch.arange(len(x)) % min(2 + self.calls, 5)
        output = x.new_zeros(len(x), 5)
        for i, expert in enumerate(self.experts):
            tokens = (routes == i * world() + rank()).nonzero()[:, 0]
            output = output.index_add(0, tokens, expert(x[tokens]))
        return Sum.apply(output)


def test_upcycled_experts_may_be_idle_and_in_any_order():
    def loss(factor, model, x):
        return model(x).square().mean() * (factor if is_parallel() else 1)

    def run(factor):
        return partial(train, Upcycled, rows, partial(loss, factor), wrap=lambda model: model)

    assert_equal(diff_runs(run(1), 2))
    assert root_of(diff_runs(run(3), 2)).step == 1
    assert_inconclusive(rankwise.verify(run(1), 2), "nothing says which is which")


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gate = nn.Linear(12, 12), nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return x + self.gate * self.layer(x).tanh()


def train_stages():
    block = Gated()
    stage = nn.Sequential(*(copy.deepcopy(block) for _ in range(4 // world())))
    del block
    optimizer = torch.optim.AdamW(stage.parameters(), 0.01)
    for step in range(3):
        x = rows(step).to(stage[0].gate.dtype)
        if rank() > 0:
            dist.recv(x := torch.empty_like(x), 0)
        output = stage(x.requires_grad_(rank() > 0))
        if rank() == world() - 1:
            output.sin().mean().backward()
        else:
            dist.send(output.detach(), 1)
            dist.recv(gradient := torch.empty_like(output), 1)
            output.backward(gradient)
        if rank() > 0:
            dist.send(x.grad, 0)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("judge", [rankwise.verify, diff_runs])
def test_stages_behind_closed_gates_are_told_apart_by_later_gradients(judge):
    assert_equal(judge(train_stages, 2))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        every = [nn.Sequential(nn.LayerNorm(12), mlp()) for _ in range(2)]
        self.experts = nn.ModuleList(every[rank() :: world()])

    def forward(self, x):
        return Sum.apply(sum(expert(x) for expert in self.experts))


@pytest.mark.parametrize("judge", [rankwise.verify, diff_runs])
def test_an_average_is_numbered_as_the_experts_that_it_follows(judge):
    def program(rate):
        kept = []

        def build():
            kept.append(copy.deepcopy(model := Experts()).requires_grad_(False))
            return model

        def follow(model, optimizer, step):
            for slow, fast in zip(kept[0].parameters(), model.parameters(), strict=True):
                slow.lerp_(fast.detach().to(slow.dtype), rate if rank() else 0.1)

        train(build, rows, lambda m, x: m(x).square().mean(), wrap=lambda m: m, after_step=follow)

    assert_equal(judge(partial(program, 0.1), 2))
    assert "experts.1." in root_of(judge(partial(program, 0.2), 2)).name
