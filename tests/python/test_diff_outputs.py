"""Outputs and losses that differ from the reference's, though no gradient does."""

from functools import partial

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


def test_a_first_stages_output_is_not_taken_for_the_models():
    def run():
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        x, is_split = torch.randn(4, 8), dist.get_world_size() > 1
        if not is_split:
            return model(x).square().mean().backward()
        model = nn.Sequential(*(model[2:] if dist.get_rank() else model[:2]))
        if dist.get_rank():
            dist.recv(x, 0)
            model(x.requires_grad_()).square().mean().backward()
            return dist.send(x.grad, 0)
        dist.send((hidden := model(x)).detach(), 1)
        dist.recv(gradient := torch.empty(4, 8), 1)
        return hidden.backward(gradient.flip(0))

    root = diff_runs(run, 2).findings[0]
    assert (root.kind, root.name) == ("gradient", "0.bias")
