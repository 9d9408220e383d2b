"""Runs that read the same examples, and draw other changes to them."""

import random

import pytest
import torch
from loops import (
    assert_equal,
    assert_inconclusive,
    loaded,
    mine,
    rank,
    root_of,
    shared_batch,
    train,
)
from torch.utils.data import DataLoader

import rankwise

pytestmark = pytest.mark.slow


class Examples:
    def __init__(self, change):
        self.change = change
        self.rows = torch.randn(65, 12, generator=torch.Generator().manual_seed(0))

    def __getitem__(self, index):
        return self.change(self.rows[index], index), index % 5


def train_on(change, indices=mine, **options):
    random.seed(rank())
    runs = [indices(rows).tolist() for rows in torch.arange(64).split(16)]
    batches = iter(DataLoader(Examples(change), batch_sampler=runs, **options))
    train(batch=lambda step: next(batches))


def flip(x, index):
    return x.flip(0) if random.random() < 0.5 else x


def late_flip(x, index):
    return flip(x, index) if index >= 16 else x


def late_erasing(x, index):
    return x * (torch.rand(()) < 0.5) if index >= 16 else x


@pytest.mark.parametrize("change", [flip, late_flip, late_erasing])
def test_a_datasets_draws_are_followed(change):
    assert_equal(rankwise.verify(lambda: train_on(change), 2))


def test_noise_that_begins_after_the_first_step_is_followed():
    def batch(step):
        x, y = shared_batch(step)
        return (x + torch.randn_like(x) if step > 1 else x), y

    assert_equal(rankwise.verify(lambda: train(batch=batch), 2))


def test_a_workers_late_draws_leave_a_doubt():
    report = rankwise.verify(lambda: train_on(late_erasing, num_workers=1), 2)
    assert_inconclusive(report, "random augmentation")


def test_a_late_change_that_is_not_drawn_is_a_fault():
    def change(x, index):
        return x * (rank() + 1) if index >= 16 else x

    root = root_of(rankwise.verify(lambda: train_on(change), 2))
    assert (root.step, root.kind) == (2, "input")


def test_draws_do_not_excuse_other_examples():
    def indices(rows):
        return mine(rows) + (rank() if rows[0] > 0 else 0)

    root = root_of(rankwise.verify(lambda: train_on(late_erasing, indices), 2))
    assert (root.step, root.kind) == (2, "input")


def train_after(change):
    random.seed(rank())
    batch = loaded()

    def changed(step):
        x, y = batch(step)
        return change(x), y

    train(batch=changed)


def test_columns_that_each_rank_draws_are_followed():
    assert_equal(rankwise.verify(lambda: train_after(lambda x: x[:, torch.randperm(12)]), 2))


TRANSFORMS = [lambda x: x.flip(1), lambda x: x.roll(1, 1), lambda x: x.roll(2, 1), torch.neg]


def shift_each_row(x):
    return torch.stack([row.roll(random.randrange(12)) for row in x])


def choose_a_transform(x):
    return random.choice(TRANSFORMS)(x)


def shuffle_the_transforms(x):
    random.shuffle(order := list(TRANSFORMS))
    return order[1](order[0](x))


@pytest.mark.parametrize("change", [shift_each_row, choose_a_transform, shuffle_the_transforms])
def test_what_python_draws_in_the_loop_is_no_alarm(change):
    assert_inconclusive(rankwise.verify(lambda: train_after(change), 2), "drawn at")
