"""Following the data must hide no fault in it, and must take all that is data."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from loops import assert_equal, assert_inconclusive, classify, mlp, rank, root_of, train, world
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import rankwise


def examples():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(64, 12, generator=generator), torch.randint(5, (64,), generator=generator)


def on_a_loader(prepare=lambda x, y: (x, y), is_sharded=True, **options):
    data = TensorDataset(*examples())
    loader = DataLoader(data, 4, sampler=DistributedSampler(data) if is_sharded else None)
    batches = iter(loader)
    train(batch=lambda step: prepare(*next(batches)), **options)


def test_statistics_of_each_ranks_own_shard():
    def run(is_local):
        known = examples()[0][rank() :: world()] if is_local else examples()[0]
        mean, deviation = known.mean(0), known.std(0)
        on_a_loader(lambda x, y: ((x - mean) / deviation, y))

    assert_equal(rankwise.verify(partial(run, False), 2))
    assert root_of(rankwise.verify(partial(run, True), 2)).mistake == "local_constants"


def test_labels_that_lack_the_ranks_offset():
    def run(offset):
        (x, y), rows = examples(), 8 // world()

        def batch(step):
            return x[8 * step + rows * rank() :][:rows], y[8 * step + rows * offset() :][:rows]

        train(batch=batch)

    assert_equal(rankwise.verify(partial(run, rank), 2))
    assert root_of(rankwise.verify(partial(run, lambda: 0), 2)).step == 1


def test_labels_from_a_list_that_lack_the_ranks_offset():
    def run():
        (x, y), rows = examples(), 8 // world()

        def batch(step):
            return x[8 * step + rows * rank() :][:rows], torch.tensor(y.tolist()[8 * step :][:rows])

        train(batch=batch)

    assert_inconclusive(rankwise.verify(run, 2), "do not belong to their rows")


def test_class_weights_that_are_counted_on_each_ranks_own_shard():
    def run(is_local):
        labels = examples()[1]
        weights = 1 / (labels.chunk(world())[rank()] if is_local else labels).bincount()

        def loss(model, batch):
            terms = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
            return (terms * weights[batch[1]]).mean()

        on_a_loader(loss=loss)

    assert_equal(rankwise.verify(partial(run, False), 2))
    assert root_of(rankwise.verify(partial(run, True), 2)).mistake == "local_constants"


def test_labels_that_are_sharded_otherwise_than_their_inputs():
    def run():
        x, y = examples()
        data = TensorDataset(x[rank() :: world()], y.chunk(world())[rank()])
        batches = iter(DataLoader(data, 8 // world()))
        train(batch=lambda step: next(batches))

    assert_inconclusive(rankwise.verify(run, 2), "do not belong to their rows")


def with_noise(x, y):
    return x + 0.1 * torch.randn_like(x), y


def with_flips(x, y):
    chosen = torch.rand(len(x)) < 0.5
    x[chosen] = x[chosen].flip(-1)
    return x, y


@pytest.mark.parametrize("augment", [with_noise, with_flips])
def test_augmenting_hides_no_missing_sampler(augment):
    assert_equal(rankwise.verify(partial(on_a_loader, augment), 2))
    report = rankwise.verify(partial(on_a_loader, augment, is_sharded=False), 2)
    assert root_of(report).mistake == "duplicated_data"


@pytest.mark.parametrize("take", ["looked up", "sliced"])
def test_what_a_model_computed_for_a_rollout_is_data(take):
    def run():
        model, rollout = mlp(), []

        def batch(step):
            if not rollout:
                states = torch.randn(16, 12)
                with torch.no_grad():
                    rollout.extend([states, model(states).roll(1, 1), torch.randperm(16)])
            rows = slice(4 * step, 4 * step + 4)
            rows = rollout[2][rows] if take == "looked up" else rows
            return rollout[0][rows], rollout[1][rows]

        train(lambda: model, batch, lambda model, batch: F.mse_loss(model(batch[0]), batch[1]))

    assert_equal(rankwise.verify(run, 2))


def test_layers_that_each_rank_drops_by_chance():
    class Dropping(nn.ModuleList):
        def forward(self, x):
            for layer in self:
                x = x + layer(x) if layer is self[0] or torch.rand(()) > 0.5 else x
            return x

    def build():
        return Dropping(nn.Linear(12, 12) for _ in range(8))

    wrap = partial(nn.parallel.DistributedDataParallel, find_unused_parameters=True)
    assert_inconclusive(rankwise.verify(partial(train, build, wrap=wrap), 2), "random")


def test_a_loss_that_is_scheduled_by_epochs_which_end_sooner():
    def run():
        data = TensorDataset(*examples())
        loader = DataLoader(data, 16, sampler=DistributedSampler(data))
        batches = ((*batch, 1 + epoch) for epoch in range(3) for batch in loader)
        train(batch=lambda step: next(batches), loss=lambda m, b: classify(m, b) * b[2])

    assert_inconclusive(rankwise.verify(run, 2), "epochs have ended at other steps")


def test_a_loss_may_be_scheduled_by_the_length_of_a_loader():
    def run():
        data = TensorDataset(*examples())
        loader = DataLoader(data, 4, sampler=DistributedSampler(data))
        batches = iter(loader)

        def loss(model, batch):
            return classify(model, batch) / len(loader)

        train(batch=lambda step: next(batches), loss=loss)

    report = rankwise.verify(run, 2)
    assert_equal(report)
    assert "length of the run's DataLoader" in report.notes[-1]
