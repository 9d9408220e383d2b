"""Weights and labels that a program makes from its batch row by row, or by each row's place."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from loops import assert_equal, gathered, loaded, mine, root_of, train, world

import rankwise

pytestmark = pytest.mark.slow


def verify(weigh, **options):
    def loss(model, batch):
        x, y = batch
        weights = weigh(x[:, 0], y)
        return (F.cross_entropy(model(x), y, reduction="none") * weights).mean()

    def program():
        train(batch=loaded(4 * world()), loss=loss, **options)

    return rankwise.verify(program, 2)


def by_label(rewards, labels):
    weights = torch.ones_like(rewards)
    for row, label in enumerate(labels.tolist()):
        weights[row] = 1.0 + label
    return weights


def by_masking(rewards, labels):
    mask = torch.ones_like(rewards)[:, None].repeat(1, 8)
    for row, length in enumerate(labels.tolist()):
        mask[row, :length] = 0
        mask[row, 8 - length // 2 :] = 0
    return mask.sum(1)


def by_adding(rewards, labels):
    weights = rewards.clone()
    for row, label in enumerate(labels.tolist()):
        weights[row] += label
    return weights


@pytest.mark.parametrize("weigh", [by_label, by_masking, by_adding])
def test_a_loop_that_assigns_to_each_row(weigh):
    def double(model, optimizer, step):
        model[0].bias.grad *= world()

    assert_equal(verify(weigh))
    assert root_of(verify(weigh, before_step=double)).name == "0.bias"


def test_a_weight_for_each_place_in_the_batch():
    def by_place(is_global, rewards, labels):
        rewards = gathered(rewards) if is_global else rewards
        weights = torch.linspace(-0.5, 0.5, len(rewards))[rewards.argsort().argsort()]
        return mine(weights) if is_global else weights

    assert verify(partial(by_place, True)).verdict != "diverged"
    assert not verify(partial(by_place, False))


@pytest.mark.parametrize(
    "weigh",
    [
        lambda rewards, _: torch.stack([reward - rewards.mean() for reward in rewards]),
        lambda _, labels: torch.linspace(1, 0, 16)[(labels[:, None] == labels).sum(1)],
    ],
)
def test_a_ranks_own_statistic_that_is_taken_as_data_is_listed(weigh):
    report = verify(weigh)
    assert any("test_loops_over_rows.py" in what for what in report.unchecked), str(report)
