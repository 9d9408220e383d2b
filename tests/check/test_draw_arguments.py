"""A draw's values are followed, but what they are drawn from must be the reference's."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from loops import (
    assert_equal,
    assert_inconclusive,
    is_parallel,
    mine,
    mlp,
    own_batch,
    rank,
    root_of,
    train,
    world,
)
from torch import nn

import rankwise


class Noisy(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def forward(self, x):
        return x * self.draw(x.detach())


DRAWS = {
    "bernoulli": lambda x, p: torch.empty_like(x).bernoulli_(p),
    "bernoulli of a tensor": lambda x, p: torch.bernoulli(p * x.sigmoid()),
    "uniform": lambda x, p: torch.empty_like(x).uniform_(-p, p),
    "normal": lambda x, p: torch.empty_like(x).normal_(std=p),
    "normal of a tensor": lambda x, p: torch.normal(p * x, 0.1),
    "exponential": lambda x, p: torch.empty_like(x).exponential_(p),
    "integers": lambda x, p: torch.randint_like(x, int(10 * p)),
    "poisson": lambda x, p: torch.poisson(p * x.exp()),
}


QUICK = ("bernoulli", "normal of a tensor")


@pytest.mark.parametrize(
    "draw",
    [pytest.param(v, id=k, marks=() if k in QUICK else pytest.mark.slow) for k, v in DRAWS.items()],
)
def test_the_arguments_of_a_draw_are_compared(draw):
    def run(p):
        train(lambda: mlp(Noisy(partial(draw, p=p if is_parallel() else 0.9))))

    assert_equal(rankwise.verify(partial(run, 0.9), 2))
    finding = root_of(rankwise.verify(partial(run, 0.81), 2))
    assert (finding.step, finding.name, finding.mistake) == (1, "1", "distribution")
    assert "test_draw_arguments.py" in finding.where


def test_noise_that_is_scaled_by_the_length_of_a_ranks_part_of_the_sequence():
    def run(length_of):
        def add_noise(module, args, embedded):
            bound = 5 / (length_of(embedded) * embedded.shape[2]) ** 0.5
            return embedded + torch.zeros_like(embedded).uniform_(-bound, bound)

        def build():
            model = nn.Sequential(nn.Embedding(9, 12), mlp())
            model[0].register_forward_hook(add_noise)
            return model

        def batch(step):
            generator = torch.Generator().manual_seed(step)
            return mine(torch.randint(9, (4, 16), generator=generator), 1)

        train(build, batch, lambda model, tokens: model(tokens).square().mean())

    assert_equal(rankwise.verify(partial(run, lambda x: x.shape[1] * world()), 2))
    assert "uniform" in root_of(rankwise.verify(partial(run, lambda x: x.shape[1]), 2)).detail


def test_the_kernels_of_dropout_draw_from_one_distribution():
    class Dropout(nn.Module):
        def forward(self, x):
            return torch.native_dropout(x, 0.1, True)[0] if is_parallel() else F.dropout(x, 0.1)

    assert_equal(rankwise.verify(partial(train, lambda: mlp(Dropout())), 2))


@pytest.mark.parametrize(
    "draw",
    [DRAWS["uniform"], lambda x, p: torch.bernoulli(torch.full_like(x, p))],
    ids=["number", "tensor"],
)
def test_noise_on_the_data_that_is_drawn_otherwise_is_inconclusive(draw):
    def run(p):
        def batch(step):
            x, y = own_batch(step)
            return x * draw(x, p if is_parallel() else 0.9), y

        train(batch=batch)

    assert_equal(rankwise.verify(partial(run, 0.9), 2))
    assert_inconclusive(rankwise.verify(partial(run, 0.81), 2), "0.81", "test_draw_arguments.py")


def test_noise_for_the_data_must_be_annealed_on_all_ranks():
    def run(is_stale):
        def batch(step):
            x, y = own_batch(step)
            return x + torch.normal(0, 0.5 ** (1 if is_stale and rank() else step), x.shape), y

        train(batch=batch)

    assert_equal(rankwise.verify(partial(run, False), 2))
    assert_inconclusive(rankwise.verify(partial(run, True), 2), "std=0.5) on rank 1", "std=0.25")


def test_another_distribution_is_inconclusive():
    def draw(x):
        return torch.rand_like(x) if is_parallel() else torch.randn_like(x)

    report = rankwise.verify(partial(train, lambda: mlp(Noisy(draw))), 2)
    assert_inconclusive(report, "normal", "uniform")


def test_each_rank_may_draw_its_examples_from_a_range_of_its_own():
    def batch(step):
        return torch.randint(9 * rank(), 9 * rank() + 9, (8,)), torch.randint(5, (8,))

    run = partial(train, lambda: nn.Sequential(nn.Embedding(18, 12), mlp()), batch)
    assert_equal(rankwise.verify(run, 2))
