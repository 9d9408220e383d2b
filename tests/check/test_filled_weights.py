"""A first value is drawn or fixed as its values are, whatever lent it memory, a shape or a type."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from loops import assert_equal, mlp, rank, root_of, train, world
from peers import Sum
from torch import nn

import rankwise

pytestmark = pytest.mark.slow


def by_scatter(weight, values):
    dist.scatter(weight, [values] * world() if rank() == 0 else None)


def by_all_gather(weight, values):
    dist.all_gather(list(weight.chunk(world())), values.chunk(world())[rank()])


def by_all_to_all(weight, values):
    dist.all_to_all_single(weight, values.chunk(world())[rank()].repeat(world(), 1))


def by_reduce_scatter(weight, values):
    dist.reduce_scatter(weight, [values / world()] * world())


COLLECTIVES = [by_scatter, by_all_gather, by_all_to_all, by_reduce_scatter]
LENDERS = [
    lambda weight, values: weight.copy_(values.double().to(weight)),
    lambda weight, values: weight.copy_(values.double().type_as(weight)),
    lambda weight, values: weight.copy_(torch.zeros_like(weight).add_(values)),
    lambda weight, values: weight.copy_(weight.new_ones(24, 12) * values),
]


def verify(fill, make):
    def build():
        model = mlp()
        fill(model[0].weight.data, make())
        return model

    return rankwise.verify(partial(train, build), 2)


@pytest.mark.parametrize("fill", COLLECTIVES + LENDERS)
def test_a_checkpoint_must_match(fill):
    checkpoint = torch.arange(24 * 12.0).sin().view(24, 12)
    assert_equal(verify(fill, lambda: checkpoint))
    root = root_of(verify(fill, lambda: checkpoint / world()))
    assert (root.step, root.name) == (0, "0.weight")


@pytest.mark.parametrize("fill", COLLECTIVES)
def test_what_is_drawn_and_sent_is_followed(fill):
    def through_a_buffer(weight, values):
        fill(buffer := torch.empty(24, 12), values)
        weight.copy_(buffer)

    def draw():
        return torch.randn(24, 12, generator=torch.Generator().manual_seed(world()))

    assert_equal(verify(through_a_buffer, draw))


def test_only_its_owner_may_clear_a_row():
    class Table(nn.Module):
        def __init__(self, is_owner):
            super().__init__()
            self.head = nn.Linear(8, 5)
            generator = torch.Generator().manual_seed(rank())
            self.rows = nn.Parameter(torch.randn(20 // world(), 8, generator=generator))
            if is_owner:
                self.rows.data[0] = 0

        def forward(self, ids):
            is_mine = ids // len(self.rows) == rank()
            return self.head(Sum.apply(self.rows[ids % len(self.rows)] * is_mine[:, None]))

    def program(is_owner):
        ids = torch.arange(20)
        train(lambda: Table(is_owner()), lambda _: (ids, ids % 5), wrap=lambda model: model)

    assert_equal(rankwise.verify(partial(program, lambda: rank() == 0), 2))
    root = root_of(rankwise.verify(partial(program, lambda: True), 2))
    assert root.name == "rows" and "8 elements that the reference draws" in root.detail
