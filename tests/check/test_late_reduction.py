"""Programs whose gradients are not the reference's, and whose updates make up for that."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from free_runs import diff_runs
from loops import (
    assert_equal,
    assert_inconclusive,
    classify,
    mine,
    mlp,
    root_of,
    shared_batch,
    train,
    world,
)
from torch import optim

import rankwise

pytestmark = pytest.mark.slow

train_unwrapped = partial(train, batch=shared_batch, wrap=lambda model: model)


def average_weights(model, optimizer, step):
    for weight in model.parameters():
        dist.all_reduce(weight.data.div_(world()))


def take_first_ranks_weights(model, optimizer, step):
    for weight in model.parameters():
        dist.broadcast(weight.data, 0)


def sum_gradients(model, optimizer, step):
    for weight in model.parameters():
        dist.all_reduce(weight.grad)


def averaging(optimizer, after_step=average_weights, steps=3):
    return partial(train_unwrapped, optimizer=optimizer, after_step=after_step, steps=steps)


def summing(optimizer):
    return partial(train_unwrapped, optimizer=optimizer, before_step=sum_gradients)


momentum = partial(optim.SGD, lr=0.1, momentum=0.9)


def test_ranks_may_average_their_weights_in_place_of_their_gradients():
    assert_equal(rankwise.verify(averaging(momentum), 2))
    assert_equal(rankwise.verify(averaging(momentum, steps=5), 2, steps=(3, 4)))
    assert_inconclusive(diff_runs(averaging(momentum), 2), "not reduced where the update takes it")


def test_the_rate_may_make_up_for_summed_gradients():
    program = summing(lambda weights: momentum(weights, lr=0.1 / world()))
    assert_inconclusive(rankwise.verify(program, 2), "2 times", "the rate is lower")
    assert_inconclusive(diff_runs(program, 2), "is scaled where the update takes it")


WRONG = {
    "adam's weights averaged": (averaging(optim.Adam), "unreduced"),
    "summed at the whole rate": (summing(momentum), "scaled"),
    "summed for adam": (summing(lambda weights: optim.Adam(weights, 0.1 / world())), "scaled"),
    "decay divided too": (
        summing(lambda weights: momentum(weights, lr=0.1 / world(), weight_decay=0.1)),
        "scaled",
    ),
}


@pytest.mark.parametrize(("program", "cause"), WRONG.values(), ids=WRONG)
def test_an_update_that_does_not_make_up_for_the_gradients_excuses_nothing(program, cause):
    assert root_of(rankwise.verify(program, 2)).cause == cause
    assert root_of(diff_runs(program, 2)).cause == cause


def test_adams_first_step_may_be_right_by_its_sign_alone():
    def program():
        weight = torch.nn.Parameter(torch.zeros(1))
        optimizer = optim.Adam([weight])
        (weight * mine(torch.arange(1.0, 5.0))).mean().backward()
        optimizer.step()

    assert root_of(diff_runs(program, 2, calibrate=False)).cause == "unreduced"


def test_weights_that_are_alike_must_still_be_right():
    program = averaging(momentum, take_first_ranks_weights)
    assert root_of(rankwise.verify(program, 2)).kind == "update"
    assert root_of(diff_runs(program, 2)).cause == "unreduced"


def check_by_hand(change, before_update=lambda *_: None):
    def program():
        model = mlp()
        for step in range(3):
            classify(model, shared_batch(step)).backward()
            before_update(model, None, step)
            with torch.no_grad():
                for weight in model.parameters():
                    weight.sub_(change(weight.grad), alpha=0.1)
            model.zero_grad()

    return rankwise.verify(program, 2)


def test_an_update_by_hand_may_reduce_a_copy():
    def mean(gradient):
        dist.all_reduce(copy := gradient / world())
        return copy

    assert_equal(check_by_hand(mean))
    assert root_of(check_by_hand(torch.clone)).cause == "unreduced"


def test_an_update_by_hand_may_divide_summed_gradients():
    assert_inconclusive(check_by_hand(lambda total: total / world(), sum_gradients), "2 times")
    assert root_of(check_by_hand(torch.clone, sum_gradients)).cause == "scaled"
