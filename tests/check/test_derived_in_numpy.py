"""Tensors for the loss that NumPy or Python makes within a step."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from loops import (
    assert_equal,
    assert_inconclusive,
    gathered,
    loaded,
    mine,
    own_batch,
    rank,
    root_of,
    train,
    world,
)

import rankwise

pytestmark = pytest.mark.slow


def weighted_by(weights, batches=loaded):
    def loss(model, batch):
        each = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
        return (each * weights(each.detach(), batch[1])).mean()

    return lambda: train(batch=batches(), loss=loss)


LOCAL = {
    "mining": lambda each, y: torch.from_numpy(each.numpy() > np.median(each.numpy())).float(),
    "counts": lambda each, y: torch.tensor(len(y) / np.bincount(y.numpy())[y.numpy()]).float(),
    "list": lambda each, y: torch.tensor([it / max(each.tolist()) for it in each.tolist()]),
}


@pytest.mark.parametrize("weights", LOCAL.values(), ids=LOCAL)
def test_weights_from_a_ranks_own_rows_are_found(weights):
    assert root_of(rankwise.verify(weighted_by(weights), 2)).mistake


def test_each_rank_must_take_its_own_part_of_gathered_weights():
    def weights(part, each, y):
        every = gathered(each).numpy()
        return torch.from_numpy(np.split(every / every.mean(), world())[part()])

    assert_equal(rankwise.verify(weighted_by(partial(weights, rank)), 2))
    assert root_of(rankwise.verify(weighted_by(partial(weights, lambda: 0)), 2)).step == 1


def test_a_draw_for_the_log_hides_nothing():
    def weights(each, y):
        values = each.numpy()
        random.Random(0).randrange(100)
        return torch.from_numpy(values / values.max())

    assert not rankwise.verify(weighted_by(weights), 2)
    assert root_of(rankwise.verify(weighted_by(weights, lambda: own_batch), 2)).step == 1


def test_weights_that_numpy_draws_for_the_labels_are_data():
    def weights(each, y):
        return torch.from_numpy(np.random.default_rng(rank()).gamma(1.0 + y.numpy())).float()

    assert_equal(rankwise.verify(weighted_by(weights, lambda: own_batch), 2))
    assert rankwise.verify(weighted_by(weights), 2).verdict != "diverged"


def test_weights_may_be_divided_by_the_length_of_the_batch():
    def loss(model, batch):
        x, y = batch
        weights = torch.from_numpy((1 + y.numpy()) / len(y)).float()
        return F.cross_entropy(model(x), y, reduction="none") @ weights

    assert_equal(rankwise.verify(partial(train, loss=loss), 2))


@pytest.mark.parametrize("rows", [lambda: 8, lambda: 16 // world()], ids=["own", "shared"])
def test_labels_that_are_read_after_a_metric_was_logged_are_data(rows):
    def program(scale):
        x, labels = torch.randn(128, 12), [row * row % 5 for row in range(128)]
        shard = mine(torch.arange(128)).tolist()

        def loss(model, chosen):
            scores = model(x[chosen])
            scores.argmax(1).tolist()
            return scale() * F.cross_entropy(scores, torch.tensor([labels[at] for at in chosen]))

        train(batch=lambda step: shard[step * rows() :][: rows()], loss=loss)

    report = rankwise.verify(partial(program, lambda: 1), 2)
    assert_equal(report)
    assert "what NumPy or Python computes within a step" in report.unchecked
    assert root_of(rankwise.verify(partial(program, world), 2)).factor == 2


def prepared_by(prepare):
    def run():
        load = loaded()

        def batch(step):
            x, y = load(step)
            return torch.from_numpy(prepare(x.numpy())), y

        np.random.seed(rank())
        train(batch=batch)

    return rankwise.verify(run, 2)


@pytest.mark.parametrize(
    "prepare", [lambda x: (x - x.mean(0)) / x.std(0), lambda x: np.roll(x, 1, 1) * (1 + rank())]
)
def test_an_input_that_is_made_otherwise_of_the_same_examples(prepare):
    assert_inconclusive(prepared_by(prepare), "makes other values of them")


@pytest.mark.parametrize(
    "prepare", [np.tanh, lambda x: x + np.random.randn(*x.shape).astype(np.float32)]
)
def test_an_input_that_is_made_row_by_row_or_with_noise(prepare):
    assert_equal(prepared_by(prepare))
