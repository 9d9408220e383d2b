"""Buffers and weights in layers that a rank numbers anew, or holds and never runs."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from free_runs import diff_runs
from torch import nn

pytestmark = pytest.mark.slow


def own_part(layers):
    count = len(layers) // dist.get_world_size()
    return layers[count * dist.get_rank() :][:count]


def normed():
    return nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh())


class Heads(nn.Module):
    def __init__(self, keeps_all):
        super().__init__()
        heads = [normed() for _ in range(4)]
        self.own = own_part(heads)
        self.heads = nn.ModuleList(heads if keeps_all else self.own)
        self.shift = nn.Parameter(torch.randn(8))
        self.register_buffer("steps", torch.zeros(2))

    def forward(self, x):
        return sum(head(x * self.shift).square().sum() for head in self.own)


def train(keeps_all, counts=lambda: 1, momentum=lambda: 0.1):
    model = Heads(keeps_all)
    model.own[-1][1].momentum = momentum()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for x in torch.randn(2, 16, 8):
        model(x).backward()
        dist.all_reduce(model.shift.grad)
        optimizer.step()
        optimizer.zero_grad()
        model.steps += counts() * torch.tensor([1, -1])


def test_idle_copies_are_listed_and_not_compared():
    report = diff_runs(partial(train, True), 2)
    assert report, report
    assert "heads.0.1.running_mean on rank 1" in report.unchecked
    assert "neither uses nor updates" in str(report)


def test_the_buffers_of_layers_that_are_numbered_anew_are_compared():
    report = diff_runs(partial(train, False), 2)
    assert report, report
    assert not report.unchecked
    faster = partial(train, False, momentum=lambda: 0.1 + 0.1 * dist.get_rank())
    assert diff_runs(faster, 2).findings[0].name.startswith("heads.3.1.running_")


def test_such_a_rank_must_agree_on_the_buffers_that_all_share():
    report = diff_runs(partial(train, False, lambda: 1 + dist.get_rank()), 2)
    assert report.findings[0].name == "steps"


def test_a_parameter_outside_the_models_is_listed():
    def program():
        model, centre = nn.Linear(8, 3), nn.Parameter(torch.zeros(3))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        (model(torch.ones(2, 8)) - centre).square().mean().backward()
        optimizer.step()

    assert "a parameter of shape [3]" in diff_runs(program, 2).unchecked
