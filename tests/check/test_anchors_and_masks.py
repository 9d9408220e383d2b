"""Tensors that a program computes from its first weights, or draws for each of their shards."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from loops import (
    assert_equal,
    assert_inconclusive,
    classify,
    is_parallel,
    mine,
    mlp,
    own_batch,
    rank,
    root_of,
    train,
    world,
)
from peers import Sum, whole_batch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune

import rankwise

pytestmark = pytest.mark.slow


def anchored(copy, is_early=False):
    """L2-SP, from weights that are not the reference's."""
    torch.manual_seed(10 * world() + rank())
    model = mlp()
    anchors = [copy(weight) for weight in model.parameters()]
    wrapped = DistributedDataParallel(model) if is_parallel() else model
    if not is_early:
        anchors = [copy(weight) for weight in model.parameters()]
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(3):
        pairs = zip(model.parameters(), anchors, strict=True)
        loss = classify(wrapped, own_batch(step)) + sum((a - b).square().sum() for a, b in pairs)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    "copy",
    [
        lambda weight: weight.detach().clone(),
        lambda weight: weight.clone().detach(),
        lambda weight: torch.empty_like(weight).copy_(weight.data),
    ],
    ids=["clone", "detach", "copy_"],
)
def test_copies_of_the_first_weights_follow_them(copy):
    assert_equal(rankwise.verify(partial(anchored, copy), 2))


def test_copies_that_were_taken_before_the_broadcast():
    early = partial(anchored, lambda weight: weight.detach().clone(), is_early=True)
    assert root_of(rankwise.verify(early, 2)).kind == "gradient"


def masked(where, seed=world, factor=1):
    torch.manual_seed(seed())
    model = mlp()
    weight = model[0].weight
    mask = weight.detach().abs() > weight.detach().abs().median()
    if where == "gradient":
        weight.register_hook(lambda gradient: gradient * mask)

    def after_step(model, optimizer, step):
        if where == "weight":
            weight.data.mul_(mask)

    def loss(model, batch):
        return classify(model, batch) * (factor if is_parallel() else 1)

    train(lambda: model, loss=loss, after_step=after_step)


@pytest.mark.parametrize("where", ["gradient", "weight"])
def test_a_mask_of_other_first_weights_is_doubted(where):
    report = rankwise.verify(partial(masked, where), 2)
    assert_inconclusive(report, "test_anchors_and_masks.py:", "own first weights")
    assert_equal(rankwise.verify(partial(masked, where, seed=int), 2))


def test_that_doubt_hides_no_factor():
    assert root_of(rankwise.verify(partial(masked, "weight", factor=2), 2)).factor == 2


class Split(nn.Module):
    def __init__(self, has_own_seeds):
        super().__init__()
        if has_own_seeds:
            torch.manual_seed(rank() + world())
            up, down = torch.randn(24 // world(), 12), torch.randn(5, 24 // world())
        else:
            up, down = mine(torch.randn(24, 12)), mine(torch.randn(5, 24), 1)
        self.up, self.down = nn.Parameter(up / 4), nn.Parameter(down / 4)

    def forward(self, x):
        return Sum.apply((x @ self.up.T).tanh() @ self.down.T)


def same_batch(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(8, 12, generator=generator), torch.randint(5, (8,), generator=generator)


def pruned(method, has_own_seeds=False, batch=whole_batch, **options):
    model = Split(has_own_seeds)
    method(model, "up", 0.5)
    train(lambda: model, batch=batch, wrap=lambda model: model, **options)


def prune_as_one(model, name, amount):
    own = getattr(model, name).detach().abs()
    dist.all_gather(parts := [torch.empty_like(own) for _ in range(world())], own)
    prune.custom_from_mask(model, name, own > torch.cat(parts).quantile(amount))


def test_shards_that_are_pruned_apart():
    apart = partial(pruned, prune.l1_unstructured)
    assert "first value of up_mask" in str(rankwise.verify(apart, 2))
    apart = partial(apart, batch=same_batch)
    assert_inconclusive(rankwise.verify(apart, 2), "up_mask differs", "--place")
    assert root_of(rankwise.verify(apart, 2, place=["up_mask=0"])).name == "up_mask"
    assert_equal(rankwise.verify(partial(pruned, prune_as_one), 2))


@pytest.mark.parametrize("method", [prune.random_unstructured, prune_as_one])
def test_masks_that_come_of_each_ranks_own_draws(method):
    def before_step(model, optimizer, step):
        model.down.grad *= world()

    assert_equal(rankwise.verify(partial(pruned, method, True), 2))
    assert root_of(rankwise.verify(partial(pruned, method, True, before_step=before_step), 2))
