"""Passes that have more rows than their batch: views, negatives, or real rows beside fake ones."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from loops import (
    assert_equal,
    assert_inconclusive,
    gathered,
    loaded,
    mine,
    mlp,
    own_batch,
    rank,
    root_of,
    train,
    world,
)
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import rankwise

pytestmark = pytest.mark.slow


def indexed():
    x, y = torch.randn(64, 12), torch.randint(5, (64,))
    return lambda step: (x[rows := mine(torch.randperm(64))[:8]], y[rows])


def drawn():
    return own_batch


def noisy(x):
    return x + 0.1 * torch.randn_like(x)


def end_to_end(model, x, y):
    z = model(torch.cat([noisy(x), noisy(x)]))
    return F.cross_entropy(z, y.repeat(2)) + F.mse_loss(*z.chunk(2))


def side_by_side(model, x, y):
    z = model(torch.stack([noisy(x), noisy(x)], 1).flatten(0, 1))
    return F.cross_entropy(z, y.repeat_interleave(2)) + F.mse_loss(z[::2], z[1::2])


@pytest.mark.parametrize("batches", [loaded, indexed, drawn])
@pytest.mark.parametrize("views", [end_to_end, side_by_side])
def test_noisy_views_in_one_pass(views, batches):
    def run(scale):
        train(batch=batches(), loss=lambda model, batch: scale() * views(model, *batch))

    assert_equal(rankwise.verify(partial(run, lambda: 1), 2))
    assert root_of(rankwise.verify(partial(run, world), 2)).factor == 2


def test_labelled_and_unlabelled_rows_in_one_pass():
    def run():
        unlabelled = loaded(32)

        def loss(model, batch):
            (x, y), (u, _) = batch, unlabelled(0)
            z = model(torch.cat([x, noisy(u), noisy(u)]))
            return F.cross_entropy(z[: len(x)], y) + F.mse_loss(*z[len(x) :].chunk(2))

        train(batch=loaded(), loss=loss)

    assert_equal(rankwise.verify(run, 2))


def test_noise_that_is_one_for_all_of_a_ranks_rows():
    def loss(model, batch):
        return F.cross_entropy(model(batch[0] + torch.randn(12)), batch[1])

    assert_equal(rankwise.verify(lambda: train(batch=loaded(), loss=loss), 2))


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.item = mlp(), nn.Embedding(30, 5)

    def forward(self, x, items):
        return self.query(x) @ self.item(items).T


@pytest.mark.parametrize("batches", [loaded, indexed, drawn])
@pytest.mark.parametrize("negatives", [4, 5, 8, 16])
def test_negatives_that_all_rows_share(negatives, batches):
    def loss(model, batch):
        items = torch.randint(30, (negatives,))
        dist.broadcast(items, 0)
        return F.softplus(model(batch[0], items)).sum(1).mean()

    report = rankwise.verify(lambda: train(Scorer, batches(), loss), 2)
    assert_equal(report)


def with_negatives(repeat, model, batch):
    labels = torch.randint(5, (2 * len(batch[0]),))
    return F.cross_entropy(model(repeat(batch[0])), labels)


def with_noisy_labels(model, batch):
    x = batch[0]
    labels = torch.cat([torch.ones(len(x), 5), torch.zeros(len(x), 5)])
    labels += 0.05 * torch.rand(labels.shape)
    return F.binary_cross_entropy_with_logits(model(torch.cat([x, torch.randn_like(x)])), labels)


@pytest.mark.parametrize(
    "loss", [partial(with_negatives, lambda x: x.repeat(2, 1)), with_noisy_labels]
)
def test_one_draw_for_rows_that_lie_in_blocks(loss):
    report = rankwise.verify(lambda: train(batch=loaded(), loss=loss), 2)
    assert_inconclusive(report, "test_joined_rows.py", "in blocks")


def test_one_draw_for_rows_that_lie_by_example():
    loss = partial(with_negatives, lambda x: x.repeat_interleave(2, 0))
    assert_equal(rankwise.verify(lambda: train(batch=loaded(), loss=loss), 2))


@pytest.mark.parametrize(
    "sample",
    [
        lambda p: torch.multinomial(p, 4, replacement=True),
        lambda p: torch.multinomial(p.repeat_interleave(4, 0), 1).view(-1, 4),
        lambda p: torch.multinomial(torch.ones(5), 4 * len(p), replacement=True).view(-1, 4),
    ],
    ids=["with replacement", "from repeated rows", "from one table"],
)
def test_several_samples_for_each_row(sample):
    def run(scale):
        def loss(model, batch):
            with torch.no_grad():
                answers = sample(model(batch[0]).softmax(1))
            rewards = (answers == batch[1][:, None]).float() - 0.5
            return scale() * (model(batch[0]).log_softmax(1).gather(1, answers) * rewards).mean()

        train(batch=loaded(), loss=loss)

    assert_equal(rankwise.verify(partial(run, lambda: 1), 2))
    assert root_of(rankwise.verify(partial(run, world), 2)).factor == 2


def test_a_batch_that_is_augmented_row_by_row():
    def loss(model, batch):
        for row, at in zip(
            batch[0], np.random.default_rng(rank()).integers(9, size=16), strict=False
        ):
            row[at : at + 3] = 0
        return F.cross_entropy(model(batch[0]), batch[1])

    assert_equal(rankwise.verify(lambda: train(batch=loaded(), loss=loss), 2))


@pytest.mark.parametrize("offsets", [lambda rows: torch.rand(1), torch.rand])
def test_times_may_be_stratified_over_a_ranks_rows(offsets):
    def loss(model, batch, scale=1):
        x, rows = batch[0], len(batch[0])
        times = ((offsets(rows) + torch.arange(rows)) / rows)[:, None]
        return scale * (times * (model(x) - x[:, :5]) ** 2).mean()

    assert_equal(rankwise.verify(partial(train, loss=loss), 2))
    assert not rankwise.verify(partial(train, loss=lambda *a: loss(*a, scale=world())), 2)


@pytest.mark.parametrize("rows", [lambda: 8, lambda: 4 * world()])
def test_labels_may_be_looked_up_by_gathered_indices(rows):
    def program(join=gathered):
        x, y, order = torch.randn(64, 12), torch.randint(5, (64,)), torch.randperm(64)

        def loss(model, own):
            outputs = model(x[own])
            parts = [torch.empty_like(outputs) for _ in range(world())]
            dist.all_gather(parts, outputs.detach())
            parts[rank()] = outputs
            return world() * F.cross_entropy(torch.cat(parts), y[join(own)])

        train(batch=lambda step: order.split(rows())[step][rank() :: world()], loss=loss)

    assert_equal(rankwise.verify(program, 2))
    assert not rankwise.verify(partial(program, lambda own: gathered(own).roll(world() - 1)), 2)


def test_a_bank_may_be_written_at_the_indices_of_followed_rows():
    def program(join=gathered):
        x, y, bank = torch.randn(16, 12), torch.randint(5, (16,)), torch.zeros(16, 5)

        def batch(step):
            order = torch.randperm(16, generator=torch.Generator().manual_seed(step))
            return order[rank() :: world()]

        def loss(model, own):
            outputs = model(x[own])
            total = F.cross_entropy(outputs, y[own]) + F.mse_loss(outputs, bank[own])
            bank[join(own)] = join(outputs.detach())
            return total

        train(batch=batch, loss=loss)

    assert_equal(rankwise.verify(program, 2))
    assert not rankwise.verify(partial(program, lambda own: own), 2)


@pytest.mark.parametrize("steps", [1, 3])
def test_ranks_with_one_seed_may_draw_the_same_noise_for_a_teacher(steps):
    def program(divisor=world):
        student, teacher = nn.parallel.DistributedDataParallel(mlp()), mlp().requires_grad_(False)
        optimizer, center = torch.optim.AdamW(student.parameters()), torch.zeros(5)
        data = TensorDataset(torch.randn(64, 12))
        for (x,) in DataLoader(data, 8, sampler=DistributedSampler(data)):
            with torch.no_grad():
                targets = teacher(noisy(x))
                dist.all_reduce(mean := targets.mean(0))
            center = 0.9 * center + 0.1 * mean / divisor()
            F.mse_loss(student(noisy(x)), targets - center).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_equal(rankwise.verify(program, 2, steps=steps))
    assert root_of(rankwise.verify(partial(program, lambda: 1), 2, steps=steps)).kind == "gradient"
