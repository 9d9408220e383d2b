"""Statistics of all ranks' rows, which a program takes in fp32 and outside its model."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from free_runs import diff_runs
from loops import assert_equal, classify, mine, mlp, root_of, shared_batch, train, world
from torch import nn

import rankwise

pytestmark = pytest.mark.slow


def global_mean(values):
    dist.all_reduce(total := values.sum(0))
    return total / (len(values) * world())


def global_mean_by_numpy(values):
    dist.all_reduce(total := torch.tensor(values.numpy().sum(0)))
    return total / (len(values) * world())


def own_mean(values):
    return values.mean(0)


@pytest.mark.parametrize("judge", [rankwise.verify, diff_runs])
@pytest.mark.parametrize("offset", [5, 10, 20])
def test_rewards_may_be_whitened_from_their_raw_moments(judge, offset):
    def loss(model, batch, mean_of=global_mean):
        rewards = batch[0][:, 0] + offset
        mean = mean_of(rewards)
        advantages = (rewards - mean) / (mean_of(rewards.square()) - mean**2).sqrt()
        return (F.cross_entropy(model(batch[0]), batch[1], reduction="none") * advantages).mean()

    assert_equal(judge(partial(train, batch=shared_batch, loss=loss), 2), 1e-2)
    local = partial(train, batch=shared_batch, loss=partial(loss, mean_of=own_mean))
    assert judge(local, 2).verdict == "diverged"


@pytest.mark.parametrize("offset", [150, 200, 490])
def test_numpy_may_take_the_sums_that_are_reduced(offset):
    def loss(model, batch):
        advantages = (rewards := batch[0][:, 0] + offset) - global_mean_by_numpy(rewards)
        return (F.cross_entropy(model(batch[0]), batch[1], reduction="none") * advantages).mean()

    assert_equal(diff_runs(partial(train, batch=shared_batch, loss=loss), 2), 1e-2)


def test_recorded_inputs_may_be_centred_by_a_global_mean():
    def batch(step, mean_of=global_mean):
        x, y = shared_batch(step)
        return x + 30 - mean_of(x + 30), y

    assert_equal(diff_runs(partial(train, batch=batch), 2), 1e-3)
    local = partial(train, batch=partial(batch, mean_of=own_mean))
    assert root_of(diff_runs(local, 2)).kind == "input"


def test_a_recorded_bias_may_start_at_the_mean_of_the_targets():
    def program():
        x, y = torch.randn(64, 12), torch.randn(64, 5) + 20
        model = mlp()
        model[2].bias.data.copy_(global_mean(mine(y)))
        train(lambda: model, lambda _: (mine(x), mine(y)), lambda m, b: F.mse_loss(m(b[0]), b[1]))

    assert_equal(diff_runs(program, 2), 1e-3)


def test_a_frozen_encoder_in_16_bits_may_make_the_inputs_of_a_recording():
    def program(scale=lambda: 1):
        encoder = nn.Linear(12, 12).bfloat16().requires_grad_(False)

        @torch.no_grad()
        def batch(step):
            x, y = shared_batch(step)
            return encoder(x.bfloat16()).float(), y

        train(batch=batch, loss=lambda *a: scale() * classify(*a))

    assert_equal(diff_runs(program, 2), 0.1)
    assert root_of(diff_runs(partial(program, world), 2)).cause == "scaled"


def test_recordings_say_how_to_tell_a_less_precise_formula_from_a_fault():
    def loss(model, batch):
        rewards = batch[0][:, 0] + 100
        mean = global_mean(rewards)
        variance = global_mean(rewards**2) - mean**2 if world() > 1 else rewards.var(correction=0)
        return classify(model, batch) / variance

    report = diff_runs(lambda: train(batch=shared_batch, loss=loss), 2)
    assert root_of(report).error < 2e-3 and "less precise formula" in str(report)


SUMS_OF_GROUPS = {
    "along a dimension": lambda rewards, groups: rewards.view(-1, 4).T.sum(1),
    "index_add_": lambda rewards, groups: torch.zeros(4).index_add_(0, groups, rewards),
    "product": lambda rewards, groups: F.one_hot(groups).float().T @ rewards,
}


@pytest.mark.slow
@pytest.mark.parametrize("judge", [rankwise.verify, diff_runs])
@pytest.mark.parametrize("how", SUMS_OF_GROUPS)
def test_a_baseline_for_each_group_of_rewards(judge, how):
    def program(is_shared):
        def batch(step):
            generator = torch.Generator().manual_seed(step)
            x = torch.randn(64, 12, generator=generator)
            return mine(x), mine(0.9 + 0.01 * torch.randn(64, generator=generator))

        def loss(model, batch):
            x, rewards = batch
            groups = torch.arange(len(x)) % 4
            totals = SUMS_OF_GROUPS[how](rewards, groups)
            if world() > 1:
                dist.all_reduce(totals) if is_shared else totals.mul_(world())
            return ((rewards - totals[groups] / 16) * F.logsigmoid(model(x)[:, 0])).mean()

        train(batch=batch, loss=loss, optimizer=torch.optim.SGD)

    # The last bias's gradient all but cancels, which may leave a near miss.
    report = judge(partial(program, True), 2)
    assert report.verdict != "diverged", str(report)
    assert not judge(partial(program, False), 2)
