"""The reference follows the run's data, however that is made."""

import random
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
    is_parallel,
    mine,
    mlp,
    rank,
    root_of,
    shared_batch,
    train,
    world,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import rankwise

FEATURES = torch.linspace(-2, 2, 96 * 12).view(96, 12).sin()
CLASSES = torch.arange(96).square() % 5


def from_a_loader(**options):
    data, batches = TensorDataset(FEATURES, CLASSES), []

    def batch(step):
        if not batches:
            batches.append(iter(DataLoader(data, 8, sampler=DistributedSampler(data), **options)))
        return next(batches[0])

    return batch


def indexed(step):
    rows = torch.randint(96, (8,))
    return FEATURES[rows], CLASSES[rows]


def sliced(step):
    first = (step * world() + rank()) * 8
    return FEATURES[first : first + 8], CLASSES[first : first + 8]


def through_numpy(step):
    rows = np.random.default_rng([step, rank()]).integers(96, size=8)
    return torch.from_numpy(FEATURES.numpy()[rows]), torch.from_numpy(CLASSES.numpy()[rows])


def stacked(step):
    rows = random.Random(step * 10 + rank()).sample(range(96), 8)
    return torch.stack([FEATURES[row] for row in rows]), torch.tensor([CLASSES[r] for r in rows])


def labelled_by_a_teacher_of_its_own(step):
    x = torch.randn(8, 12)
    return x, (x @ torch.randn(12, 5)).argmax(1)


def masked_in_place(step):
    x, y = torch.randn(8, 12), torch.randint(5, (8,))
    x[:, rank() + step] = 0
    x.mul_(2)
    return x, y


def shuffled_within_the_batch(step):
    x, y = torch.randn(8, 12), torch.randint(5, (8,))
    return x + x[torch.randperm(len(x))], y


def cut_from_a_batch_with_other_values(step):
    y = torch.randint(5, (16,))
    return mine(torch.randn(16, 12) + y[:, None]), mine(y)


BATCHES = {
    "loader": from_a_loader(),
    "loader with workers": from_a_loader(num_workers=1),
    **{
        make.__name__: make
        for make in (
            indexed,
            sliced,
            through_numpy,
            stacked,
            labelled_by_a_teacher_of_its_own,
            masked_in_place,
            shuffled_within_the_batch,
            cut_from_a_batch_with_other_values,
        )
    },
}


@pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
def test_data_that_depends_on_the_world_size_is_followed(batch):
    report = rankwise.verify(partial(train, batch=batch), 2)
    assert_equal(report)
    assert "data (made at" in report.notes[-1]


def test_a_fault_shows_through_followed_data():
    finding = root_of(rankwise.verify(partial(train, loss=lambda *a: classify(*a) * world()), 3))
    assert (finding.kind, finding.cause, finding.factor) == ("gradient", "scaled", 3)


