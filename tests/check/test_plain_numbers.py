"""Numbers and masks that Python or NumPy makes for a loss."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from loops import (
    assert_equal,
    assert_inconclusive,
    classify,
    gathered,
    own_batch,
    rank,
    root_of,
    shared_batch,
    train,
    world,
)
from torch.utils.data import DataLoader, TensorDataset

import rankwise

pytestmark = pytest.mark.slow


def listed(step):
    """Its labels are also a list, which is not followed."""
    generator = np.random.default_rng([step, rank()])
    x, y = generator.normal(size=(8, 12)).astype("f"), generator.integers(5, size=8)
    return torch.from_numpy(x), torch.from_numpy(y), y.tolist()


def test_a_count_that_python_takes_is_no_alarm_and_one_of_the_tensors_excuses_nothing():
    def loss(labels_of, factor, model, batch):
        dist.all_reduce(count := torch.tensor(sum(map(bool, labels_of(batch)))))
        total = F.cross_entropy(model(batch[0]), batch[1], ignore_index=0, reduction="sum")
        return total * factor() / count

    def report(labels_of, factor=world):
        return rankwise.verify(
            partial(train, batch=listed, loss=partial(loss, labels_of, factor)), 2
        )

    assert_inconclusive(report(lambda batch: batch[2]), "come from Python or NumPy")
    assert_equal(report(lambda batch: batch[1].tolist()))
    assert root_of(report(lambda batch: batch[1].tolist(), lambda: 1)).cause == "scaled"


def test_a_float_for_each_row_is_no_alarm():
    def loss(model, batch):
        scores = zip(model(batch[0]).sum(1), batch[2], strict=False)
        return torch.stack([score * (reward + 0.5) for score, reward in scores]).mean()

    report = rankwise.verify(partial(train, batch=listed, loss=loss), 2)
    assert_inconclusive(report, "come from Python or NumPy")


def test_targets_for_pairs_of_rows_are_not_taken_as_given():
    def loss(offset, model, batch):
        scores = model(batch[0]) @ gathered(batch[0][:, :5]).T
        targets = np.eye(*scores.shape, offset * rank() * len(scores), dtype="f")
        return F.binary_cross_entropy_with_logits(scores, torch.from_numpy(targets))

    for batch in (own_batch, shared_batch):
        assert_equal(rankwise.verify(partial(train, batch=batch, loss=partial(loss, 1)), 2))
        assert not rankwise.verify(partial(train, batch=batch, loss=partial(loss, 0)), 2)


def test_ranks_may_deal_out_the_views_of_one_batch():
    def loss(model, batch):
        views = [(batch[0] + view, batch[1]) for view in range(rank(), 4, world())]
        return torch.stack([classify(model, view) for view in views]).mean()

    def program():
        batches = iter(DataLoader(TensorDataset(torch.randn(24, 12), torch.arange(24) % 5), 8))
        train(batch=lambda step: next(batches), loss=loss)

    assert_equal(rankwise.verify(program, 2))


def test_a_schedule_in_a_tensor_may_be_shorter_on_more_ranks():
    def program():
        ramp = iter(torch.linspace(0, 1, 12 // world()))

        def loss(model, batch):
            scores = model(batch[0])
            return F.cross_entropy(scores, batch[1]) + next(ramp) * scores.square().mean()

        train(loss=loss)

    assert_inconclusive(rankwise.verify(program, 2), "another schedule")


def test_a_prior_may_be_divided_by_the_rows_of_an_epoch():
    def program():
        data = TensorDataset(torch.randn(96, 12), torch.randint(5, (96,)))
        loader = DataLoader(data, 8, sampler=torch.utils.data.DistributedSampler(data))
        batches = iter(loader)

        def loss(model, batch):
            prior = sum(weight.square().sum() for weight in model.parameters())
            rows = len(loader) * len(batch[0]) * world()
            return F.cross_entropy(model(batch[0]), batch[1]) + prior / rows

        train(batch=lambda step: next(batches), loss=loss)

    assert_equal(rankwise.verify(program, 2))


def by_objects(count):
    counts = [None] * world()
    dist.all_gather_object(counts, count)
    return sum(counts)


def by_a_copy(count):
    dist.all_reduce(total := torch.tensor(count).clone().float())
    return total


@pytest.mark.parametrize("summed", [by_objects, by_a_copy, lambda count: by_a_copy(count).item()])
def test_a_count_of_pythons_may_be_summed_in_any_way(summed):
    def loss(model, batch):
        total = F.cross_entropy(model(batch[0]), batch[1], ignore_index=0, reduction="sum")
        return total * world() / summed(sum(map(bool, batch[2])))

    report = rankwise.verify(partial(train, batch=listed, loss=loss), 2)
    assert_inconclusive(report, "come from Python or NumPy")


def test_counts_of_classes_that_python_takes_are_no_alarm():
    def loss(model, batch):
        scores = model(batch[0])
        dist.all_reduce(counts := scores.new_tensor([batch[2].count(label) for label in range(5)]))
        return F.cross_entropy(scores + counts.log1p(), batch[1])

    report = rankwise.verify(partial(train, batch=listed, loss=loss), 2)
    assert_inconclusive(report, "come from Python or NumPy")
