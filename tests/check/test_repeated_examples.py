"""Ranks that load the same examples, because the sampler or the dataset repeats them."""

import pytest
import torch
from loops import assert_equal, assert_inconclusive, mlp, rank, root_of, train, world
from torch.utils.data import DataLoader, TensorDataset

import rankwise

pytestmark = pytest.mark.slow


def examples(count):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(count, 12, generator=generator)
    return x, torch.randint(5, (count,), generator=generator)


def verify(data, order, rows=lambda: 8 // world()):
    """Each rank takes `order()`, and adds noise of its own."""

    def run():
        batches = iter(DataLoader(data, rows(), sampler=order()))

        def batch(step):
            x, y = next(batches)
            return x + 0.2 * torch.randn_like(x), y

        train(batch=batch)

    return rankwise.verify(run, 2)


def dealt(indices):
    return lambda: indices[rank() :: world()]


TWICE = torch.arange(24).repeat_interleave(2).tolist()
EACH = list(range(48))


@pytest.mark.parametrize("rows", [lambda: 8 // world(), lambda: 4])
def test_a_sampler_that_deals_out_the_copies_of_each_example(rows):
    assert_equal(verify(TensorDataset(*examples(24)), dealt(TWICE), rows))


def test_ranks_that_all_take_that_samplers_whole_order():
    report = verify(TensorDataset(*examples(24)), lambda: TWICE, lambda: 4)
    assert_inconclusive(report, "each example 4 times", "the reference 2 times")


@pytest.mark.parametrize("rows", [lambda: 8 // world(), lambda: 1])
def test_a_dataset_of_one_example(rows):
    x, y = examples(1)
    assert_equal(verify(TensorDataset(x.repeat(48, 1), y.repeat(48)), dealt(EACH), rows))


def test_a_dataset_that_ignores_the_index():
    class Stream:
        def __init__(self):
            self.examples = zip(*examples(48), strict=True)

        def __getitem__(self, index):
            return next(self.examples)

    assert root_of(verify(Stream(), dealt(EACH), lambda: 4)).mistake == "duplicated_data"


@pytest.mark.parametrize(
    "order",
    [lambda rows: torch.arange(rows).roll(rank()), torch.randperm],
    ids=["rolled", "shuffled"],
)
def test_ranks_that_take_the_same_rows_in_another_order(order):
    def run(sampler):
        batches = iter(DataLoader(TensorDataset(*examples(48)), 6, sampler=sampler()))

        def batch(step):
            x, y = next(batches)
            rows = order(len(x))
            return x[rows], y[rows]

        train(batch=batch)

    assert root_of(rankwise.verify(lambda: run(lambda: EACH), 2)).mistake == "duplicated_data"
    assert rankwise.verify(lambda: run(dealt(EACH)), 2).verdict != "diverged"


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_cursor_that_advances_too_little_beside_dropout(is_faulty):
    def batch(step):
        rows = 8 // world()
        start = (step - 1) * (rows if is_faulty else 8) + rank() * rows
        return [tensor[start : start + rows] for tensor in data]

    data = examples(48)
    report = rankwise.verify(lambda: train(lambda: mlp(torch.nn.Dropout(0.1)), batch), 2)
    assert report.verdict == ("diverged" if is_faulty else "equal"), str(report)
