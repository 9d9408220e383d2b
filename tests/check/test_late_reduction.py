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
from torch import nn, optim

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
        weight = nn.Parameter(torch.zeros(1))
        optimizer = optim.Adam([weight])
        (weight * mine(torch.arange(1.0, 5.0))).mean().backward()
        optimizer.step()

    assert root_of(diff_runs(program, 2, calibrate=False)).cause == "unreduced"


def test_weights_that_are_alike_must_still_be_right():
    program = averaging(momentum, take_first_ranks_weights)
    assert root_of(rankwise.verify(program, 2)).kind == "update"
    assert root_of(diff_runs(program, 2)).cause == "unreduced"


def reduce_to_first_rank(model, optimizer, step, divisor=None):
    for weight in model.parameters():
        dist.reduce(weight.grad, 0)
        if dist.get_rank() == 0:
            weight.grad /= divisor or world()


def test_a_broadcast_may_overwrite_the_steps_of_ranks_without_the_gradient():
    program = partial(train_unwrapped, before_step=reduce_to_first_rank)
    honest = partial(program, after_step=take_first_ranks_weights)
    assert_inconclusive(rankwise.verify(honest, 2), "only some ranks", "same weights")
    assert_inconclusive(diff_runs(honest, 2), "not reduced where the update takes it")
    assert root_of(rankwise.verify(program, 2)).kind == "gradient"
    assert root_of(diff_runs(program, 2)).kind == "gradient"
    summed = partial(honest, before_step=partial(reduce_to_first_rank, divisor=1))
    assert root_of(rankwise.verify(summed, 2)).kind == "gradient"
    assert root_of(diff_runs(summed, 2)).kind == "gradient"


def clipping_the_sum(limit_of_sum):
    def before_step(model, optimizer, step):
        sum_gradients(model, optimizer, step)
        nn.utils.clip_grad_norm_(model.parameters(), limit_of_sum())
        for weight in model.parameters():
            weight.grad /= world()

    return partial(train_unwrapped, before_step=before_step, loss=lambda *a: classify(*a) / 10)


@pytest.mark.parametrize("compare", [rankwise.verify, diff_runs])
def test_the_sum_may_be_clipped_at_a_limit_that_is_as_much_higher(compare):
    assert_equal(compare(clipping_the_sum(lambda: 0.01 * world()), 2))
    assert compare(clipping_the_sum(lambda: 0.01 * world() ** 1.001), 2).verdict == "diverged"


@pytest.mark.parametrize("compare", [rankwise.verify, diff_runs])
def test_a_clip_by_hand_need_not_add_torchs_guard_to_the_norm(compare):
    def program(limit):
        def before_step(model, optimizer, step):
            if world() == 1:
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
                return
            norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
            for weight in model.parameters():
                weight.grad *= limit / norm

        train(batch=shared_batch, loss=lambda *a: classify(*a) / 10, before_step=before_step)

    assert_equal(compare(partial(program, 0.01), 2))
    assert compare(partial(program, 0.01001), 2).verdict == "diverged"


def test_a_blunter_look_after_the_clip_does_not_excuse_a_gradient_before_it():
    def build():
        return nn.Sequential(nn.Linear(12, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 5))

    def before_step(model, optimizer, step):
        model[2].bias.grad[0] += 1.2e-5 * model[2].bias.grad.norm() * (world() - 1)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    program = partial(train, build, shared_batch, before_step=before_step, steps=1)
    assert root_of(diff_runs(program, 2)).name == "2.bias"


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
