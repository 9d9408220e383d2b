"""`rankwise diff` on recordings of what programs do to weights and state outside the optimizer."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from free_runs import diff_runs
from regression import regressor
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from zoo.model import my_share


def backward(model, dtype=torch.float32):
    x, y = torch.randn(2, 16, 12).to(dtype)
    F.mse_loss(model(my_share(x)), my_share(y)).backward()


def train(after=None, steps=lambda step: True):
    model = regressor()
    model[2].bias.requires_grad_(False)
    wrapped = DistributedDataParallel(model)
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in (1, 2, 3):
        backward(wrapped)
        if steps(step):
            optimizer.step()
        model.zero_grad()
        if after:
            with torch.no_grad():
                after(model, optimizer)


def root_of(candidate, reference):
    report = diff_runs(candidate, 2, reference=reference)
    assert report.verdict == "diverged", report
    return report.findings[0]


@pytest.mark.parametrize(
    ("change", "name", "cause"),
    [
        (lambda m, o: m[0].weight.clamp_(-0.28, 0.28), "0.weight", "unknown"),
        (lambda m, o: m[0].weight.mul_(0.9999), "0.weight", "scaled"),
        (lambda m, o: m[2].bias.lerp_(m[0].bias[:12], 0.01), "2.bias", "not_updated"),
        (
            lambda m, o: o.state[m[0].bias]["momentum_buffer"].zero_(),
            "0.bias.momentum_buffer",
            "unknown",
        ),
    ],
    ids=["clamp", "decay", "average", "reset"],
)
def test_a_change_by_hand_must_happen_in_both_runs(change, name, cause):
    honest = partial(train, change)
    report = diff_runs(honest, 2)
    assert report, report
    root = root_of(train, honest)
    assert (root.step, root.name, root.cause) == (1, f"module.{name}", cause)
    root = root_of(honest, train)
    assert (root.step, root.name) == (1, f"module.{name}")


def test_state_that_one_run_drops_is_never_equal():
    forgetful = partial(train, lambda model, optimizer: optimizer.state.clear())
    root = root_of(forgetful, train)
    assert (root.step, root.kind, root.cause) == (1, "state", "missing")
    assert not diff_runs(train, 2, reference=forgetful)


def test_another_change_by_hand_is_a_finding_if_gross_and_else_a_doubt():
    def normalized(dim=1, corner=0.0):
        def change(model, optimizer):
            model[0].weight.copy_(F.normalize(model[0].weight, dim=dim))
            model[0].weight[0, 0] += corner

        return partial(train, change)

    root = root_of(normalized(dim=0), normalized())
    assert (root.step, root.kind, root.name) == (1, "update", "module.0.weight")
    report = diff_runs(normalized(corner=0.01), 2, reference=normalized())
    assert report.verdict == "inconclusive", report
    assert report.notes[0].startswith("step 1: the update of module.0.weight could not be replayed")


def test_state_is_still_replayed_beside_a_change_by_hand():
    def clamp(gain, model, optimizer):
        model[0].weight.clamp_(-0.28, 0.28)
        optimizer.state[model[0].weight]["momentum_buffer"] *= gain

    root = root_of(partial(train, partial(clamp, 2)), partial(train, partial(clamp, 1)))
    assert (root.step, root.name) == (1, "module.0.weight.momentum_buffer")


def test_a_running_mean_of_a_weight_that_only_rounding_moves():
    def averaged():
        model = nn.Sequential(nn.Linear(12, 12), nn.Softmax(0))
        model[0].register_parameter("mean", nn.Parameter(model[0].bias.clone(), False))
        optimizer = optim.Adam(model.parameters(), lr=0.01)
        for _ in range(3):
            x, y = torch.randn(2, 16, 12)
            order = torch.arange(16).roll(dist.get_world_size())
            F.mse_loss(model(x[order]), y[order]).backward()
            optimizer.step()
            optimizer.zero_grad()
            model[0].mean.lerp_(model[0].bias.detach(), 0.1)

    report = diff_runs(averaged, 2)
    assert report, report


def test_the_only_step_of_a_program_without_an_optimizer():
    def descend(rate):
        model = DistributedDataParallel(regressor())
        backward(model)
        for weight in model.parameters():
            weight.detach().sub_(rate * weight.grad)

    report = diff_runs(partial(descend, 0.1), 2)
    assert report, report
    assert root_of(partial(descend, 0.2), partial(descend, 0.1)).factor == 2


def with_masters(copies_back, dtype=torch.bfloat16):
    model = regressor().to(dtype)
    masters = [nn.Parameter(weight.detach().float().clone()) for weight in model.parameters()]
    optimizer = optim.AdamW(masters, lr=3e-4)
    wrapped = DistributedDataParallel(model)
    for _ in range(3):
        backward(wrapped, dtype)
        for master, weight in zip(masters, model.parameters(), strict=True):
            master.grad = weight.grad.float() if dtype.itemsize < 4 else weight.grad.clone()
        optimizer.step()
        model.zero_grad()
        for master, weight in zip(masters, model.parameters(), strict=True):
            if copies_back:
                weight.detach().copy_(master.detach())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_master_weights_must_be_copied_back_even_where_the_step_is_within_rounding(dtype):
    honest = partial(with_masters, True, dtype)
    report = diff_runs(honest, 2)
    assert report, report
    root = root_of(partial(with_masters, False, dtype), honest)
    assert (root.step, root.name, root.cause) == (1, "module.0.weight", "not_updated")


@pytest.mark.parametrize(
    ("steps", "step", "ranks"),
    [(lambda step: step != 2, 2, [0, 1]), (lambda step: dist.get_rank() == 0, 1, [1])],
    ids=["one step", "one rank"],
)
def test_a_step_that_is_left_out_is_the_root(steps, step, ranks):
    root = root_of(partial(train, steps=steps), train)
    assert (root.step, root.kind, root.cause, root.ranks) == (step, "update", "not_updated", ranks)
