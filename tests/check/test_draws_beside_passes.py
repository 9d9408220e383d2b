"""Draws that reach the gradients by way of no pass, or that the ranks share out."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from loops import assert_inconclusive, classify, loaded, mlp, rank, root_of, train, world
from peers import whole_batch
from torch import nn

import rankwise

pytestmark = pytest.mark.slow


class DropGradients(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient * (torch.rand(gradient.shape) < 0.9)


def in_backward(model, batch):
    return F.cross_entropy(DropGradients.apply(model(batch[0])), batch[1])


def in_a_hook(model, batch):
    keep = torch.rand(len(batch[0]), 5) < 0.9
    output = model(batch[0])
    output.register_hook(lambda gradient: gradient * keep)
    return F.cross_entropy(output, batch[1])


def as_a_given_gradient(model, batch):
    output = model(batch[0])
    output.backward((output.detach() + torch.randn(output.shape)) / len(output))
    return torch.zeros((), requires_grad=True)


def as_fixed_probes(model, batch):
    probes = torch.randn(48 // world(), 24, generator=torch.Generator().manual_seed(rank()))
    loss = classify(model, batch)
    return loss + (probes @ list(model.parameters())[2].T).square().mean()


def on_one_global_batch(loss, **options):
    train(batch=loaded(), loss=loss, **options)


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (in_backward, "drawn in backward"),
        (in_a_hook, "are not followed"),
        (as_a_given_gradient, "are not followed"),
        (as_fixed_probes, "their own part of the fixed tensor"),
    ],
)
def test_a_draw_that_is_not_followed_is_no_fault(loss, words):
    report = rankwise.verify(partial(on_one_global_batch, loss), 2)
    assert_inconclusive(report, words, "test_draws_beside_passes.py")


def test_a_draw_in_backward_does_not_excuse_a_missing_reduction():
    report = rankwise.verify(partial(on_one_global_batch, in_backward, wrap=lambda it: it), 2)
    assert root_of(report).cause == "replicas_differ"


class Bayesian(nn.Module):
    def __init__(self, samples):
        super().__init__()
        self.body, self.samples = mlp(), samples

    def forward(self, x):
        return self.body(x)[None] * torch.randn(self.samples, 1, 5).exp()


def test_ranks_may_share_out_the_samples_of_one_batch():
    def program(ranks):
        def loss(model, batch):
            return model(batch[0]).square().mean()

        train(partial(Bayesian, 6 // min(ranks, world())), whole_batch, loss)

    assert rankwise.verify(partial(program, 2), 2).verdict == "inconclusive"
    assert root_of(rankwise.verify(partial(program, 1), 2)).mistake == "duplicated_data"
