"""What a program does by its count of examples comes at other steps in a world of one."""

import copy
from functools import partial

import pytest
import torch.nn.functional as F
from loops import assert_inconclusive, classify, loaded, mlp, own_batch, root_of, train, world
from torch import nn

import rankwise

pytestmark = pytest.mark.slow


def with_a_late_term(batch):
    seen = 0

    def loss(model, batch):
        nonlocal seen
        seen += world()
        output = model(batch[0])
        main = F.cross_entropy(output, batch[1])
        return main + output.square().mean() if seen > 3 else main

    train(batch=batch(), loss=loss)


def with_growing_dropout(batch):
    dropout = nn.Dropout(0.1)

    def grow(model, optimizer, step):
        dropout.p += 0.1 * world()

    train(partial(mlp, dropout), batch(), after_step=grow)


def with_a_target(batch):
    model = mlp()
    target = copy.deepcopy(model).requires_grad_(False)

    def loss(model, batch):
        return classify(model, batch) + F.mse_loss(model(batch[0]), target(batch[0]))

    def synchronise(model, optimizer, step):
        if step * world() % 4 == 0:
            target.load_state_dict(model.state_dict())

    train(lambda: model, batch(), loss, after_step=synchronise)


@pytest.mark.parametrize("program", [with_a_late_term, with_growing_dropout, with_a_target])
def test_a_schedule_may_depend_on_the_world_size_only_if_the_batch_does(program):
    report = rankwise.verify(partial(program, lambda: own_batch), 2)
    assert_inconclusive(report, "Give the reference the global batch size")
    assert root_of(rankwise.verify(partial(program, loaded), 2)).step == 2
