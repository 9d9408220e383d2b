"""Random numbers that are drawn outside the model, and shaped into rows afterwards."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from loops import (
    assert_equal,
    assert_inconclusive,
    gathered,
    loaded,
    mine,
    rank,
    root_of,
    train,
    world,
)
from torch.distributed.nn.functional import all_gather
from torch.utils.data import DataLoader, TensorDataset

import rankwise

pytestmark = pytest.mark.slow


def with_negatives(draw, corpus=lambda: torch.arange(40) % 7 % 5):
    frequencies = torch.bincount(corpus()) ** 0.75

    def loss(model, batch):
        scores = model(batch[0])
        negatives = draw(frequencies, len(scores))
        return F.cross_entropy(scores, batch[1]) + scores.gather(1, negatives).sigmoid().mean()

    train(batch=loaded(), loss=loss)


def flat(frequencies, rows):
    return frequencies.multinomial(3 * rows, replacement=True).view(rows, 3)


def categorical(frequencies, rows):
    return torch.distributions.Categorical(frequencies).sample((rows, 3))


@pytest.mark.parametrize("draw", [flat, categorical])
def test_negatives_may_be_drawn_by_counted_frequencies(draw):
    assert_equal(rankwise.verify(partial(with_negatives, draw), 2))


def test_frequencies_that_each_rank_counts_in_its_shard_are_not_equal():
    def shard():
        return torch.arange(40) % (7 + rank()) % 5

    assert not rankwise.verify(partial(with_negatives, flat, shard), 2)


def test_a_draw_that_is_summed_up_before_it_is_used_is_no_alarm():
    def loss(model, batch):
        center = torch.randn(100, 5).mean(0)
        return (model(batch[0]) - center).square().mean()

    report = rankwise.verify(lambda: train(batch=loaded(), loss=loss), 2)
    assert_inconclusive(report, "the numbers drawn at", "test_drawn_rows.py")


def test_a_task_may_be_drawn_after_rows_whose_number_depends_on_the_world_size():
    def program():
        generator = torch.Generator().manual_seed(0)
        table = torch.randn(96, 12, generator=generator)

        def batch(step):
            rows = torch.randint(96, (world(), 8), generator=generator)[rank()]
            return table[rows], int(torch.randint(5, (), generator=generator))

        train(batch=batch, loss=lambda model, b: model(b[0])[:, b[1]].square().mean())

    assert_inconclusive(rankwise.verify(program, 2), "all ranks draw alike at")


def test_rows_and_a_task_may_be_drawn_on_one_line():
    def program():
        table = torch.randn(96, 12)
        lots = random.Random(rank())

        def batch(step):
            rows, task = lots.sample(range(96), 8), lots.randrange(5)
            return table[rows], task

        train(batch=batch, loss=lambda model, b: model(b[0])[:, b[1]].square().mean())

    assert_inconclusive(rankwise.verify(program, 2), "the random number drawn at")


def test_a_loss_on_gathered_rows_may_break_ties_by_their_order():
    def loss(model, batch):
        risks = torch.cat(all_gather(model(batch[0]).sum(1)))
        return risks[gathered(batch[1]).argsort(stable=True)].logcumsumexp(0).mean()

    report = rankwise.verify(lambda: train(batch=loaded(), loss=loss), 2)
    assert_inconclusive(report, "a row's place counts")


def reinforcing(cut, scale=lambda: 1):
    """All ranks load the global batch, and each samples for its own part."""
    data = TensorDataset(torch.randn(64, 12), torch.randint(5, (64,)))
    batches = iter(DataLoader(data, 16))

    def loss(model, batch):
        x, y = (cut(rows.repeat_interleave(3, 0)) for rows in batch)
        scores = model(x).log_softmax(1)
        actions = torch.multinomial(scores.detach().exp(), 1)
        rewards = -(actions[:, 0] - y).abs()
        return -scale() * (scores.gather(1, actions)[:, 0] * rewards).mean()

    train(batch=lambda step: next(batches), loss=loss)


def test_ranks_may_each_sample_for_their_part_of_one_batch():
    assert_equal(rankwise.verify(partial(reinforcing, mine), 2))
    assert root_of(rankwise.verify(partial(reinforcing, mine, world), 2)).cause == "scaled"


def test_that_part_may_be_every_other_row():
    report = rankwise.verify(partial(reinforcing, lambda rows: rows[rank() :: world()]), 2)
    assert_inconclusive(report, "Deal each rank a run of rows")


def against_negatives(bound, model, batch):
    outputs = model(batch[0])
    everyones = torch.cat(all_gather(outputs))
    negatives = everyones[torch.randint(bound(outputs, everyones), (len(outputs), 3))]
    return (outputs[:, None] * negatives).sum(-1).exp().mean()


def with_partners(bound, model, batch):
    x, everyones = batch[0], gathered(batch[0])
    return model(x + everyones[torch.randint(bound(x, everyones), (len(x),))]).square().mean()


@pytest.mark.parametrize("loss", [against_negatives, with_partners])
def test_rows_must_be_drawn_among_all_that_were_gathered(loss):
    def run(bound):
        train(batch=loaded(8 * world()), loss=partial(loss, bound), steps=4)

    assert_equal(rankwise.verify(partial(run, lambda own, everyones: len(everyones)), 2))
    report = rankwise.verify(partial(run, lambda own, everyones: len(own)), 2)
    assert_inconclusive(report, "Take the bounds from the whole")


def test_a_position_must_be_drawn_from_the_whole_sequence():
    shared = torch.Generator()

    def loss(model, batch):
        tokens = mine(batch[0], 1)
        positions = mine(torch.arange(batch[0].shape[1]))
        cut = torch.randint(1, tokens.shape[1], (len(tokens), 1), generator=shared)
        return model(tokens.masked_fill(positions < cut, 0)).square().mean()

    def run():
        batches = iter(DataLoader(TensorDataset(torch.randint(20, (16, 16))), 4))
        train(partial(torch.nn.Embedding, 20, 8), lambda step: next(batches), loss)

    assert_inconclusive(rankwise.verify(run, 2), "Take the bounds from the whole")