def test_microbatches_are_regrouped_despite_prefetching_and_evaluation():
    def accumulate():
        model = mlp()
        wrapped, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters())
        torch.manual_seed(rank())
        batch = indexed(0)
        for _ in range(3):
            if rank() == 0:
                with torch.no_grad():
                    classify(model, indexed(0))
            for _ in range(4 // world()):
                loss = classify(wrapped, batch) * world() / 4
                batch = indexed(0)
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_equal(rankwise.verify(accumulate, 2))


def language_model():
    return nn.Sequential(nn.Embedding(20, 12, padding_idx=1), mlp(), nn.Linear(5, 20))


def ragged(step):
    lengths = torch.randint(3, 7 + 6 * rank(), (4,))
    rows = [torch.randint(2, 20, (length,)) for length in lengths]
    return pad_sequence(rows, True, 1), pad_sequence([row.roll(1) for row in rows], True, -100)


def mean_over_all_tokens(model, batch):
    count = (batch[1] != -100).sum()
    dist.all_reduce(count)
    return F.cross_entropy(model(batch[0]).mT, batch[1], reduction="sum") * world() / count


def mean_of_means(model, batch):
    return F.cross_entropy(model(batch[0]).mT, batch[1])


def test_ragged_batches_are_padded_and_a_mean_of_means_is_named():
    run = partial(train, language_model, ragged)
    assert_equal(rankwise.verify(partial(run, mean_over_all_tokens), 2))
    assert root_of(rankwise.verify(partial(run, mean_of_means), 2)).mistake == "token_weighting"
    assert_equal(rankwise.verify(partial(run, mean_of_means), 2, accept=["token_weighting"]))


def test_negatives_from_one_rank_alone_are_named():
    def contrastive(model, batch):
        features = model(batch[0])
        return F.cross_entropy(features @ features.T, torch.arange(len(features)))

    assert root_of(rankwise.verify(partial(train, loss=contrastive), 2)).mistake == "local_loss"


def test_batch_statistics_are_named_and_can_be_accepted():
    run = partial(train, lambda: mlp(nn.BatchNorm1d(24)))
    finding = root_of(rankwise.verify(run, 2))
    assert (finding.kind, finding.name, finding.mistake) == ("activation", "1", "batch_statistics")
    assert_equal(rankwise.verify(run, 2, accept=["batch_statistics"]))

    def double_one(model, optimizer, step):
        model[2].bias.grad *= world()

    report = rankwise.verify(partial(run, before_step=double_one), 2, accept=["batch_statistics"])
    assert (root_of(report).name, root_of(report).factor) == ("2.bias", 2)


def test_ranks_with_the_same_rows_are_named():
    finding = root_of(rankwise.verify(partial(train, batch=lambda _: (FEATURES, CLASSES)), 2))
    assert (finding.kind, finding.mistake, finding.ranks) == ("input", "duplicated_data", [0, 1])


def test_a_global_batch_that_was_the_same_must_stay_so():
    def batch(step):
        return shared_batch(min(step, 2) if is_parallel() else step)

    finding = root_of(rankwise.verify(partial(train, batch=batch), 2))
    assert (finding.step, finding.kind) == (3, "input")


def test_a_sequence_that_is_cut_in_place_needs_no_following():
    """As torch's context_parallel does it."""

    def batch(step):
        tokens = torch.randint(9, (4, 16), generator=torch.Generator().manual_seed(step))
        if world() > 1:
            part = tokens.gather(1, mine(torch.arange(16)).expand(4, -1))
            tokens.resize_(part.shape).copy_(part)
        return tokens

    def run(positions):
        def loss(model, tokens):
            return (model(tokens) * positions()[:, None]).square().mean()

        train(lambda: nn.Embedding(9, 4), batch, loss)

    assert_equal(rankwise.verify(partial(run, lambda: mine(torch.arange(16))), 2))
    faulty = partial(run, lambda: torch.arange(16 // world()))
    assert root_of(rankwise.verify(faulty, 2)).kind == "gradient"


def test_an_operand_that_never_changes_is_not_data():
    def weighted(model, batch):
        scale = torch.tensor([1.0, 2, 3, 4, 5])
        return F.cross_entropy(model(batch[0]) * scale, batch[1])

    assert_equal(rankwise.verify(partial(train, loss=weighted), 2))


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.default_rng(rank()).beta(2, 2),
        lambda: random.seed(rank()) or random.random(),
        lambda: torch.rand(()).item(),
    ],
    ids=["numpy", "python", "torch"],
)
def test_a_number_that_each_rank_draws_is_inconclusive_with_its_line(draw):
    report = rankwise.verify(partial(train, loss=lambda *a: classify(*a) * draw()), 2)
    assert_inconclusive(report, f"test_data.py:{draw.__code__.co_firstlineno}", "one seed")


def test_a_batch_size_in_the_code_is_inconclusive_with_its_line():
    def loss(model, batch):
        return F.cross_entropy(model(batch[0].view(8, 12)), batch[1])

    report = rankwise.verify(partial(train, loss=loss), 2)
    assert_inconclusive(report, f"line {loss.__code__.co_firstlineno + 1}", "names a batch size")
