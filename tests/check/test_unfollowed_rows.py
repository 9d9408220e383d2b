"""What belongs to a row, and reaches the pass in a form that cannot be followed."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from loops import (
    assert_equal,
    assert_inconclusive,
    classify,
    mlp,
    rank,
    root_of,
    shared_batch,
    train,
    world,
)
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import rankwise

pytestmark = pytest.mark.slow


def sampled():
    generator = torch.Generator().manual_seed(1)
    data = TensorDataset(
        torch.randn(64, 12, generator=generator), torch.randint(5, (64,), generator=generator)
    )
    batches = iter(DataLoader(data, 16 // world(), sampler=DistributedSampler(data)))
    return lambda step: next(batches)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(mlp(nn.Dropout(0.1)) for _ in range(4))

    def forward(self, x):
        output, chosen = torch.zeros(len(x), 5), x[:, :4].argmax(1)
        for number, expert in enumerate(self.experts):
            rows = torch.where(chosen == number)[0]
            output = output.index_add(0, rows, expert(x[rows]))
        return output


def test_an_experts_dropout_on_interleaved_rows_is_no_alarm():
    report = rankwise.verify(lambda: train(Experts, sampled()), 2)
    assert_inconclusive(report, "joined by their shapes alone")


def test_an_experts_dropout_hides_no_factor():
    assert_equal(rankwise.verify(partial(train, Experts), 2))
    summed = partial(train, Experts, loss=lambda *a: world() * classify(*a))
    assert root_of(rankwise.verify(summed, 2)).cause == "scaled"


NEGATIVES = {
    "numpy": lambda rows: np.random.randint(5, size=rows),
    "python": lambda rows: [random.randrange(5) for _ in range(rows)],
    "item": lambda rows: [torch.randint(5, (1,)).item() for _ in range(rows)],
}


@pytest.mark.parametrize("draw", NEGATIVES.values(), ids=NEGATIVES)
def test_negatives_that_are_no_tensor_are_no_alarm(draw):
    def batch(step):
        random.seed(step + rank())
        np.random.seed(step + rank())
        x, y = shared_batch(step)
        return x, y, draw(len(x))

    def loss(model, batch):
        x, y, negatives = batch
        scores, rows = model(x), torch.arange(len(x))
        return (scores[rows, negatives] - scores[rows, y]).sigmoid().mean()

    report = rankwise.verify(partial(train, batch=batch, loss=loss), 2)
    assert_inconclusive(report, "has a value for each row")


def test_a_range_of_rows_excuses_nothing():
    def loss(model, batch):
        return -world() * model(batch[0]).log_softmax(1)[np.arange(len(batch[1])), batch[1]].mean()

    assert root_of(rankwise.verify(partial(train, loss=loss), 2)).cause == "scaled"


def test_a_window_that_is_drawn_for_each_row_in_the_loss_is_no_alarm():
    def loss(model, batch):
        random.seed(rank())
        rows = [row[(start := random.randrange(3)) : start + 2] for row in model(batch[0])]
        return torch.stack(rows).square().mean()

    report = rankwise.verify(partial(train, batch=shared_batch, loss=loss), 2)
    assert_inconclusive(report, "the random number drawn at")


def test_a_number_that_is_drawn_before_the_last_step_is_doubted_in_it():
    def batch(step):
        x, y = shared_batch(step)
        return x, y, 1 if step < 3 else random.random()

    def loss(model, batch):
        return classify(model, batch) * batch[2]

    def program():
        random.seed(rank())
        train(batch=batch, loss=loss)

    assert_inconclusive(rankwise.verify(program, 2), "the random number drawn at")


@pytest.mark.parametrize("is_encoded", [False, True])
def test_a_weight_may_start_from_the_rows_of_a_gathered_batch(is_encoded):
    @torch.no_grad()
    def build():
        rows = sampled()(0)[0]
        rows = nn.Linear(12, 12)(rows) if is_encoded else rows
        parts = [torch.empty_like(rows) for _ in range(world())]
        dist.all_gather(parts, rows)
        model = nn.Linear(12, 16 if is_encoded else 24)
        model.weight[:16].copy_(torch.cat(parts))
        return model

    assert rankwise.verify(lambda: train(build, sampled()), 2).verdict != "diverged"
