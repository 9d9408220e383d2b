"""What could only be guessed at must not raise an alarm, whatever else in the step agrees."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from free_runs import diff_runs
from loops import (
    assert_equal,
    assert_inconclusive,
    classify,
    mine,
    mlp,
    rank,
    root_of,
    shared_batch,
    train,
    world,
)
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import rankwise

pytestmark = pytest.mark.slow


def seeded(seed):
    return torch.Generator().manual_seed(seed)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head, self.aside = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        is_routed, x = x[..., 0] > 0, self.stem(x)
        mixed = torch.zeros_like(x)
        for gain, tokens in ((1, is_routed), (2, ~is_routed)):
            mixed[tokens] = F.dropout(gain * x[tokens], 0.2)
        return self.head(mixed), self.aside(x)


def test_a_second_head_says_nothing_of_guessed_masks():
    def batch(step):
        return torch.randn(4, 6, 8, generator=seeded(step))[rank() :: world()]

    def loss(model, x):
        return sum(output.square().mean() for output in model(x))

    report = rankwise.verify(partial(train, TwoHeads, batch, loss), 2)
    assert_inconclusive(report, "joined by their shapes alone")


def test_a_bias_that_counts_signs_says_nothing_of_padding():
    class LastToken(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.head = nn.Embedding(16, 8), nn.Linear(8, 1)

        def forward(self, ids):
            return self.head(self.tokens(ids)[:, -1])

    def batch(step):
        return torch.randint(1, 16, (4, 3 + rank() + step))

    run = partial(train, LastToken, batch, lambda model, ids: (model(ids) - 9).abs().mean())
    assert_inconclusive(rankwise.verify(run, 2), "padded")


def train_on_tokens(parallelize, cut, factor=1):
    """All ranks have one seed, and so draw the same masks."""
    model = nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 32), nn.Dropout(0.1), nn.Linear(32, 8))
    model = parallelize(model)
    optimizer = optim.SGD(model.parameters(), 0.1, foreach=False)
    for step in range(3):
        ids = cut(torch.randint(16, (4, 16), generator=seeded(step)))
        (model(ids).square().mean() * factor ** (world() - 1)).backward()
        optimizer.step()
        optimizer.zero_grad()


def by_features(model):
    plan = {"1": ColwiseParallel(), "3": RowwiseParallel()}
    return parallelize_module(model, init_device_mesh("cpu", (world(),)), plan)


@pytest.mark.parametrize(
    "layout",
    [(nn.parallel.DistributedDataParallel, partial(mine, dim=1)), (by_features, lambda ids: ids)],
    ids=["slices of the sequence", "shards as wide as the sequence"],
)
def test_ranks_may_draw_one_mask_for_different_shares(layout):
    report = rankwise.verify(partial(train_on_tokens, *layout), 2)
    assert_equal(report)
    assert "the same" in str(report.unchecked)
    assert root_of(rankwise.verify(partial(train_on_tokens, *layout, 2), 2)).factor == 2


@pytest.mark.parametrize("judge", [rankwise.verify, diff_runs])
def test_a_gradient_may_cancel_to_nothing_in_the_reference_alone(judge):
    def preferences(step):
        return torch.randn(8, 2, 12, generator=seeded(step))[rank() :: world()].transpose(0, 1)

    def ranking(leak, model, pairs):
        chosen, rejected = model(torch.cat(tuple(pairs))).chunk(2)
        return -F.logsigmoid(chosen - rejected).mean() + leak * (world() - 1) * bias_of(model)

    def bias_of(model):
        return list(model.parameters())[-1].sum()

    def reward_model(seed):
        torch.manual_seed(seed)
        return nn.Sequential(*mlp()[:2], nn.Linear(24, 1))

    def run(seed, leak=0):
        build = partial(reward_model, seed)
        return partial(train, build, preferences, partial(ranking, leak), optim.SGD)

    for seed in range(3):
        assert_equal(judge(run(seed), 2))
    assert any(finding.name.endswith("2.bias") for finding in judge(run(0, 1e-3), 2).findings)


@pytest.mark.parametrize("judge", [rankwise.verify, diff_runs])
def test_a_student_may_start_as_its_teacher(judge):
    def program():
        student = nn.Sequential(nn.Tanh(), nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))
        teacher = copy.deepcopy(student).requires_grad_(False)
        optimizer = optim.SGD(by_features(student).parameters(), 0.1, foreach=False)
        x = torch.randn(16, 8).to(student[1].weight.dtype)
        F.mse_loss(student(x), teacher.to(x.dtype)(x)).backward()
        optimizer.step()

    assert_inconclusive(judge(program, 2), "gradients are zero but for rounding")


class TimeFirst(nn.Module):
    def __init__(self, dropout=0.2):
        super().__init__()
        self.drop, self.cell = nn.Dropout(dropout), nn.GRU(12, 5)

    def forward(self, x):
        return self.drop(self.cell(self.drop(x))[0])


class Transposing(TimeFirst):
    """As XLNet, it has a draw whose batch lies in neither of the first dimensions."""

    def forward(self, x):
        return F.dropout(super().forward(x.transpose(0, 1)).transpose(1, 2), 0.1)


@pytest.mark.parametrize("build", [TimeFirst, Transposing])
def test_masks_are_followed_where_time_comes_first(build):
    def loss(factor, model, x):
        return model(x.transpose(0, 1) if build is TimeFirst else x).square().mean() * factor()

    def batch(step):
        return next(iter(torch.utils.data.DataLoader(torch.randn(3, 7, 12), 3)))

    run = partial(train, build, batch)
    assert_equal(rankwise.verify(partial(run, partial(loss, lambda: 1)), 2))
    assert root_of(rankwise.verify(partial(run, partial(loss, world)), 2)).factor == 2


def test_batches_that_are_made_time_first_cannot_be_joined():
    run = partial(train, partial(TimeFirst, 0), lambda step: torch.randn(7, 3, 12), mean_square)
    assert_inconclusive(rankwise.verify(run, 2), "cell takes for time")


def mean_square(model, x):
    return model(x).square().mean()


def test_numpy_may_draw_in_a_model():
    class Masking(nn.Module):
        def forward(self, x):
            return x * torch.as_tensor(np.random.rand(*x.shape) > 0.2)

    def build():
        np.random.seed(rank())
        return mlp(Masking())

    assert_inconclusive(rankwise.verify(partial(train, build, shared_batch), 2), "NumPy")


def test_a_pass_may_repeat_the_masks_of_one_without_gradients():
    def cached(model, batch):
        with torch.random.fork_rng(), torch.no_grad():
            first = model(batch[0])
        return (model(batch[0]) * first).mean()

    run = partial(train, lambda: mlp(nn.Dropout(0.2)), shared_batch, cached)
    assert rankwise.verify(run, 2).verdict != "diverged"


def test_an_inner_step_is_not_taken_on_joined_rows():
    def adapted(model, batch):
        weights = dict(model.named_parameters())
        slopes = torch.autograd.grad(classify(model, batch), weights.values(), create_graph=True)
        fast = {name: w - slope for (name, w), slope in zip(weights.items(), slopes, strict=True)}
        return classify(partial(torch.func.functional_call, model, fast), batch)

    def average(model, optimizer, step):
        for weight in model.parameters():
            torch.distributed.all_reduce(weight.grad.div_(world()))

    run = partial(train, loss=adapted, wrap=lambda model: model, before_step=average)
    assert_inconclusive(rankwise.verify(run, 2), "MAML")
