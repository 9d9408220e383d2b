"""Collators that stack a batch's rows in blocks, as chosen answers and then rejected ones."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from loops import assert_equal, assert_inconclusive, is_parallel, root_of, train
from torch.distributed.nn.functional import all_gather
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, default_collate

import rankwise

pytestmark = pytest.mark.slow


def preferring(pairs_of, collate=lambda pairs: torch.cat(default_collate(pairs)), factor=1):
    def loss(model, batch):
        chosen, rejected = pairs_of(model(batch))
        return -F.logsigmoid(chosen - rejected).mean() * (factor if is_parallel() else 1)

    data = TensorDataset(*torch.randn(2, 64, 12))
    batches = iter(DataLoader(data, 6, sampler=DistributedSampler(data), collate_fn=collate))
    train(batch=lambda step: next(batches), loss=loss)


CUTS = {
    "chunk": lambda scores: scores.chunk(2),
    "slices": lambda scores: (scores[: len(scores) // 2], scores[-len(scores) // 2 :]),
    "sizes": lambda scores: scores.split([len(scores) // 2] * 2),
    "view": lambda scores: scores.view(2, -1, 5),
}


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_blocks_are_joined_one_by_one(cut):
    assert_equal(rankwise.verify(partial(preferring, cut), 2))


def test_a_fault_beside_blocks_keeps_its_cause():
    report = rankwise.verify(partial(preferring, CUTS["chunk"], factor=2), 2)
    assert root_of(report).cause == "scaled"


def test_pairs_that_lie_side_by_side_stay_so():
    def collate(pairs):
        return torch.stack([row for pair in pairs for row in pair])

    program = partial(preferring, lambda scores: (scores[::2], scores[1::2]), collate)
    assert_equal(rankwise.verify(program, 2))


def test_blocks_that_are_gathered_before_they_are_cut_are_not_equal():
    program = partial(preferring, lambda scores: torch.cat(all_gather(scores)).chunk(2))
    assert_inconclusive(rankwise.verify(program, 2), "cut them first")


def test_a_cut_at_a_fixed_row_is_no_alarm():
    program = partial(preferring, lambda scores: (scores[:6], scores[6:].mean(0)))
    assert_inconclusive(rankwise.verify(program, 2), "at row 6")


def feeding(loss):
    data = TensorDataset(torch.randn(64, 12))
    batches = iter(DataLoader(data, 6, sampler=DistributedSampler(data)))
    train(batch=lambda step: next(batches)[0], loss=loss)


def test_a_batch_may_be_cut_into_blocks_before_the_model():
    def loss(model, rows):
        labelled, unlabelled = map(model, rows.chunk(2))
        return labelled.square().mean() + unlabelled.sin().mean()

    assert_equal(rankwise.verify(partial(feeding, loss), 2))


def test_a_fixed_number_of_each_ranks_rows_is_no_alarm():
    program = partial(feeding, lambda model, rows: model(rows[:4]).square().mean())
    assert_inconclusive(rankwise.verify(program, 2), "at row 4")
