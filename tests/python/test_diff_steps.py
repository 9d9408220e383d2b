"""`rankwise diff` where a step is not one update of every weight."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from free_runs import diff_runs
from regression import loss_of, regressor
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel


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


def test_a_later_step_that_is_blunt_is_named():
    def converged():
        model = regressor()
        optimizer = optim.SGD(model.parameters())
        for weight in (1, 0):
            optimizer.zero_grad()
            (weight * model(torch.randn(16, 12)).square().mean()).backward()
            optimizer.step()

    report = diff_runs(converged, 2)
    assert report, report
    assert "could pass though wrong" in report.unchecked["the gradients of step 2"]


def test_a_model_that_is_first_trained_in_a_later_step():
    def in_turns():
        models = [DistributedDataParallel(regressor()) for _ in range(3)]
        for model in models:
            loss_of(model).backward()
            optim.Adam(model.parameters()).step()
            model.zero_grad()

    report = diff_runs(in_turns, 2)
    assert report, report


def with_scaler(scale, fused):
    model = DistributedDataParallel(regressor())
    optimizer = optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.GradScaler("cpu", init_scale=scale, backoff_factor=2.0**-20)
    for _ in range(3):
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_is_equal_unless_it_skips_a_step(fused):
    report = diff_runs(partial(with_scaler, 2.0**10, fused), 2)
    assert report, report
    assert not any("replay" in note for note in report.notes)
    report = diff_runs(partial(with_scaler, 2.0**30, fused), 2)
    assert report.verdict == "inconclusive", report
    assert "lower init_scale" in report.notes[0]


def test_a_copy_that_resumes_in_the_same_process_is_no_alarm():
    def run():
        model = regressor()
        optimizer = optim.AdamW(model.parameters())
        for _ in range(2):
            wrapped = DistributedDataParallel(model)
            loss_of(wrapped).backward()
            optimizer.step()
            optimizer.zero_grad()
            model, optimizer = copy.deepcopy((model, optimizer))

    report = diff_runs(run, 2)
    assert report.verdict == "inconclusive", str(report)
    assert "is first trained in step 2" in report.notes[0]


def test_a_run_that_ends_with_its_recording_while_the_reference_goes_on():
    def run(steps):
        model = DistributedDataParallel(regressor())
        optimizer = optim.SGD(model.parameters())
        for _ in range(steps):
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()

    report = diff_runs(partial(run, 3), 2, reference=partial(run, 6))
    assert report.verdict == "inconclusive"
    assert "the reference goes on" in report.notes[0]
    report = diff_runs(partial(run, 6), 2, reference=partial(run, 3))
    assert "the candidate's steps after step 3" in report.unchecked


def test_a_probe_that_rank_0_fits_and_the_reference_lacks():
    def program():
        model = DistributedDataParallel(regressor())
        optimizer = optim.Adam(model.parameters())
        for _ in range(3):
            loss_of(model).backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.random.fork_rng():
                if dist.get_world_size() > 1 and dist.get_rank() == 0:
                    probe = nn.Linear(4, 2)
                    probe(torch.ones(3, 4)).square().mean().backward()
                    optim.SGD(probe.parameters(), 0.1).step()

    report = diff_runs(program, 2)
    assert report.verdict == "inconclusive", report
    assert any("rank 0 takes it by itself" in note for note in report.notes)
