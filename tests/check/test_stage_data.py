"""Stages of a pipeline that each make the batch, to take their part of it."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from loops import assert_equal, assert_inconclusive, is_parallel, rank
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import rankwise

pytestmark = pytest.mark.slow


def indexed(rows, labels, lots):
    for indices in torch.randperm(len(rows), generator=lots).split(8):
        yield rows[indices], labels[indices]


def loaded(rows, labels, lots):
    return DataLoader(TensorDataset(rows, labels), 8, shuffle=True, generator=lots)


def broadcast(rows, labels, lots):
    for batch in indexed(rows, labels, lots):
        for tensor in batch:
            dist.broadcast(tensor, 0)
        yield batch


def train(batches, seed):
    rows = torch.randn(32, 6)
    model = nn.ModuleDict({"first": nn.Linear(6, 12), "last": nn.Linear(12, 4)})
    if is_parallel():
        del model["first" if rank() else "last"]
    optimizer = torch.optim.AdamW(model.parameters())
    for x, y in batches(rows, rows[:, :4].argmax(1), torch.Generator().manual_seed(seed())):
        if not is_parallel():
            F.cross_entropy(model["last"](model["first"](x)), y).backward()
        elif rank() == 0:
            hidden = model["first"](x)
            dist.send(hidden.detach(), 1)
            dist.recv(gradient := torch.empty(8, 12), 1)
            hidden.backward(gradient)
        else:
            dist.recv(hidden := torch.empty(8, 12), 0)
            F.cross_entropy(model["last"](hidden.requires_grad_()), y).backward()
            dist.send(hidden.grad, 0)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("batches", [indexed, loaded])
def test_stages_must_choose_the_same_examples(batches):
    assert_equal(rankwise.verify(partial(train, batches, lambda: 0), 2))
    assert_inconclusive(rankwise.verify(partial(train, batches, rank), 2), "other examples")


def test_a_stage_may_overwrite_its_batch_with_the_first_stages():
    assert_equal(rankwise.verify(partial(train, broadcast, rank), 2))
