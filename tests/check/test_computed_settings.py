"""A setting that is computed from a tensor is as noisy as that tensor, and no more."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from free_runs import diff_runs
from loops import (
    assert_equal,
    assert_inconclusive,
    classify,
    is_parallel,
    root_of,
    shared_batch,
    train,
    world,
)
from torch import optim

import rankwise

JUDGES = pytest.mark.parametrize("judge", [rankwise.verify, diff_runs], ids=["check", "diff"])


def gradient_norm(model, loss):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm().item()


def mean_loss(model, loss):
    dist.all_reduce(loss)
    return loss.item() / world()


def adapting(key, measure, fault=1.0):
    losses = []

    def loss(model, batch):
        losses.append(classify(model, batch))
        return losses[-1]

    def before_step(model, optimizer, step):
        value = 0.9 / (1 + 0.3 * measure(model, losses.pop().detach()))
        optimizer.param_groups[0][key] = value * (fault if is_parallel() else 1)

    optimizer = partial(optim.SGD, lr=0.1, momentum=0.9)
    train(batch=shared_batch, loss=loss, optimizer=optimizer, before_step=before_step)


@JUDGES
@pytest.mark.parametrize(
    ("key", "measure"),
    [("lr", gradient_norm), pytest.param("momentum", mean_loss, marks=pytest.mark.slow)],
)
def test_a_setting_that_follows_a_reduced_value(key, measure, judge):
    """The run is off by an ulp on purpose, as its own sum may round as the reference's does."""
    assert_equal(judge(partial(adapting, key, measure, 1 + 1e-7), 2))
    assert root_of(judge(partial(adapting, key, measure, 1.0001), 2)).mistake == "setting"


def test_a_setting_that_the_calibration_run_leaves_alone():
    def a_weight(model, loss):
        return model[2].bias[0].item()

    assert_equal(rankwise.verify(partial(adapting, "lr", a_weight, 1 + 1e-7), 2))


@JUDGES
def test_a_plain_number_is_still_held_to_its_last_digits(judge):
    run = partial(adapting, "lr", lambda *_: 1, 1 + 1e-8)
    assert root_of(judge(run, 2)).mistake == "setting"


def test_without_a_calibration_run_a_setting_that_may_be_computed_is_inconclusive():
    report = diff_runs(partial(adapting, "lr", mean_loss, 1 + 1e-7), 2, calibrate=False)
    assert_inconclusive(report, "lr", "--calibrate")
