"""Runs that read the same examples, and draw other changes to them."""

import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from loops import (
    assert_equal,
    assert_inconclusive,
    loaded,
    mine,
    mlp,
    rank,
    root_of,
    shared_batch,
    train,
    world,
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


def keep_by_lot(kept):
    def loss(model, batch):
        x, y = batch
        return (F.cross_entropy(model(x), y, reduction="none") * kept(len(y))).mean()

    return loss


def torch_mask(rows):
    return torch.bernoulli(torch.full((rows,), 0.5))


def python_mask(rows):
    return torch.tensor([float(random.random() < 0.5) for _ in range(rows)])


def seed_with_as_many(mask):
    """The first with which two ranks' first masks have as many ones as the reference's."""

    def ones(seed, rows):
        torch.manual_seed(seed)
        random.seed(seed)
        return mask(rows).sum()

    return next(s for s in range(1000) if ones(s, 8) + ones(s + 1, 8) == ones(s, 16))


@pytest.mark.parametrize("mask, verdict", [(torch_mask, "equal"), (python_mask, "inconclusive")])
def test_masks_that_happen_to_keep_as_many_rows(mask, verdict):
    seed = seed_with_as_many(mask)

    def batch(step):
        if step == 1:
            torch.manual_seed(seed + rank())
            random.seed(seed + rank())
        return shared_batch(step)

    report = rankwise.verify(partial(train, batch=batch, loss=keep_by_lot(mask)), 2)
    assert report.verdict == verdict, str(report)


def stacked(x):
    return torch.stack([row + 0.1 * torch.randn_like(row) for row in x])


def joined(x):
    return torch.cat([row + 0.1 * torch.randn_like(row) for row in x.split(1)])


def assigned(x):
    for i in range(len(x)):
        x[i] = x[i] * (torch.rand(12) > 0.2)
    return x


def train_with(augment, seed):
    load = loaded()

    def batch(step):
        torch.manual_seed(10 * step + seed())
        x, y = load(step)
        return augment(x), y

    train(batch=batch)


@pytest.mark.parametrize("augment", [stacked, joined, assigned])
@pytest.mark.parametrize("seed", [rank, lambda: 0])
def test_noise_that_is_drawn_row_by_row(augment, seed):
    assert_equal(rankwise.verify(partial(train_with, augment, seed), 2))


def test_ranks_that_repeat_a_part_of_the_references_unfollowed_draws():
    def run():
        load, teacher = loaded(), mlp().requires_grad_(False)

        def batch(step):
            torch.manual_seed(step)
            x, _ = load(step)
            with torch.no_grad():
                return x, stacked(teacher(x)).softmax(1)

        train(batch=batch)

    assert_inconclusive(rankwise.verify(run, 2), "with the examples first")


def test_a_dataset_that_draws_only_labels_and_as_many_of_each():
    class Relabelled(Examples):
        def __getitem__(self, index):
            if index % 8 == 0:
                self.labels = random.sample([0, 1, 2, 3] * 2, 8)
            return self.rows[index], self.labels[index % 8]

    def run():
        random.seed(rank())
        runs = [mine(rows).tolist() for rows in torch.arange(64).split(16)]
        batches = iter(DataLoader(Relabelled(None), batch_sampler=runs))
        train(batch=lambda step: next(batches))

    assert_equal(rankwise.verify(run, 2))


def test_a_batchs_mask_with_the_shape_of_a_bias_is_no_noise_on_the_update():
    def run():
        load = loaded(5 * world())

        def batch(step):
            torch.manual_seed(step)
            x, y = load(step)
            count = torch.ones_like(y).sum()
            dist.all_reduce(count)
            return x, y, torch.bernoulli((4.9 + y % 2 / 100) / count)

        def loss(model, batch):
            return (F.cross_entropy(model(batch[0]), batch[1], reduction="none") * batch[2]).mean()

        train(batch=batch, loss=loss, steps=4)

    assert_equal(rankwise.verify(run, 2))
