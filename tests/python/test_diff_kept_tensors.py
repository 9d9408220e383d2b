"""The float64 run of a program that keeps tensors which share memory with its model."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from free_runs import diff_runs
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_reduce
from torch.nn.parallel import DistributedDataParallel
from torch_releases import FSDP2_ON_CPU
from zoo.model import my_share

pytestmark = pytest.mark.slow


def regressor():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))


def late_penalty(output, step, is_faulty):
    """It is zero in the first step, so only the later ones show a rank's own mean."""
    mean = output.mean(0) if is_faulty else all_reduce(output.mean(0)) / dist.get_world_size()
    return 0.05 * step * mean.square().sum()


def with_a_teacher(wrap, is_faulty):
    student = regressor()
    teacher = regressor().requires_grad_(False)
    wrapped = wrap(student, teacher)
    kept = list(teacher.state_dict().values())
    optimizer = torch.optim.AdamW(student.parameters())
    for step in range(3):
        x = my_share(torch.randn(16, 8))
        with torch.no_grad():
            target = teacher(x)
        output = wrapped(x)
        (F.mse_loss(output, target) + late_penalty(output, step, is_faulty)).backward()
        optimizer.step()
        optimizer.zero_grad()
        for old, new in zip(kept, student.parameters(), strict=True):
            old.lerp_(new.detach(), 0.004)


def replicated(student, teacher):
    return DistributedDataParallel(student)


def sharded(student, teacher):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(teacher, mesh=mesh, reshard_after_forward=True)
    return fully_shard(student, mesh=mesh)


def with_flat_gradients(is_faulty):
    model = regressor()
    sizes = [weight.numel() for weight in model.parameters()]
    flat = torch.zeros(sum(sizes))
    for weight, part in zip(model.parameters(), flat.split(sizes), strict=True):
        weight.grad = part.view_as(weight)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(3):
        flat.zero_()
        x, y = map(my_share, torch.randn(2, 16, 8))
        output = model(x)
        (F.mse_loss(output, y) + late_penalty(output, step, is_faulty)).backward()
        dist.all_reduce(flat.div_(dist.get_world_size()))
        optimizer.step()


def with_a_kept_buffer(is_faulty):
    model = regressor()
    model.register_buffer("shift", shift := torch.ones(8))
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.AdamW(model.parameters())
    for step in range(3):
        x, y = map(my_share, torch.randn(2, 16, 8))
        output = wrapped(x) + model.shift
        (F.mse_loss(output, y) + late_penalty(output, step, is_faulty)).backward()
        optimizer.step()
        optimizer.zero_grad()
        shift.mul_(0.98)


@pytest.mark.parametrize(
    "train",
    [
        partial(with_a_teacher, replicated),
        pytest.param(partial(with_a_teacher, sharded), marks=FSDP2_ON_CPU),
        with_flat_gradients,
        with_a_kept_buffer,
    ],
)
def test_later_steps_stay_sharp(train):
    report = diff_runs(partial(train, False), 2)
    assert report and not report.unchecked, str(report)
    assert diff_runs(partial(train, True), 2).findings[0].step == 2
