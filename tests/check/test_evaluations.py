"""A pass without gradients ends no step, whether it is an evaluation or the next step's teacher."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from free_runs import diff_runs
from loops import (
    assert_equal,
    assert_inconclusive,
    classify,
    gathered,
    mlp,
    own_batch,
    rank,
    root_of,
    shared_batch,
    train,
)
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import rankwise

pytestmark = pytest.mark.slow


def with_positions():
    model = mlp()
    model.register_buffer("positions", torch.arange(4.0))
    return model


def move_towards(average, model):
    for trailing, weight in zip(average.parameters(), model.parameters(), strict=True):
        trailing.lerp_(weight.detach(), 0.1)


def evaluating(build, evaluated, then=lambda model, step: None, steps=3):
    model = build()
    average = copy.deepcopy(model).requires_grad_(False)

    @torch.no_grad()
    def after_step(model, _, step):
        if rank() == 0:
            {"model": model, "average": average}[evaluated](torch.ones(4, 12).cumsum(0))
        move_towards(average, model)
        then(model, step)

    train(lambda: model, after_step=after_step, steps=steps)


@pytest.mark.parametrize("evaluated", ["model", "average"])
def test_one_rank_may_evaluate_before_all_move_their_average(evaluated):
    assert_equal(rankwise.verify(partial(evaluating, with_positions, evaluated), 2))


def test_that_evaluation_may_change_running_statistics():
    run = partial(evaluating, lambda: mlp(nn.BatchNorm1d(24)), "model")
    assert_equal(rankwise.verify(run, 2, accept=["batch_statistics"]))


def test_a_change_after_the_last_steps_evaluation_is_compared():
    def prune(model, step):
        if (step, rank()) == (3, 0):
            model[2].weight[0] = 0

    run = partial(evaluating, with_positions, "average", prune)
    assert_inconclusive(rankwise.verify(run, 2), "before it ended")
    finding = root_of(rankwise.verify(partial(run, steps=4), 2))
    assert (finding.step, finding.name, finding.cause) == (3, "2.weight", "replicas_differ")


@pytest.mark.parametrize("steps", [3, (3, 4)])
@pytest.mark.parametrize("teacher", ["model", "average"])
def test_a_teacher_may_come_first_and_feed_a_buffer(teacher, steps):
    def run():
        model = mlp()
        model.register_buffer("centre", torch.zeros(5))
        average = copy.deepcopy(model).requires_grad_(False)

        @torch.no_grad()
        def batch(step):
            x = own_batch(step)[0]
            targets = {"model": model, "average": average}[teacher](x.flip(1))
            model.centre.lerp_(gathered(targets).mean(0), 0.1)
            return x, targets

        train(
            lambda: model,
            batch,
            loss=lambda student, b: F.mse_loss(student(b[0]), b[1]),
            after_step=lambda *_: move_towards(average, model),
            steps=5,
        )

    assert_equal(rankwise.verify(run, 2, steps=steps))


class Tracking(nn.Linear):
    def __init__(self):
        super().__init__(12, 5)
        self.register_buffer("mean", torch.zeros(12))

    def forward(self, x):
        self.mean.lerp_(gathered(x).mean(0), 0.1)
        return super().forward(x)


def test_a_teachers_running_statistics_are_taken_before_the_next_batch():
    def run():
        teacher = Tracking().requires_grad_(False)

        @torch.no_grad()
        def batch(step):
            x = own_batch(step)[0]
            return x, teacher(x)

        train(batch=batch, loss=lambda model, b: F.mse_loss(model(b[0]), b[1]), steps=4)

    report = rankwise.verify(run, 2)
    assert_equal(report)
    assert "next batch" not in str(report)


def estimate_memory(model):
    with FakeTensorMode(allow_non_fake_inputs=True):
        model(torch.zeros(2, 12))
        stand_in = mlp()
        stand_in(torch.zeros(2, 12)).sum().backward()
        torch.optim.AdamW(stand_in.parameters()).step()


EXPORTS = {
    "make_fx": lambda model: make_fx(model)(torch.zeros(2, 12)),
    "fake": estimate_memory,
    "trace": lambda model: torch.jit.trace(model, torch.zeros(2, 12)),
    "meta": lambda model: copy.deepcopy(model).to("meta")(torch.zeros(2, 12, device="meta")),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("judge", [rankwise.verify, diff_runs])
@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
def test_one_rank_may_trace_its_model_before_and_after_a_step(export, judge):
    def run():
        model = mlp()

        def export_on_first(*_):
            if rank() == 0:
                export(model)

        export_on_first()
        train(lambda: model, shared_batch, after_step=export_on_first)

    assert_equal(judge(run, 2))


def fit_a_probe():
    probe = nn.Linear(12, 5)
    classify(probe, shared_batch(0)).backward()
    torch.optim.SGD(probe.parameters()).step()


def fit_a_temperature():
    temperature = nn.Parameter(torch.ones(1))
    (torch.arange(5) / temperature).logsumexp(0).backward()
    torch.optim.SGD([temperature]).step()


@pytest.mark.parametrize("fit", [fit_a_probe, fit_a_temperature])
def test_a_step_that_one_rank_takes_alone_is_no_alarm(fit):
    def run():
        train(batch=shared_batch, after_step=lambda *_: rank() == 0 and fit())

    assert_inconclusive(rankwise.verify(run, 2), "rank 0 takes step 2 by itself")


@pytest.mark.parametrize("judge", [rankwise.verify, diff_runs])
def test_one_ranks_warm_up_on_a_copy_is_no_alarm(judge):
    def run():
        model = mlp()
        if rank() == 0:
            spare = copy.deepcopy(model)
            spare(torch.zeros(2, 12)).sum().backward()
            torch.optim.SGD(spare.parameters(), 0.1).step()
        train(lambda: model, shared_batch)

    assert_inconclusive(judge(run, 2), "rank 0 takes", "by itself")


def stay_in_eval():
    train(
        lambda: mlp(nn.Dropout(0.2)),
        shared_batch,
        after_step=lambda model, *_: rank() == 0 and model.eval(),
    )


def test_a_rank_that_stays_in_evaluation_mode_is_named():
    report = rankwise.verify(stay_in_eval, 2)
    assert not report and "eval mode on rank 0 alone" in str(report)


def test_recordings_without_dropout_do_not_hide_a_ranks_mode():
    assert_inconclusive(diff_runs(stay_in_eval, 2, dropout=False), "step 2", "rank 1", "mode")
