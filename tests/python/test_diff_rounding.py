"""`rankwise diff` where rounding hides a tensor's change, or is all of it."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from free_runs import diff_runs
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from zoo.model import my_share


def train_scorer(kind):
    """The last bias cancels under the softmax. Only a parallel run's does not cancel exactly."""
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    average = copy.deepcopy(model).requires_grad_(False)
    wrapped, optimizer = DistributedDataParallel(model), kind(model.parameters(), 1e-3)
    for _ in range(3):
        scores = wrapped(my_share(torch.randn(8, 4, 8)))[..., 0]
        F.cross_entropy(scores, my_share(torch.randint(4, (8,)))).backward()
        model[2].bias.grad.fill_(1e-9 * (dist.get_world_size() > 1))
        optimizer.step()
        optimizer.zero_grad()
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.lerp_(fast.detach().to(slow.dtype), 0.1)


@pytest.mark.parametrize("kind", [optim.AdamW, optim.RMSprop])
def test_what_follows_from_a_gradient_of_rounding_is_listed(kind):
    report = diff_runs(partial(train_scorer, kind), 2)
    assert report, report
    assert "zero but for rounding" in report.unchecked["Sequential.2.bias"]


class Descent(optim.Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.sub_(weight.grad, alpha=self.defaults["lr"])


def test_an_update_in_bf16_whose_rate_cannot_be_compared_is_listed():
    def train():
        model, world = nn.Linear(64, 64, False).bfloat16(), dist.get_world_size()
        wrapped = DistributedDataParallel(model)
        optimizer = (Descent if world > 1 else optim.SGD)(model.parameters(), 0.05 * world)
        wrapped(my_share(torch.randn(16, 64)).bfloat16()).square().mean().backward()
        optimizer.step()

    assert "the update of weight" in diff_runs(train, 2).unchecked
