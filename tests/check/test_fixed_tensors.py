"""Tensors that are made once, and that no step changes."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from loops import (
    assert_equal,
    assert_inconclusive,
    gathered,
    loaded,
    mlp,
    rank,
    root_of,
    train,
    world,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import rankwise

pytestmark = pytest.mark.slow


def drawn(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class WithNoise(nn.Linear):
    def __init__(self, share):
        super().__init__(12, 5)
        self.share = share
        self.register_buffer("noise", drawn(rank(), 12))

    def forward(self, x):
        return super().forward(x + self.share * self.noise)


def test_a_drawn_buffer_may_differ_between_ranks_until_a_step_depends_on_it():
    def program(share):
        model = WithNoise(share)
        wrap = partial(DistributedDataParallel, broadcast_buffers=False)
        train(lambda: model, wrap=wrap)

    assert_inconclusive(rankwise.verify(partial(program, 0), 2), "noise", "--ignore")
    assert_equal(rankwise.verify(partial(program, 0), 2, ignore=["noise"]))
    root = root_of(rankwise.verify(partial(program, 1), 2))
    assert (root.name, root.cause) == ("noise", "replicas_differ")


def test_a_model_that_no_step_calls_may_differ_between_ranks():
    def program():
        torch.manual_seed(rank())
        probe = nn.Linear(5, 2)
        train()
        return probe

    assert_inconclusive(rankwise.verify(program, 2), "Linear#2.weight")


@pytest.mark.parametrize(
    "scores",
    [
        lambda x, codes: -torch.cdist(x, codes),
        lambda x, codes: torch.einsum("bd,cd->bc", x, codes),
        lambda x, codes: F.cosine_similarity(x[:, None], codes, dim=2),
    ],
)
def test_the_codebook_that_makes_the_labels_must_be_the_same_on_all_ranks(scores):
    def program(seed):
        codes, batches = drawn(seed(), 5, 12), loaded()

        def batch(step):
            x, _ = batches(step)
            return x, scores(x, codes).argmax(1)

        train(batch=batch)

    assert_equal(rankwise.verify(partial(program, lambda: 0), 2))
    assert root_of(rankwise.verify(partial(program, rank), 2)).mistake == "local_constants"


def test_pruning_a_model_begins_no_step():
    def build():
        model = mlp()
        for layer in model[::2]:
            prune.l1_unstructured(layer, "weight", 0.3)
        return model

    assert_equal(rankwise.verify(partial(train, build), 2))


class Fourier(nn.Linear):
    def __init__(self, frequencies):
        super().__init__(12, 5)
        self.frequencies = frequencies

    def forward(self, x):
        return super().forward((x @ self.frequencies).sin())


def test_a_drawn_attribute_may_differ_from_the_references_but_not_between_ranks():
    def program(seed):
        torch.manual_seed(seed())
        torch.randn(64 * world())
        train(partial(Fourier, torch.randn(12, 12)))

    assert_inconclusive(rankwise.verify(partial(program, lambda: 0), 2), "Make it a buffer")
    assert root_of(rankwise.verify(partial(program, rank), 2))


def test_a_scale_may_be_taken_from_the_first_gathered_batch():
    def program():
        batches = loaded(8 * world())
        scale = gathered(batches(0)[0]).std().item()
        train(batch=batches, loss=lambda model, b: F.mse_loss(model(b[0]), b[0][:, :5] / scale))

    assert_inconclusive(rankwise.verify(program, 2), "from a batch before training")


def test_a_count_of_the_first_steps_own_batch_excuses_nothing():
    def loss(model, batch):
        is_counted = batch[1] > 0
        count = is_counted.sum().clamp(min=1)
        losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
        return (losses * is_counted).sum() / count

    report = rankwise.verify(lambda: train(batch=loaded(8 * world()), loss=loss), 2)
    assert root_of(report).mistake == "token_weighting"


def test_a_loader_may_deal_out_the_nodes_of_one_graph():
    def program():
        features, labels = torch.randn(96, 12), torch.randint(5, (96,))
        nodes = range(64)
        loader = iter(DataLoader(nodes, 8, sampler=DistributedSampler(nodes)))
        train(
            batch=lambda step: next(loader),
            loss=lambda model, own: F.cross_entropy(model(features)[own], labels[own]),
        )

    assert_inconclusive(rankwise.verify(program, 2), "a batch of another size for its loss")


def weigh_by_class(model, batch, table):
    return (F.cross_entropy(model(batch[0]), batch[1], reduction="none") * table[batch[1]]).mean()


def weigh_by_lot(model, batch, table):
    weights = table[torch.randint(5, (len(batch[0]),))]
    return (F.cross_entropy(model(batch[0]), batch[1], reduction="none") * weights).mean()


def centre(model, batch, table):
    return F.cross_entropy(model(batch[0] - table), batch[1])


@pytest.mark.parametrize("loss", [weigh_by_class, weigh_by_lot, centre])
@pytest.mark.parametrize("counts_twice", [False, True])
def test_a_table_that_all_ranks_hold_is_held_to_the_references(loss, counts_twice):
    def run():
        rows = drawn(0, 64, 12).abs() / 64
        table = (rows if counts_twice else rows[rank() :: world()]).sum(0)
        torch.distributed.all_reduce(table)
        train(batch=loaded(8 * world()), loss=partial(loss, table=table))

    report = rankwise.verify(run, 2)
    if counts_twice:
        assert_inconclusive(report, "fixed tensor", "off the reference's by 1.")
    else:
        assert_equal(report)


@pytest.mark.parametrize("is_averaged", [False, True])
def test_a_dataset_that_all_ranks_have_centred_is_held_to_the_references(is_averaged):
    def run():
        rows = drawn(0, 64, 12) + 1
        mean = rows[rank() :: world()].mean(0)
        torch.distributed.all_reduce(mean)
        data = TensorDataset(rows - mean / (world() if is_averaged else 1), torch.arange(64) % 5)
        batches = iter(DataLoader(data, 16 // world(), sampler=DistributedSampler(data)))
        train(batch=lambda step: next(batches))

    report = rankwise.verify(run, 2)
    if is_averaged:
        assert_equal(report)
    else:
        assert_inconclusive(report, "fixed tensor")


def test_ranks_that_each_subtract_their_band_of_a_mean():
    def program(is_own_band):
        fields, targets = drawn(0, 2, 16, 2, 4, 4).chunk(world(), -2)[rank()]
        bands = drawn(1, 2, 4, 4).chunk(world(), -2)
        mean = bands[rank() * is_own_band].contiguous()
        batches = iter(DataLoader(TensorDataset(fields, targets), 4))
        train(
            lambda: nn.Conv2d(2, 2, 1),
            lambda step: next(batches),
            lambda model, batch: F.mse_loss(model(batch[0] - mean), batch[1]),
        )

    assert_equal(rankwise.verify(partial(program, True), 2))
    assert not rankwise.verify(partial(program, False), 2)
