"""Numbers that all ranks draw alike, after dropout has taken more or fewer from the generator."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from loops import (
    assert_equal,
    assert_inconclusive,
    classify,
    loaded,
    mlp,
    rank,
    root_of,
    shared_batch,
    world,
)
from torch import nn

import rankwise

pytestmark = pytest.mark.slow


def train(batch, loss=classify, before_step=lambda model: None, divisor=world):
    model = mlp(nn.Sequential(nn.Linear(24, 24), nn.Dropout(0.1), nn.Linear(24, 24)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        loss(model, batch(step)).backward()
        for weight in model.parameters():
            if weight.grad is not None:
                torch.distributed.all_reduce(weight.grad.div_(divisor()))
        before_step(model)
        optimizer.step()
        optimizer.zero_grad()


def project(model, generator=None):
    basis = torch.randn(12, 3, generator=generator).to(model[0].weight.dtype)
    model[0].weight.grad = model[0].weight.grad @ basis @ basis.T


def train_some_layers(model, batch):
    chosen = torch.randperm(6)[:3].tolist()
    for index, weight in enumerate(list(model.parameters())[:6]):
        weight.requires_grad_(index in chosen)
    return classify(model, batch)


def penalise_spectrum(model, batch):
    weight = model[0].weight
    start = F.normalize(torch.randn(12), dim=0)
    return classify(model, batch) + (weight @ start.to(weight.dtype)).square().sum()


@pytest.mark.parametrize("use", [{"before_step": project}, {"loss": train_some_layers}])
def test_one_that_is_not_followed_is_no_alarm(use):
    assert_inconclusive(rankwise.verify(partial(train, shared_batch, **use), 2), "draw alike")


def test_a_generator_of_their_own_lets_the_check_tell():
    def run(divisor):
        before_step = partial(project, generator=torch.Generator().manual_seed(1))
        train(shared_batch, before_step=before_step, divisor=divisor)

    assert_equal(rankwise.verify(partial(run, world), 2))
    assert root_of(rankwise.verify(partial(run, lambda: 1), 2)).cause == "scaled"


def test_one_as_long_as_the_global_batch_is_no_alarm():
    report = rankwise.verify(lambda: train(loaded(12), penalise_spectrum), 2)
    assert_inconclusive(report, "as long as a batch")


def test_a_teachers_matrix_as_long_as_a_ranks_batch_is_no_alarm():
    def run():
        teacher, lots = torch.randn(12, 5), torch.Generator().manual_seed(rank() + 1)

        def batch(step):
            x = torch.randn(24 // world(), 12, generator=lots)
            return x, x @ teacher

        train(batch, lambda model, batch: F.mse_loss(model(batch[0]), batch[1]))

    assert_equal(rankwise.verify(run, 2))
