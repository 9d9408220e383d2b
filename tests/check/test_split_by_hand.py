"""State that tensor parallelism by hand leaves without a place, or different on each rank."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from free_runs import diff_runs
from loops import (
    assert_equal,
    assert_inconclusive,
    mine,
    rank,
    root_of,
    train,
    world,
)
from peers import Sum, whole_batch
from torch import nn, optim

import rankwise


def split(build, **options):
    return partial(train, build, batch=whole_batch, wrap=lambda model: model, **options)


class Modulated(nn.Module):
    """Its scale and shift are fused, and start at zero, as in adaLN-Zero."""

    def __init__(self, is_interleaved=False):
        super().__init__()
        self.up = nn.Parameter(mine(torch.randn(24, 12)) / 4)
        self.modulation = nn.Parameter(mine(torch.zeros(48, 12)).clone())
        self.down = nn.Parameter(mine(torch.randn(5, 24), 1) / 4)
        self.is_interleaved = is_interleaved

    def forward(self, x):
        both = x @ self.modulation.T
        scale, shift = (both[:, ::2], both[:, 1::2]) if self.is_interleaved else both.chunk(2, 1)
        return Sum.apply((x @ self.up.T * (1 + scale) + shift).tanh() @ self.down.T)


def test_a_constant_is_cut_as_its_neighbours():
    def before_step(model, optimizer, step):
        model.modulation.grad *= world()

    assert_equal(rankwise.verify(split(Modulated), 2))
    finding = root_of(rankwise.verify(split(Modulated, before_step=before_step), 2))
    assert (finding.name, finding.factor) == ("modulation", 2)


def test_a_constant_that_is_cut_otherwise_asks_for_its_place():
    run = split(partial(Modulated, is_interleaved=True))
    assert_inconclusive(rankwise.verify(run, 2), "modulation", "--place")
    assert_equal(rankwise.verify(run, 2, place=["modulation=0"]))


class Columns(nn.Module):
    """Each rank reads its own columns of the input."""

    def __init__(self, stride):
        super().__init__()
        self.weight = nn.Parameter(mine(torch.randn(12, 5)) / 4)
        self.register_buffer("first", torch.tensor(rank() * stride))

    def forward(self, x):
        return Sum.apply(x.narrow(1, self.first, len(self.weight)) @ self.weight)


def test_a_constant_buffer_may_be_each_ranks_own():
    assert_equal(report := rankwise.verify(split(partial(Columns, 6)), 2))
    assert "differs between the ranks" in report.unchecked["first"]
    assert root_of(rankwise.verify(split(partial(Columns, 5)), 2)).step == 1


class Owned(optim.Optimizer):
    """As distributed Muon: all ranks allocate a momentum, and only the weight's owner uses it."""

    def __init__(self, weights, forgets=False):
        super().__init__(weights, {})
        self.forgets = forgets

    @torch.no_grad()
    def step(self):
        for index, weight in enumerate(self.param_groups[0]["params"]):
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            if index % world() == rank():
                weight -= momentum.lerp_(weight.grad, 0.1)
                momentum *= not (self.forgets and rank())
            dist.broadcast(weight, index % world())


@pytest.mark.parametrize("steps", [1, (2, 3)], ids=str)
def test_optimizer_state_that_only_the_owner_uses(steps):
    assert_equal(report := rankwise.verify(partial(train, optimizer=Owned), 2, steps=steps))
    assert "0.weight.momentum" in report.unchecked["idle optimizer state on rank 1"]
    forgetful = partial(train, optimizer=partial(Owned, forgets=True))
    assert root_of(rankwise.verify(forgetful, 2, steps=steps)).name == "0.bias.momentum"


class Gated(nn.Module):
    """Its gain lies nearest to a fused matrix, and is cut as the other one is."""

    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(mine(torch.randn(2, 24, 12), 1).flatten(0, 1) / 4)
        self.gain = nn.Parameter(mine(torch.ones(24)).clone())
        self.down = nn.Parameter(mine(torch.randn(5, 24), 1) / 4)

    def forward(self, x):
        value, gate = (x @ self.up.T).chunk(2, 1)
        return Sum.apply((value * gate.tanh() * self.gain) @ self.down.T)


def test_a_recorded_constant_is_cut_as_its_gradient_shows():
    def batch(step):
        return torch.linspace(-step, 9, 96).sin().view(8, 12), torch.arange(8) % 5

    assert_equal(diff_runs(partial(split(Gated), batch=batch), 2))


def test_peers_with_fewer_rows_than_the_reference_are_listed():
    def halved(step):
        generator = torch.Generator().manual_seed(step)
        rows = 8 // world()
        inputs = torch.randn(rows, 12, generator=generator)
        return inputs, torch.randint(5, (rows,), generator=generator)

    what = "whether the ranks are meant to have the same rows"
    assert what in rankwise.verify(partial(split(Gated), batch=halved), 2).unchecked
    assert what not in rankwise.verify(split(Gated), 2).unchecked


class BiasOnFirst(nn.Linear):
    def forward(self, x):
        bias = self.bias if rank() == 0 else None
        return Sum.apply(nn.functional.linear(mine(x, 1), self.weight, bias))


@pytest.mark.slow
@pytest.mark.parametrize("judge", [rankwise.verify, diff_runs])
def test_only_the_first_rank_may_add_a_row_parallel_bias(judge):
    def build():
        layer = BiasOnFirst(12, 5)
        layer.weight = nn.Parameter(mine(layer.weight.detach(), 1).clone())
        return layer

    x = torch.randn(8, 12, generator=torch.Generator().manual_seed(0))
    batch = x, torch.arange(8) % 5
    report = judge(lambda: train(build, lambda step: batch, wrap=lambda model: model), 2)
    assert_equal(report)
    assert "bias on rank 1" in str(report)
