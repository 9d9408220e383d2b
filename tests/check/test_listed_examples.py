"""Batches that have a list with a part for each example, or that are one example."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from loops import assert_equal, assert_inconclusive, mine, mlp, root_of, train
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import rankwise

pytestmark = pytest.mark.slow


class PointNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(3, 6), mlp()

    def forward(self, points):
        if isinstance(points, list):
            return [self(cloud) for cloud in points]
        each = self.embed(points).tanh()
        return self.head(torch.cat([each, each.amax(-2, keepdim=True).expand_as(each)], -1))


def clouds(length=lambda index: 10):
    generator = torch.Generator().manual_seed(1)
    return [
        (
            torch.randn(length(i), 3, generator=generator),
            {"labels": torch.randint(5, (length(i),), generator=generator), "weight": 1 + i % 3},
        )
        for i in range(48)
    ]


def fit(data, loss, rows=4, collate=lambda examples: tuple(zip(*examples, strict=True)), **loader):
    sampler = DistributedSampler(data)
    batches = iter(DataLoader(data, rows, sampler=sampler, collate_fn=collate, **loader))
    train(PointNet, lambda step: next(batches), loss)


def stacked(model, batch):
    labels = torch.stack([target["labels"] for target in batch[1]])
    return F.cross_entropy(model(torch.stack(batch[0])).transpose(1, 2), labels)


def one_by_one(model, batch, count=len):
    pairs = zip(model(list(batch[0])), batch[1], strict=True)
    return sum(t["weight"] * F.cross_entropy(z, t["labels"]) for z, t in pairs) / count(batch[1])


@pytest.mark.parametrize("rows", [1, 2, 4])
def test_examples_may_be_stacked_in_the_loop(rows):
    assert_equal(rankwise.verify(partial(fit, clouds(), stacked, rows), ranks=2))


def test_a_model_may_take_a_list_of_examples_of_any_length():
    data = clouds(lambda index: 3 + index % 5)
    assert_equal(rankwise.verify(partial(fit, data, one_by_one, num_workers=1), ranks=2))


def test_the_batch_may_be_the_list_of_examples():
    def loss(model, batch):
        return one_by_one(model, tuple(zip(*batch, strict=True)))

    data = clouds(lambda index: 3 + index % 5)
    assert_equal(rankwise.verify(partial(fit, data, loss, collate=list), ranks=2))


def test_a_loss_that_each_rank_divides_by_its_own_count_of_points_is_named():
    loss = partial(one_by_one, count=lambda targets: sum(len(t["labels"]) for t in targets))
    report = rankwise.verify(partial(fit, clouds(lambda index: 3 + index % 5), loss), ranks=2)
    assert root_of(report).mistake == "token_weighting"


def test_two_views_are_not_taken_for_two_examples():
    def collate(examples):
        points = torch.stack([cloud for cloud, _ in examples])
        return [points, -points], torch.stack([target["labels"] for _, target in examples])

    def loss(model, batch):
        (first, second), labels = batch
        return F.cross_entropy((model(first) + 2 * model(second)).transpose(1, 2), labels)

    assert_equal(rankwise.verify(partial(fit, clouds(), loss, 2, collate), ranks=2))


def test_the_first_dimension_of_a_single_example_may_not_be_rows():
    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1]["labels"])

    report = rankwise.verify(partial(fit, clouds(), loss, None, None), ranks=2)
    assert_inconclusive(report, "may yield single examples")


def test_ranks_may_load_the_global_batch_and_draw_noise_for_their_part():
    def loss(model, batch):
        points = mine(batch[0])
        return model(points + torch.randn_like(points)).square().mean()

    def program():
        batches = iter(DataLoader(clouds(), 8))
        train(PointNet, lambda step: next(batches), loss)

    assert_equal(rankwise.verify(program, ranks=2))
