"""Weights and indices for the loss, which the reference must compute by itself."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from loops import assert_equal, gathered, loaded, own_batch, rank, root_of, train, world
from torch.distributed.nn.functional import all_gather

import rankwise

pytestmark = pytest.mark.slow


def total(count):
    dist.all_reduce(count)
    return count


def clear_a_column(model, batch, ranks):
    weights = batch[0][:, :5].abs()
    weights = weights * ranks / total(weights.sum())
    weights[:, 0] = 0
    return (model(batch[0]).square() * weights).sum()


def divide_in_place(model, batch, ranks):
    weights = batch[0][:, :5].abs()
    weights /= total(weights.sum()) / ranks
    return (model(batch[0]).square() * weights).sum()


def balance_classes(model, batch, ranks):
    is_rare = batch[1] < 2
    share = total(is_rare.float().mean()) / ranks
    weights = torch.ones(len(is_rare))
    weights[is_rare], weights[~is_rare] = 1 - share, share
    return (F.cross_entropy(model(batch[0]), batch[1], reduction="none") * weights).mean()


def shift_by_lot(model, batch, ranks):
    own = F.normalize(model(batch[0]))
    others = torch.cat(all_gather(own))
    rows = torch.arange(len(own)) + rank() % ranks * len(own)
    partners = (rows + torch.randint(1, len(others), (len(own),))) % len(others)
    return F.softplus((own * others[partners]).sum(1)).mean()


def mask_oneself(model, batch, ranks):
    own = F.normalize(model(batch[0]))
    scores = own @ torch.cat(all_gather(own)).T
    is_other = 1 - torch.eye(scores.shape[1]).split(len(own))[rank() % ranks]
    return (scores * ((batch[1][:, None] == gathered(batch[1])) * is_other)).mean()


LOSSES = [clear_a_column, divide_in_place, balance_classes, shift_by_lot, mask_oneself]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("batches", [lambda: own_batch, loaded], ids=["drawn", "loaded"])
def test_they_must_allow_for_the_other_ranks(loss, batches):
    def run(ranks):
        train(batch=batches(), loss=partial(loss, ranks=ranks or world()))

    assert_equal(rankwise.verify(partial(run, None), 2))
    assert root_of(rankwise.verify(partial(run, 1), 2)).kind == "gradient"


def test_what_is_taken_as_given_after_the_batch_is_listed():
    def loss(model, batch):
        weights = batch[0][:, :5].abs()
        weights[rank(), :2] = 0
        return (model(batch[0]).square() * weights).mean()

    report = rankwise.verify(lambda: train(loss=loss), 2)
    assert_equal(report)
    assert "what is computed from the batch or its draws, up to" in str(report)
