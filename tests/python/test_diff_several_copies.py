"""Recordings with more untrained models than their classes tell apart."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from free_runs import diff_runs
from regression import loss_of, regressor
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.slow


class Parallel(nn.Sequential):
    pass


def steps(model):
    wrapped, optimizer = DistributedDataParallel(model), optim.AdamW(model.parameters(), 1e-2)
    for step in range(3):
        loss_of(wrapped).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield step


@torch.no_grad()
def follow(average, model, rate):
    for own, weight in zip(average.parameters(), model.parameters(), strict=True):
        own.lerp_(weight, rate)


def test_the_ranks_keep_the_model_that_they_built_theirs_from():
    def program(rate):
        whole = regressor()
        model = Parallel(*copy.deepcopy(whole)) if dist.get_world_size() > 1 else whole
        average = copy.deepcopy(model)
        for _ in steps(model):
            follow(average, model, rate)

    report = diff_runs(partial(program, 0.1), 2)
    assert report.verdict == "inconclusive", report
    assert "Parallel fits in its place" in report.notes[0]
    assert diff_runs(partial(program, 0.2), 2, partial(program, 0.1)).verdict == "diverged"


def test_one_rank_keeps_an_average_and_another_a_snapshot():
    def program():
        model = regressor()
        kept = {"average": copy.deepcopy(model)} if dist.get_rank() == 0 else {}
        for _ in steps(model):
            if "average" in kept:
                follow(kept["average"], model, 0.1)
            if dist.get_rank() == dist.get_world_size() - 1:
                kept["snapshot"] = copy.deepcopy(model)

    report = diff_runs(program, 2)
    assert report.verdict == "inconclusive", report


def test_averages_that_began_alike_could_be_swapped():
    def program():
        model = regressor()
        averages = [copy.deepcopy(model) for _ in range(2)]
        rates = (0.1, 0.01) if dist.get_world_size() > 1 else (0.01, 0.1)
        for _ in steps(model):
            for average, rate in zip(averages, rates, strict=True):
                follow(average, model, rate)

    assert "which untrained Sequential model is which" in diff_runs(program, 2).unchecked


def test_a_buffer_that_passes_far_beyond_its_noise_is_listed():
    def program(error):
        model = regressor()
        model.register_buffer("size", torch.zeros(24))

        def measure(module, inputs, output):
            model.size.copy_(output.detach().square().mean(0))
            dist.all_reduce(model.size.div_(dist.get_world_size()))
            model.size.mul_(1 + error * (dist.get_world_size() > 1))

        model[0].register_forward_hook(measure)
        list(steps(model))

    assert not diff_runs(partial(program, 0), 2).unchecked
    assert "more than its noise" in diff_runs(partial(program, 5e-6), 2).unchecked["size"]
