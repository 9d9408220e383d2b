"""Rows or ranks that have one input may still do different work."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from loops import assert_equal, assert_inconclusive, mine, mlp, rank, root_of, train, world
from torch import nn

import rankwise


def seeded(seed):
    return torch.Generator().manual_seed(seed)


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.body = nn.Embedding(3, 12), mlp(nn.Dropout(0.2))

    def forward(self, users, items):
        return self.body(self.users(users) + items)


def ratings(items, step):
    users, labels = torch.randint(3, (2, 16), generator=seeded(step))
    features = items * torch.randn(16, 12, generator=seeded(step))
    return [tensor[rank() :: world()] for tensor in (users, features, labels)]


def rate(model, batch, factor=1):
    return F.cross_entropy(model(*batch[:2]), batch[2]) * factor


def test_rows_are_told_apart_by_all_their_inputs():
    run = partial(train, Recommender, partial(ratings, 1))
    assert_equal(rankwise.verify(partial(run, rate), 2))
    assert root_of(rankwise.verify(partial(run, lambda *a: rate(*a, world())), 2)).factor == 2


def test_rows_that_only_their_labels_tell_apart_are_inconclusive():
    report = rankwise.verify(partial(train, Recommender, partial(ratings, 0), rate), 2)
    assert_inconclusive(report, "the same inputs")


@pytest.mark.parametrize("is_split", [True, False])
def test_each_rank_may_take_the_loss_on_its_own_nodes_of_one_graph(is_split):
    features = torch.randn(24, 12, generator=seeded(0))
    labels = torch.randint(5, (24,), generator=seeded(0))

    def nodes(step):
        chosen = torch.randperm(24, generator=seeded(step))[:16]
        return mine(chosen) if is_split else chosen

    def loss(model, nodes):
        return F.cross_entropy(model(features)[nodes], labels[nodes])

    report = rankwise.verify(partial(train, batch=nodes, loss=loss), 2)
    if is_split:
        assert_equal(report)
    else:
        assert root_of(report).mistake == "duplicated_data"


def test_each_rank_may_compute_one_term_of_the_loss():
    def loss(model, x):
        output = model(x)
        return sum([output.sin().mean(), output.square().mean()][rank() :: world()]) * world()

    run = partial(train, batch=lambda step: torch.randn(8, 12, generator=seeded(step)), loss=loss)
    assert_equal(rankwise.verify(run, 2))


def test_a_model_with_dropout_may_cut_its_own_part_of_the_sequence():
    class Cutting(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = mlp(nn.Dropout(0.1))

        def forward(self, x):
            return self.body(mine(x, 1))

    def batch(step):
        return torch.randn(4, 6, 12, generator=seeded(step))

    run = partial(train, Cutting, batch, lambda model, x: model(x).square().mean())
    assert_equal(rankwise.verify(run, 2))


def test_ranks_that_only_share_a_statistic_must_not_have_the_same_rows():
    class Centring(nn.Module):
        def forward(self, x):
            torch.distributed.all_reduce(mean := x.detach().mean(0) / world())
            return x - mean

    def batch(step):
        return torch.randn(8, 12, generator=seeded(step)), torch.arange(8) % 5

    report = rankwise.verify(partial(train, lambda: mlp(Centring()), batch), 2)
    assert root_of(report).mistake == "duplicated_data"
