"""Noise on gradients, as in DP-SGD, and on weights, as in Langevin dynamics."""

from functools import partial

import torch
import torch.distributed as dist
from loops import assert_equal, assert_inconclusive, is_parallel, rank, root_of, train, world
from torch import optim

import rankwise


def langevin(draw, fault=1, seed=lambda: 0):
    class Langevin(optim.Optimizer):
        def __init__(self, weights):
            super().__init__(weights, {"lr": 0.1})
            self.generator = torch.Generator().manual_seed(seed())

        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                noise = draw(weight.shape, 0.01 * (fault if is_parallel() else 1), self.generator)
                weight.add_(noise - 0.1 * weight.grad)

    return rankwise.verify(partial(train, optimizer=Langevin), 2)


def scaled(shape, size, generator):
    return size * torch.randn(shape, generator=generator)


def of_that_size(shape, size, generator):
    return torch.normal(0, size, shape, generator=generator)


def test_noise_on_weights_is_followed():
    report = langevin(scaled, seed=world)
    assert_equal(report)
    assert not any("update" in name for name in report.unchecked)
    assert root_of(langevin(scaled, 2)).kind == "update"
    assert root_of(langevin(of_that_size, 2)).mistake == "distribution"
    assert root_of(langevin(scaled, seed=rank)).cause == "replicas_differ"


def private(share):
    def add_noise(model, optimizer, step):
        for weight in model.parameters():
            weight.grad /= world()
            if share():
                weight.grad += share() * torch.randn_like(weight)
            dist.all_reduce(weight.grad)

    return rankwise.verify(partial(train, wrap=lambda model: model, before_step=add_noise), 2)


def test_noise_that_one_rank_adds_to_the_gradients_is_followed():
    assert_equal(private(lambda: 0.01 * (rank() == 0)))


def test_noise_that_each_rank_adds_is_inconclusive():
    assert_inconclusive(private(lambda: 0.01 / world() ** 0.5), "test_update_noise.py")
