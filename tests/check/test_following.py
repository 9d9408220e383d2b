"""Settings and initial weights are followed only as far as they are free to differ."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from loops import (
    assert_equal,
    assert_inconclusive,
    is_parallel,
    mlp,
    own_batch,
    rank,
    root_of,
    shared_batch,
    train,
    world,
)
from torch import optim

import rankwise


def with_groups_that_merge(weights):
    first, *rest = weights
    return optim.AdamW(
        [{"params": [first], "lr": 1e-3 if is_parallel() else 1e-5}, {"params": rest}]
    )


def with_a_rate_of_zero(weights):
    return optim.SGD(weights, 0.1 * (1 // world()))


def with_a_schedule_that_stands_still(model, optimizer, step):
    optimizer.param_groups[0]["lr"] *= 1 if is_parallel() else 0.5


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": with_groups_that_merge},
        {"optimizer": with_a_rate_of_zero},
        {"after_step": with_a_schedule_that_stands_still},
    ],
    ids=["merged", "zero", "still"],
)
def test_rates_that_no_world_size_explains(options):
    assert root_of(rankwise.verify(partial(train, **options), 2)).mistake == "setting"


def with_rates(*rates):
    def optimizer(weights):
        first, *rest = weights
        own = rates if is_parallel() else (1e-3, 1e-1)
        return optim.SGD([{"params": [first], "lr": own[0]}, {"params": rest, "lr": own[1]}])

    return partial(train, optimizer=optimizer)


def test_a_world_size_changes_all_rates_by_one_factor():
    assert_equal(rankwise.verify(with_rates(3e-3, 3e-1), 2))
    assert root_of(rankwise.verify(with_rates(1e-1, 1e-3), 2)).mistake == "setting"
    assert_inconclusive(rankwise.verify(with_rates(1e-3, 2e-1), 2), "one factor", "--reference")


def test_an_average_may_decay_by_the_global_batch():
    def run(power, batch=own_batch):
        model = mlp()
        average = copy.deepcopy(model).requires_grad_(False)

        def after_step(*_):
            for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                slow.lerp_(fast.detach(), 1 - 0.9 ** (world() ** power))

        train(lambda: model, batch, after_step=after_step)

    assert_inconclusive(rankwise.verify(partial(run, 1), 2), "1.9 times", "--reference")
    assert root_of(rankwise.verify(partial(run, 2), 2)).cause == "scaled"
    assert root_of(rankwise.verify(partial(run, 1, shared_batch), 2)).cause == "scaled"


def test_decay_may_grow_with_the_global_batch():
    def run():
        train(optimizer=partial(optim.SGD, lr=0.1, weight_decay=1e-2 * world()))

    assert_equal(rankwise.verify(run, 2))


def test_a_rate_by_hand_that_grows_with_it_cannot_be_followed():
    class ByHand:
        def __init__(self, weights):
            self.weights = list(weights)

        @torch.no_grad()
        def step(self):
            for weight in self.weights:
                weight -= 0.1 * world() * weight.grad

        def zero_grad(self):
            for weight in self.weights:
                weight.grad = None

    assert_inconclusive(rankwise.verify(partial(train, optimizer=ByHand), 2), "same rate")


def started(change, **keywords):
    def build():
        change(model := mlp())
        return model

    return rankwise.verify(partial(train, build, **keywords), 2)


def test_a_weight_that_only_the_reference_draws():
    report = started(lambda model: is_parallel() and model[0].weight.data.zero_())
    assert "never initialised" in root_of(report).detail


def test_rows_that_are_loaded_into_a_drawn_weight():
    def load(is_skipped, model):
        model[0].weight.data.normal_(generator=torch.Generator().manual_seed(world()))
        if not (is_skipped and is_parallel()):
            model[0].weight.data[:20] = torch.linspace(-1, 1, 240).view(20, 12)

    assert_equal(started(partial(load, False)))
    assert "240 of its elements" in root_of(started(partial(load, True))).detail


def test_weights_that_numpy_draws_are_followed():
    def draw(model):
        values = np.random.default_rng(world()).normal(size=(24, 12)) / 10
        model[0].weight.data = torch.from_numpy(values.astype(np.float32))

    assert_equal(started(draw))


def register_total(rows, model, op=dist.ReduceOp.SUM):
    rows = torch.from_numpy(rows().astype(np.float32))
    total = (rows - rows.mean(0) + 1e-3)[rank() :: world()].sum(0)
    dist.all_reduce(total, op)
    model.register_buffer("total", total)


def test_a_buffer_that_is_summed_in_another_order_is_listed():
    rows = np.random.default_rng(0).normal(size=(6400, 12))
    assert_equal(report := started(partial(register_total, lambda: rows)))
    assert "another order" in report.unchecked["the first value of total"]


def test_a_statistic_of_rows_that_numpy_draws_must_match():
    register = partial(register_total, lambda: np.random.RandomState(0).randn(6400, 12))
    assert_equal(started(register, batch=shared_batch))
    wrong = partial(register, op=dist.ReduceOp.MAX)
    assert root_of(started(wrong, batch=shared_batch)).name == "total"
