"""`rankwise diff` where a step is not one update of every weight."""

from functools import partial

import torch
import torch.distributed as dist
from free_runs import diff_runs
from torch import nn, optim


def side_by_side(steps_together):
    models = [nn.Linear(12, 4), nn.Linear(12, 1)]
    own = models[dist.get_rank() :: dist.get_world_size()]
    optimizers = [optim.Adam(model.parameters()) for model in own]
    for _ in range(3):
        x = torch.randn(16, 12)
        for model, optimizer in zip(own, optimizers, strict=True):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            if not steps_together:
                optimizer.step()
        for optimizer in optimizers if steps_together else ():
            optimizer.step()


def test_ranks_that_each_train_another_model():
    report = diff_runs(partial(side_by_side, False), 2)
    assert report.verdict == "inconclusive"
    assert "cannot be paired" in report.notes[0]
    assert diff_runs(partial(side_by_side, True), 2)


def test_a_run_that_steps_in_turns_what_the_reference_steps_together():
    report = diff_runs(partial(side_by_side, False), 1, reference=partial(side_by_side, True))
    assert report.verdict == "inconclusive"
    assert "cannot be paired" in report.notes[0]


def test_one_rank_may_log_a_metric_between_two_optimizers():
    def run():
        model = nn.Linear(12, 4)
        optimizers = [optim.Adam([weight]) for weight in model.parameters()]
        for _ in range(3):
            model.zero_grad()
            (y := model(torch.randn(16, 12))).square().mean().backward()
            optimizers[0].step()
            if dist.get_rank() == 0:
                with torch.no_grad():
                    nn.MSELoss()(y, y)
            optimizers[1].step()

    assert diff_runs(run, 2)


def gated(steps, dtype=torch.float32):
    model = nn.Sequential(nn.Linear(12, 8, bias=False), nn.Linear(8, 4, bias=False)).to(dtype)
    nn.init.zeros_(model[1].weight)
    optimizer = optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        (model(torch.randn(16, 12).to(dtype)) - 1).square().mean().backward()
        optimizer.step()


def test_a_gradient_that_stays_zero_is_listed():
    assert (
        "check more steps" in diff_runs(partial(gated, 1), 2).unchecked["the gradient of 0.weight"]
    )
    assert not diff_runs(partial(gated, 2), 2).unchecked


def test_the_sensitivity_covers_a_gradient_that_begins_in_a_later_step():
    first, both = (diff_runs(partial(gated, steps, torch.bfloat16), 2) for steps in (1, 2))
    assert both.sensitivity > first.sensitivity
