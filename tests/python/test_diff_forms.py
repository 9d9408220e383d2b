"""Honest programs whose recordings differ in form from the reference's, and their faulty twins."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from free_runs import diff_runs
from torch import nn, optim
from torch.distributed.nn.functional import all_gather
from torch.nn.parallel import DistributedDataParallel
from zoo.model import my_share

import rankwise
from rankwise._spawn import run_on_ranks
from rankwise._verify import compare


def clipped_by_shards(limit, is_summed=True):
    layer = nn.Linear(12, 8, bias=False)
    layer.weight = nn.Parameter(my_share(layer.weight.detach()).clone())
    optimizer = optim.SGD(layer.parameters(), 0.1)
    layer(torch.randn(16, 12)).square().sum().backward()
    square = nn.utils.clip_grad_norm_(layer.parameters(), limit) ** 2
    if is_summed:
        dist.all_reduce(square)
    layer.weight.grad /= square.sqrt()
    optimizer.step()


@pytest.mark.parametrize("limit", [float("inf"), 1e9])
def test_a_clip_that_cannot_bite_may_measure_a_shard(limit):
    report = diff_runs(partial(clipped_by_shards, limit), 2)
    assert report, report
    assert "the gradient norm of a clip that cannot bite" in report.unchecked
    assert diff_runs(partial(clipped_by_shards, limit, False), 2).findings[0].kind == "gradient"


def test_a_clip_that_may_yet_bite_must_have_the_whole_norm():
    assert diff_runs(partial(clipped_by_shards, 1000), 2).findings[0].kind == "grad_norm"


class Contrastive(nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.left, self.right, self.offset = nn.Linear(12, 4), nn.Linear(12, 4), offset

    def forward(self, x, y):
        left, right = torch.cat(all_gather(self.left(x))), torch.cat(all_gather(self.right(y)))
        return left @ right.T + self.offset * dist.get_world_size()


def on_a_sampler(offset):
    model = DistributedDataParallel(Contrastive(offset))
    x, y = torch.randn(2, 16, 12)[:, dist.get_rank() :: dist.get_world_size()]
    F.cross_entropy(model(x, y), torch.arange(16)).backward()


def test_a_gathered_output_may_have_its_rows_in_the_order_of_the_ranks():
    report = diff_runs(partial(on_a_sampler, 0), 2)
    assert report, report
    assert "The loss may hide that" in diff_runs(partial(on_a_sampler, 1), 2).notes[0]


def in_autocast(rate=lambda norm: 0.1, gain=1):
    model = nn.Sequential(nn.Linear(12, 24), nn.Tanh(), nn.Linear(24, 12))
    wrapped, optimizer = DistributedDataParallel(model), optim.SGD(model.parameters())
    for _ in range(3):
        x, y = map(my_share, torch.randn(2, 16, 12))
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.mse_loss(wrapped(x), y)
        (loss * gain ** dist.get_world_size()).backward()
        optimizer.param_groups[0]["lr"] = rate(float(model[0].weight.grad.norm()))
        optimizer.step()
        optimizer.zero_grad()


def recorded_without_activations(train, folder):
    torch.manual_seed(0)
    with rankwise.record(folder, activations=False):
        train()


@pytest.mark.parametrize(("gain", "verdict"), [(1, "equal"), (2, "diverged")])
def test_autocast_is_known_without_activations(tmp_path, gain, verdict):
    train = partial(in_autocast, gain=gain)
    for ranks in (1, 2):
        run_on_ranks(partial(recorded_without_activations, train, tmp_path / str(ranks)), ranks)
    report = compare(tmp_path / "1", tmp_path / "2", None)
    assert report.verdict == verdict, report


def test_an_uncalibrated_rate_may_have_the_noise_of_the_passes_unless_it_is_constant():
    report = diff_runs(partial(in_autocast, lambda norm: 0.01 / norm), 2, calibrate=False)
    assert report.verdict == "inconclusive", report
    assert "--calibrate tells" in report.notes[0]
    hasty = partial(in_autocast, lambda norm: 0.1 + 0.001 * dist.get_world_size())
    assert diff_runs(hasty, 2, calibrate=False).findings[0].mistake == "setting"
