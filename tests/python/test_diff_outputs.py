"""Outputs and losses that differ from the reference's, though no gradient does."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from free_runs import diff_runs
from torch import nn

pytestmark = pytest.mark.slow


def mine(tensor, dim=0):
    return tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()]


def summed(term):
    total = term.detach().clone()
    dist.all_reduce(total)
    return term + (total - term.detach())


def row_parallel(has_bias, penalty):
    layer = nn.Linear(12, 5, bias=has_bias)
    layer.weight.data = mine(layer.weight.data, 1).clone()
    if dist.get_rank() > 0:
        layer.bias = None
    scores = summed(layer(mine(torch.randn(8, 12), 1)))
    loss = F.cross_entropy(scores, torch.randint(5, (8,)))
    (loss + penalty * layer.weight.square().sum()).backward()


@pytest.mark.parametrize(("has_bias", "penalty"), [(False, 0.1), (True, 0)])
def test_a_partial_output_may_be_summed_outside_the_model(has_bias, penalty):
    report = diff_runs(partial(row_parallel, has_bias, penalty), 2)
    assert report, report
    assert "checked only through the gradients" in str(report)


class MeanLoss(nn.Linear):
    def forward(self, x, y):
        return F.cross_entropy(super().forward(x), y, ignore_index=0).view(1)


def test_the_ranks_losses_may_be_weighted_as_their_gradients_are_reduced():
    def program():
        model, y = MeanLoss(12, 5), mine(torch.tensor([0, 0, 0, 1, 2, 3, 4, 1]))
        model(mine(torch.randn(8, 12)), y).backward()
        for weight in model.parameters():
            dist.all_reduce(weight.grad.mul_(y.count_nonzero() / 5))

    report = diff_runs(program, 2)
    assert report, report


def test_a_plain_sum_of_each_ranks_wrong_rows_is_not_equal():
    def program():
        model = nn.Linear(12, 5)
        model.register_forward_hook(lambda _, x, output: output + 0.1 * dist.get_world_size())
        model(mine(torch.randn(8, 12))).sum().backward()
        for weight in model.parameters():
            dist.all_reduce(weight.grad)

    report = diff_runs(program, 2)
    assert report.verdict == "inconclusive", report
    assert "The loss may hide that" in report.notes[0]


def with_noise(noise, scale=lambda: 1):
    layer = nn.Linear(12, 5)
    scores = noise(layer(mine(torch.randn(8, 12))))
    F.cross_entropy(scores * scale(), mine(torch.arange(8) % 5)).backward()
    averaged(layer)


@pytest.mark.parametrize(
    "noise",
    [
        nn.Dropout(0.3),
        lambda scores: scores + torch.randn_like(scores),
        lambda scores: scores * torch.tensor(np.random.default_rng(0).random(scores.shape)).float(),
    ],
)
def test_a_loss_for_which_the_ranks_draw_other_numbers_is_inconclusive(noise):
    report = diff_runs(partial(with_noise, noise), 2)
    assert report.verdict == "inconclusive", report
    assert "from the loss on, for which they drew other random numbers" in report.notes[0]


def test_a_loss_for_which_all_draw_the_same_is_judged():
    def shared(scores):
        return scores + mine(torch.randn(8, 5))

    assert diff_runs(partial(with_noise, shared), 2)
    assert diff_runs(partial(with_noise, shared, dist.get_world_size), 2).verdict == "diverged"


def averaged(model):
    for weight in model.parameters():
        dist.all_reduce(weight.grad)
        weight.grad /= dist.get_world_size()


def test_a_teacher_with_dropout_is_inconclusive():
    def program():
        student, teacher = nn.Linear(12, 5), nn.Sequential(nn.Dropout(0.3), nn.Linear(12, 5))
        x = mine(torch.randn(8, 12))
        with torch.no_grad():
            target = teacher.requires_grad_(False)(x)
        F.mse_loss(student(x), target).backward()
        averaged(student)

    report = diff_runs(program, 2)
    assert report.verdict == "inconclusive", report
    assert "--no-dropout" in report.notes[0]
    assert diff_runs(program, 2, dropout=False)


class Bags(nn.EmbeddingBag):
    def forward(self, words, offsets):
        return F.dropout(super().forward(words, offsets), 0.3)


@pytest.mark.parametrize(("shift", "verdict"), [(0, "inconclusive"), (1, "diverged")])
def test_offsets_within_a_ranks_rows_are_no_proof_of_other_data(shift, verdict):
    def program():
        model, words = Bags(40, 5), mine(torch.randint(30, (24,))) + shift * dist.get_rank()
        model(words, torch.arange(0, len(words), 3)).square().mean().backward()
        averaged(model)

    assert diff_runs(program, 2).verdict == verdict
