"""Shards whose first values fit in several places of the whole weight."""

from functools import partial

import pytest
import torch
from free_runs import diff_runs
from loops import assert_equal, mine, rank, root_of, train
from peers import Sum
from torch import nn

import rankwise

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("compare", [rankwise.verify, diff_runs])]


def same_batch(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(8, 12, generator=generator), torch.randint(5, (8,), generator=generator)


def shard(whole, dim=0, blocks=1):
    return nn.Parameter(torch.cat([mine(block, dim) for block in whole.chunk(blocks, dim)], dim))


class Gates(nn.Module):
    def __init__(self, blocks, spread):
        super().__init__()
        bias = torch.randn(16 * blocks) * spread
        bias[16:32] = 1
        self.bias = shard(bias, blocks=blocks)
        self.weight = shard(torch.randn(16 * blocks, 12) / 4, blocks=blocks)
        self.down = shard(torch.randn(5, 16) / 4, 1)
        self.blocks = blocks

    def forward(self, x):
        first, *others = (x @ self.weight.T + self.bias).chunk(self.blocks, 1)
        return Sum.apply((first * sum(others).tanh()) @ self.down.T)


class NewChannels(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = shard(torch.randn(5, 12) * (torch.arange(12) < 6), 1)

    def forward(self, x):
        return Sum.apply(mine(x, 1) @ self.weight.T)


class CopiedUnits(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = shard(torch.randn(8, 12).repeat(2, 1) / 4)
        self.down = shard(torch.randn(5, 16) * (torch.arange(16) < 8), 1)

    def forward(self, x):
        return Sum.apply((x @ self.up.T).tanh() @ self.down.T)


MODELS = {
    "drawn bias": partial(Gates, 4, 0.1),
    "zero bias": partial(Gates, 4, 0),
    "five blocks": partial(Gates, 5, 0),
    "new channels": NewChannels,
    "copied units": CopiedUnits,
}


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_they_are_placed_and_judged(compare, build):
    def program(factor):
        def before_step(model, optimizer, step):
            next(model.parameters()).grad *= factor if rank() == 1 else 1

        train(build, same_batch, wrap=lambda model: model, before_step=before_step)

    assert_equal(compare(partial(program, 1), 2))
    assert root_of(compare(partial(program, 1.01), 2)).kind == "gradient"
