"""An alarm stands only if the reference does not care in which order the ranks' rows are joined."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from loops import (
    assert_equal,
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
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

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


def padded(rows, side, target):
    """Each batch is as long as its longest row, as a collator makes it."""
    data = [torch.randn(2 + row % 7, 12) for row in range(96)]

    def collate(examples):
        x = pad_sequence(examples, batch_first=True, padding_side=side)
        mask = x.any(-1)
        return {"x": x, "attention_mask": mask.long(), "y": x[..., 0].where(mask, target)}

    sampler = DistributedSampler(data)
    batches = iter(DataLoader(data, rows(), sampler=sampler, collate_fn=collate))
    return lambda step: next(batches)


def at_the_last_token(model, batch):
    return (model(batch["x"])[:, -1, 0] - batch["y"][:, -1]).square().mean()


def where_there_is_a_target(model, batch):
    errors = (model(batch["x"])[..., 0] - batch["y"]).square()
    return (errors * (batch["y"] != -100)).sum(1).mean()


@pytest.mark.parametrize(
    ("side", "loss"), [("left", at_the_last_token), ("right", where_there_is_a_target)]
)
def test_padding_that_the_program_reads_is_no_alarm(side, loss):
    def program(rows):
        train(batch=padded(rows, side, -100), loss=loss)

    assert_inconclusive(rankwise.verify(partial(program, lambda: 2), 2), "padd")
    assert_equal(rankwise.verify(partial(program, lambda: 4 // world()), 2))
