"""Programs that write to their weights before the optimizer steps, and those that repeat a pass."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from loops import (
    assert_equal,
    assert_inconclusive,
    classify,
    loaded,
    mlp,
    rank,
    root_of,
    train,
    world,
)
from torch.nn.parallel import DistributedDataParallel

import rankwise

pytestmark = pytest.mark.slow


def accumulating(write=lambda weight: None, is_stale=False):
    model = DistributedDataParallel(mlp())
    optimizer = torch.optim.AdamW(model.parameters())
    batches = loaded(8 * world())
    for step in range(2):
        halves = [batches(step) for _ in range(world())]
        for half in halves:
            with nullcontext() if half is halves[-1] else model.no_sync():
                (classify(model, halves[0] if is_stale else half) / len(halves)).backward()
            write(model.module[0].weight.data)
        optimizer.step()
        optimizer.zero_grad()


def test_a_clamp_after_each_microbatch_is_no_update():
    assert_equal(rankwise.verify(partial(accumulating, lambda weight: weight.clamp_(-9, 9)), 2))


def test_another_write_between_microbatches_is_no_alarm():
    report = rankwise.verify(partial(accumulating, lambda weight: weight.mul_(1)), 2)
    assert_inconclusive(report, "test_trial_weights.py", "was taken for an update")


def test_one_microbatch_that_stands_for_all_is_not_equal():
    report = rankwise.verify(partial(accumulating, is_stale=True), 2)
    assert_inconclusive(report, "the same input in several passes")


def test_each_rank_may_try_its_own_weights_if_it_restores_them():
    def run(share_restored):
        model, noise = mlp(), 0.125 * rank()
        mean = model[0].weight.detach().clone()

        def loss(wrapped, batch):
            mean.copy_(model[0].weight.data)
            model[0].weight.data.add_(noise)
            return classify(wrapped, batch)

        def restore(*_):
            model[0].weight.data.copy_(mean + (1 - share_restored) * noise)

        train(lambda: model, loss=loss, before_step=restore)

    assert_inconclusive(rankwise.verify(partial(run, 1), 2), "its own sample of the weights")
    assert root_of(rankwise.verify(partial(run, 0.5), 2)).cause == "replicas_differ"
