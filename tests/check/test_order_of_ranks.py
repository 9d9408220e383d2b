"""An alarm stands only if the reference does not care in which order the ranks' rows are joined."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from loops import (
    assert_inconclusive,
    classify,
    mine,
    mlp,
    own_batch,
    root_of,
    train,
    world,
)
from torch import nn

import rankwise

pytestmark = pytest.mark.slow


def test_labels_that_stay_in_python_are_no_alarm():
    def loss(model, batch):
        rows = zip(model(batch[0]), batch[1], strict=True)
        return -torch.stack([row.log_softmax(0)[label] for row, label in rows]).mean()

    def program():
        x, labels = torch.randn(96, 12), [row * row % 5 for row in range(96)]
        shard = mine(torch.arange(96)).tolist()

        def batch(step):
            rows = shard[(step - 1) * 16 // world() : step * 16 // world()]
            return x[rows], [labels[row] for row in rows]

        train(batch=batch, loss=loss)

    assert_inconclusive(rankwise.verify(program, 2), "joined in another order")


def test_rows_that_weigh_by_their_place_are_no_alarm():
    def loss(model, batch):
        each = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
        return (each * torch.linspace(0.5, 1.5, len(each))).mean()

    report = rankwise.verify(partial(train, loss=loss), 2)
    assert_inconclusive(report, "by their place in the batch")


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_order_excuses_no_fault_under_dropout(ranks):
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.1 * world())

    program = partial(train, lambda: mlp(nn.Dropout(0.3)), own_batch, loss)
    assert root_of(rankwise.verify(program, ranks)).step == 1


def test_ranks_may_deal_out_the_dropout_samples_of_one_batch():
    def program(samples):
        x, y = torch.randn(4, 8, 12), torch.randint(5, (4, 8))

        def loss(model, batch):
            return sum(classify(model, batch) for _ in range(samples())) / samples()

        train(lambda: mlp(nn.Dropout(0.3)), lambda step: (x[step], y[step]), loss)

    assert rankwise.verify(partial(program, lambda: 2 // world()), 2).verdict != "diverged"
    assert root_of(rankwise.verify(partial(program, lambda: 1), 2)).mistake == "duplicated_data"
