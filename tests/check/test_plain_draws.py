"""First weights whose random numbers come from outside torch, and differ between the runs."""

import io
import random
from functools import partial

import numpy as np
import pytest
import torch
from loops import assert_equal, assert_inconclusive, mlp, root_of, train, world
from numpy.random import default_rng

import rankwise

pytestmark = pytest.mark.slow


def drawn_apart():
    return torch.randn(24, 12, generator=torch.Generator().manual_seed(world()))


def through_a_file(tensor):
    torch.save({"weight": tensor}, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))["weight"]


def start_from(make):
    def build():
        random.seed(world())
        model = mlp()
        model[0].weight.data.copy_(make(default_rng(world())))  # imported before the hooks
        return model

    return rankwise.verify(partial(train, build), 2)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.laplace(size=(24, 12)),
        lambda rng: rng.normal(size=24 * 12).reshape(24, 12),
        lambda rng: (0.1 * rng.normal(size=(12, 24))).T,
    ],
)
def test_an_array_is_followed(draw):
    assert_equal(start_from(lambda rng: torch.from_numpy(draw(rng))))


@pytest.mark.parametrize(
    "make",
    [
        lambda rng: torch.FloatTensor(rng.normal(size=(24, 12))),
        lambda _: torch.tensor([[random.gauss(0, 1) for _ in range(12)] for _ in range(24)]),
        lambda _: torch.from_numpy(drawn_apart().numpy() / 2),
        lambda _: through_a_file(drawn_apart()),
    ],
)
def test_draws_that_cannot_be_traced_are_no_alarm(make):
    assert_inconclusive(start_from(make), "0.weight", "Python, NumPy or a file")


def test_a_computed_weight_must_still_match():
    def make(rng):
        rng.normal(size=1000)
        return torch.from_numpy(np.sin(np.arange(24 * 12)).reshape(24, 12) / world())

    assert root_of(start_from(make)).name == "0.weight"
