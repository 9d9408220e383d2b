"""Batches that are more than a tuple of tensors: objects, text and lists."""

import itertools
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from loops import assert_equal, assert_inconclusive, classify, loaded, mlp, root_of, train, world
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, default_collate

import rankwise

pytestmark = pytest.mark.slow


def collated(collate):
    data = list(zip(torch.randn(64, 12), torch.randint(5, (64,)), strict=True))
    loader = DataLoader(data, 8, sampler=DistributedSampler(data), collate_fn=collate)
    batches = iter(loader)
    return lambda step: next(batches)


class Reading(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.net, self.read = mlp(), read

    def forward(self, batch):
        return self.net(self.read(self, batch))


def reading(read, collate, loss=classify):
    return lambda: train(partial(Reading, read), collated(collate), loss)


class Batch:
    def __init__(self, rows):
        self.x, self.y = default_collate(rows)


def test_a_batch_may_be_an_object():
    def loss(factor, model, batch):
        return F.cross_entropy(model(batch), batch.y) * factor()

    program = partial(reading, lambda model, batch: batch.x, Batch)
    assert_equal(rankwise.verify(program(partial(loss, lambda: 1)), 2))
    assert root_of(rankwise.verify(program(partial(loss, world)), 2)).cause == "scaled"


def test_a_list_with_a_value_for_each_row_is_followed():
    def collate(rows):
        return default_collate([(x, y, "gold" if x[0] > 0 else "web \ud800") for x, y in rows])

    def loss(total, model, batch):
        weights = [1 if source == "gold" else 0.3 for source in batch[2]]
        each = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
        return sum(map(torch.mul, each, weights)) / total(weights)

    def program(total):
        train(batch=collated(collate), loss=partial(loss, total))

    assert_equal(rankwise.verify(partial(program, len), 2))
    assert root_of(rankwise.verify(partial(program, sum), 2)).mistake == "token_weighting"


def test_a_model_that_reads_text_is_no_alarm():
    def collate(rows):
        return default_collate([(" ".join(map(str, x.tolist())), y) for x, y in rows])

    def read(model, texts):
        return torch.tensor([list(map(float, text.split())) for text in texts])

    assert_inconclusive(rankwise.verify(reading(read, collate), 2), "no tensor is passed")


def test_a_sparse_batch_is_no_alarm():
    def collate(rows):
        x, y = default_collate(rows)
        return x.relu().to_sparse(), y

    assert_inconclusive(rankwise.verify(reading(lambda model, x: x.to_dense(), collate), 2))


def test_draws_that_are_set_as_an_attribute_are_no_alarm():
    def loss(model, batch):
        getattr(model, "module", model).times = torch.rand(len(batch[0]), 1)
        return classify(model, batch)

    program = reading(lambda model, x: x * model.times, default_collate, loss)
    assert_inconclusive(rankwise.verify(program, 2), "Reading.times")


def test_negatives_that_are_mined_on_each_rank_are_not_taken_as_given():
    def loss(model, batch):
        x = batch[0]
        return F.mse_loss(model(x), model(x[torch.cdist(x, x).argsort(1)[:, 1]]))

    report = rankwise.verify(lambda: train(batch=loaded(), loss=loss), 2)
    assert root_of(report).mistake == "local_loss"


def test_what_a_library_draws_on_import_is_not_the_programs():
    script = """
import contextlib, sys
from rankwise._program.randomness import watch_python
assert "sympy" not in sys.modules
watch_python(stack := contextlib.ExitStack(), sys.exit)
import sympy
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("is_local", [False, True])
@pytest.mark.parametrize("rows", [slice(None), slice(2)])
def test_an_assignment_does_not_hide_a_statistic_of_a_ranks_batch(is_local, rows):
    def loss(model, batch):
        mean = batch[0].mean(0)
        if not is_local:
            dist.all_reduce(mean.div_(world()))
        x = batch[0] - mean
        x[rows, 3:5] = 0
        return classify(model, (x, batch[1]))

    report = rankwise.verify(lambda: train(batch=collated(default_collate), loss=loss), 2)
    if is_local:
        assert_inconclusive(report, "a statistic")
    else:
        assert_equal(report)


@pytest.mark.parametrize(("batches", "verdict"), [(1, "inconclusive"), (None, "diverged")])
def test_a_statistic_of_the_first_batches_is_doubted_and_one_of_all_is_not(batches, verdict):
    def build():
        data = torch.linspace(-1, 1, 64 * 12).view(64, 12).exp()
        loader = DataLoader(data, 8, sampler=DistributedSampler(data))
        rows = torch.cat(list(itertools.islice(loader, batches)))
        (model := mlp()).register_buffer("mean", rows.mean(0))
        return model

    assert rankwise.verify(partial(train, build), 2).verdict == verdict
