"""What following could hide or upset: seeds that are set again, blank shards, a row's place."""

from functools import partial

import pytest
import torch
from loops import (
    assert_equal,
    assert_inconclusive,
    classify,
    gathered,
    is_parallel,
    loaded,
    mine,
    mlp,
    rank,
    root_of,
    shared_batch,
    train,
    world,
)
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch_releases import FSDP2_ON_CPU

import rankwise

pytestmark = pytest.mark.slow


def test_ranks_that_draw_the_same_mask_in_every_step():
    def run(is_seeded_again):
        def loss(model, batch):
            if is_seeded_again():
                torch.manual_seed(rank())
            return classify(model, batch)

        train(lambda: mlp(nn.Dropout()), shared_batch, loss)

    assert_inconclusive(rankwise.verify(partial(run, is_parallel), 2), "in every step")
    assert_equal(rankwise.verify(partial(run, lambda: True), 2))


@FSDP2_ON_CPU
def test_a_shard_that_is_never_initialised():
    def run(drawing_ranks):
        model = fully_shard(mlp())
        torch.manual_seed(rank())
        shard = model[0].weight.detach().to_local().zero_()
        if rank() in drawing_ranks:
            shard.normal_(0, 0.2)
        train(lambda: model, wrap=lambda model: model)

    assert_equal(rankwise.verify(partial(run, (0, 1)), 2))
    finding = root_of(rankwise.verify(partial(run, (0,)), 2))
    assert (finding.name, finding.ranks) == ("0.weight", [1])
    assert "never initialised" in finding.detail


def by_strata(x):
    return x * mine(torch.linspace(0, 1, len(x) * world()))[:, None]


def with_neighbours(x):
    return 0.7 * x + 0.3 * mine(gathered(x).roll(1, 0))


@pytest.mark.parametrize("prepare", [by_strata, with_neighbours])
def test_a_rows_place_counts_and_the_sampler_deals_them_in_turns(prepare):
    def run(factor):
        def loss(model, batch):
            return classify(model, (prepare(batch[0]), batch[1])) * factor ** is_parallel()

        train(batch=loaded(), loss=loss)

    assert_inconclusive(rankwise.verify(partial(run, 1), 2), "rank after rank")
    assert rankwise.verify(partial(run, 1.1), 2).verdict == "diverged"
