"""A loss that is divided by a batch size which the reference does not take from the run's rows."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from loops import assert_equal, assert_inconclusive, mine, mlp, root_of, world
from torch.utils.data import DataLoader, TensorDataset

import rankwise

pytestmark = pytest.mark.slow


def summed(model, x, y):
    return F.cross_entropy(model(x), y, reduction="sum")


def sliced(x, y):
    return [(x[at : at + 2], y[at : at + 2]) for at in range(0, len(x), 2)]


def split(x, y):
    return list(zip(x.split(2), y.split(2), strict=True))


def by_the_whole_batch(model, x, y, cut=sliced):
    return [summed(model, *part) / len(x) for part in cut(x, y)]


def by_an_inner_loader(model, x, y):
    return by_the_whole_batch(model, x, y, lambda x, y: DataLoader(TensorDataset(x, y), 2))


def by_shares(model, x, y):
    return [F.cross_entropy(model(a), b) * (len(a) / len(x)) for a, b in sliced(x, y)]


def by_a_count_of_the_whole_batch(model, x, y):
    count = (y >= 0).sum()
    dist.all_reduce(count)
    return [summed(model, *part) * world() / count for part in sliced(x, y)]


def by_a_configured_size(model, x, y):
    return [F.cross_entropy(model(x), y, reduction="none").sum() / 4]


def by_a_configured_count_of_microbatches(model, x, y):
    return [F.cross_entropy(model(a), b) / 2 for a, b in split(x, y)]


def by_the_split_batch(model, x, y):
    return by_the_whole_batch(model, x, y, split)


def by_columns_and_rows(model, x, y):
    return [model(x).square().sum() / 16 / len(x)]


def beside_a_penalty(model, x, y):
    return [F.cross_entropy(model(x), y) + sum(p.square().sum() for p in model.parameters()) / 64]


def train(losses, averages=True):
    model = mlp()
    xs, ys = torch.randn(64, 12), torch.randint(5, (64,))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        rows = mine(torch.randint(64, (4 * world(),)))
        for loss in losses(model, xs[rows], ys[rows]):
            loss.backward()
        for weight in model.parameters():
            dist.all_reduce(weight.grad)
            weight.grad /= world() if averages else 1
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("losses", "averages"),
    [
        (by_the_whole_batch, True),
        (by_the_whole_batch, False),
        (by_an_inner_loader, False),
        (by_shares, False),
        (by_a_count_of_the_whole_batch, True),
        (by_a_configured_size, True),
        (by_a_configured_count_of_microbatches, False),
    ],
)
def test_a_divisor_that_is_not_followed_gives_no_verdict(losses, averages):
    report = rankwise.verify(partial(train, losses, averages), ranks=2)
    assert_inconclusive(report, "test_loss_divisors.py", "a sum over the ranks cannot be told")


@pytest.mark.parametrize("losses", [by_the_split_batch, by_columns_and_rows, beside_a_penalty])
def test_a_divisor_that_grows_with_the_rows_is_checked(losses):
    assert_equal(rankwise.verify(partial(train, losses), ranks=2))


def test_gradients_that_are_summed_over_the_ranks_are_found():
    finding = root_of(rankwise.verify(partial(train, by_the_split_batch, False), ranks=2))
    assert (finding.cause, finding.factor) == ("scaled", 2)
