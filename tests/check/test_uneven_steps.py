"""Loops in which the data decides how many batches go into a step."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from loops import assert_equal, assert_inconclusive, mlp, world
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import rankwise

pytestmark = pytest.mark.slow


def on_a_budget(rows):
    """The first 32 rows fill a step exactly, and later steps end at other rows in each run."""
    index = torch.arange(256)
    labels = torch.where((index < 32) | (index % 4 != 0), index % 5, -100)
    data = TensorDataset(torch.randn(256, 12), labels)
    model = DistributedDataParallel(mlp())
    optimizer, counted = torch.optim.SGD(model.parameters(), 0.1), 0
    for x, y in DataLoader(data, rows(), sampler=DistributedSampler(data, shuffle=False)):
        (F.cross_entropy(model(x), y, reduction="sum") * world() / 32).backward()
        dist.all_reduce(count := (y >= 0).sum())
        if (counted := counted + count) >= 26:
            optimizer.step()
            optimizer.zero_grad()
            counted = 0


def test_a_step_may_end_at_a_count_of_tokens():
    assert_equal(rankwise.verify(partial(on_a_budget, lambda: 16 // world()), 2))
    report = rankwise.verify(partial(on_a_budget, lambda: 8), 2)
    assert_inconclusive(report, "other numbers of batches")
