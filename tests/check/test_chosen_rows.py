"""A program that picks rows, or changes them, by what its model makes of them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from loops import (
    assert_equal,
    assert_inconclusive,
    classify,
    gathered,
    loaded,
    mine,
    rank,
    root_of,
    shared_batch,
    train,
    world,
)

import rankwise

pytestmark = pytest.mark.slow


def losses(model, x, y):
    return F.cross_entropy(model(x), y, reduction="none")


def easier_half(model, batch):
    with torch.no_grad():
        kept = losses(model, *batch).argsort()[: len(batch[0]) // 2]
    return classify(model, [part[kept] for part in batch])


def harder_half(model, batch):
    each = losses(model, *batch)
    return each[each.argsort(descending=True)[: len(each) // 2]].mean()


def by_a_feature(model, batch):
    kept = batch[0][:, 0].argsort()[: len(batch[0]) // 2]
    return classify(model, [part[kept] for part in batch])


@pytest.mark.parametrize("loss", [easier_half, harder_half, by_a_feature])
def test_a_choice_within_each_rank_is_not_the_batchs(loss):
    assert not rankwise.verify(lambda: train(batch=loaded(32), loss=loss), 2)


def test_a_choice_among_the_gathered_rows_must_index_those():
    def loss(gather, model, batch):
        with torch.no_grad():
            each = gathered(losses(model, *batch))
        kept = mine(each.argsort()[: len(each) // 2])
        x, y = map(gather, batch)
        return classify(model, (x[kept % len(x)], y[kept % len(x)]))

    def program(gather):
        train(batch=shared_batch, loss=partial(loss, gather))

    assert_equal(rankwise.verify(partial(program, gathered), 2))
    assert root_of(rankwise.verify(partial(program, torch.clone), 2)).step == 1


def test_a_curriculum_cuts_its_batches_from_one_order():
    def program():
        x, y = map(mine, (torch.randn(96, 12), torch.randint(5, (96,))))
        order = x.norm(dim=1).argsort()
        train(batch=lambda step: (x[rows := order[8 * step : 8 * step + 8]], y[rows]))

    assert_equal(rankwise.verify(program, 2))


def test_an_attack_from_a_random_start_that_all_ranks_share():
    def program():
        generator = torch.Generator().manual_seed(0)

        def loss(model, batch):
            x, y = batch
            delta = torch.empty_like(x).uniform_(-0.1, 0.1, generator=generator).requires_grad_()
            attacked = classify(getattr(model, "module", model), (x + delta, y))
            step = 0.1 * torch.autograd.grad(attacked, delta)[0].sign()
            return classify(model, (x + (delta.detach() + step).clamp(-0.1, 0.1), y))

        train(batch=loaded(), loss=loss)

    assert_equal(rankwise.verify(program, 2))


def test_ranks_may_deal_out_the_windows_of_a_table():
    def program():
        series = torch.randn(8, 128)

        def batch(step):
            window = series[:, 13 * (step * world() + rank()) :][:, :13]
            return window[:, :12], (window[:, 12] > 0).long()

        train(batch=batch)

    assert_inconclusive(rankwise.verify(program, 2), "other windows")
