"""Random numbers that a loop draws outside its models, which recordings do not follow."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from free_runs import diff_runs
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from zoo.model import my_share

pytestmark = pytest.mark.slow


def scored(model, x):
    return model(x).square().mean()


def train(loss=scored, build=lambda: nn.Linear(12, 5), before_step=lambda model: None):
    rows = torch.randn(16, 12)
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(build())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in DataLoader(rows, 8):
        optimizer.zero_grad()
        loss(model, my_share(x)).backward()
        before_step(model)
        optimizer.step()


def assert_inconclusive(report, words):
    assert report.verdict == "inconclusive", report
    assert words in str(report)


def noisy_targets(model, x):
    target = x[:, :5] + torch.randn(len(x), 5)
    return F.mse_loss(model(x), target)


def drawn_by_numpy(model, x):
    target = np.random.default_rng(dist.get_rank()).random((len(x), 5), dtype="f")
    return F.mse_loss(model(x), torch.from_numpy(target))


@pytest.mark.parametrize(
    "loss", [noisy_targets, drawn_by_numpy, lambda model, x: F.dropout(model(x)).square().mean()]
)
def test_a_loss_for_which_the_ranks_draw_other_numbers_is_inconclusive(loss):
    assert_inconclusive(diff_runs(partial(train, loss), 2), "from the loss on")


def test_a_loss_for_which_all_draw_the_same_is_judged_whatever_drew_the_weights():
    def loss(shift, model, x):
        target = my_share(torch.randn(8, 5, generator=torch.Generator().manual_seed(0)))
        return F.mse_loss(model(x), target + shift * dist.get_rank())

    assert diff_runs(partial(train, partial(loss, 0)), 2)
    assert diff_runs(partial(train, partial(loss, 1)), 2).verdict == "diverged"


def test_a_teacher_with_dropout_is_inconclusive():
    def loss(model, x):
        with torch.no_grad():
            target = nn.Dropout(0.3)(x[:, :5])
        return F.mse_loss(model(x), target)

    assert_inconclusive(diff_runs(partial(train, loss), 2), "--no-dropout")
    assert diff_runs(partial(train, loss), 2, dropout=False)


def add_noise(model, is_reduced, to=lambda weight: weight.grad):
    for weight in model.parameters():
        noise = 0.1 * torch.randn_like(weight)
        if is_reduced:
            dist.all_reduce(noise)
        to(weight).add_(noise)


@pytest.mark.parametrize("to", [lambda weight: weight.grad, torch.Tensor.detach])
def test_each_rank_may_add_noise_unless_the_replicas_part(to):
    def report(is_reduced):
        before_step = partial(add_noise, is_reduced=is_reduced, to=to)
        return diff_runs(partial(train, before_step=before_step), 2)

    assert_inconclusive(report(True), "drew other noise")
    assert report(False).verdict == "diverged"


class Bags(nn.EmbeddingBag):
    def forward(self, words, offsets):
        return F.dropout(super().forward(words, offsets), 0.3)


@pytest.mark.parametrize(("shift", "verdict"), [(0, "inconclusive"), (1, "diverged")])
def test_offsets_within_a_ranks_rows_are_no_proof_of_other_data(shift, verdict):
    def loss(model, x):
        words = (x.flatten() > 0).long() + shift * dist.get_rank()
        return model(words, torch.arange(0, len(words), 12)).square().mean()

    assert diff_runs(partial(train, loss, lambda: Bags(3, 5)), 2).verdict == verdict


def test_a_batch_that_is_shaped_as_a_weight_is_not_taken_for_noise():
    def spoil(model):
        torch.randn(5, 12)
        model.module.weight.grad[0] *= dist.get_world_size()

    assert diff_runs(partial(train, before_step=spoil), 2).verdict == "diverged"


class Imputing(nn.Linear):
    def forward(self, x):
        return super().forward(F.dropout(x.nan_to_num(), 0.3))


def test_missing_values_in_an_input_are_no_other_data():
    def loss(model, x):
        return scored(model, x.masked_fill(x > 1, torch.nan))

    assert_inconclusive(diff_runs(partial(train, loss, lambda: Imputing(12, 5)), 2), "--no-dropout")
