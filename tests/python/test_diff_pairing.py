"""Recordings in which names, first values or the last gradient of a step do not tell all."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from free_runs import diff_runs
from regression import loss_of, regressor
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel
from zoo.model import my_share

pytestmark = pytest.mark.slow


def is_parallel():
    return dist.get_world_size() > 1


def tower():
    return nn.Sequential(nn.Linear(12, 24), nn.LayerNorm(24), nn.Tanh(), nn.Linear(24, 12))


def batch():
    return map(my_share, torch.randn(2, 16, 12))


def step_on_mean(optimizer, summed=()):
    for weight in optimizer.param_groups[0]["params"]:
        dist.all_reduce(weight.grad)
        weight.grad /= 1 if any(weight is it for it in summed) else dist.get_world_size()
    optimizer.step()
    optimizer.zero_grad()


def assert_equal(report):
    assert report, str(report)


def root_of(report):
    assert report.verdict == "diverged", str(report)
    return report.findings[0]


def one_optimizer_for_each_loss(faulty):
    model = tower()
    weights = list(model.parameters())
    optimizers = [optim.Adam(weights, lr=1e-5) for _ in range(2)]
    for _ in range(3):
        x, y = batch()
        output = model(x)
        losses = F.mse_loss(output, y), output.square().mean()
        gradients = [torch.autograd.grad(loss, weights, retain_graph=True) for loss in losses]
        for turn, optimizer in enumerate(optimizers):
            for weight, gradient in zip(weights, gradients[turn], strict=True):
                weight.grad = gradient
            step_on_mean(optimizer, summed=weights * (turn == faulty))


def test_each_optimizer_of_a_weight_must_get_its_gradient():
    assert_equal(report := diff_runs(partial(one_optimizer_for_each_loss, None), 2))
    assert "the settings and state of all but a weight's last optimizer" in report.unchecked
    for faulty in range(2):
        finding = root_of(diff_runs(partial(one_optimizer_for_each_loss, faulty), 2))
        assert (finding.step, finding.cause) == (1, "scaled")
        assert ("optimizer 1" in finding.detail) == (faulty == 0)


def two_towers(are_clones, is_faulty):
    query, key = tower(), tower()
    if are_clones:
        key.load_state_dict(query.state_dict())
    optimizer = optim.Adam([*query.parameters(), *key.parameters()])
    for _ in range(3):
        x, y = batch()
        if is_parallel():
            keys, queries = key(y), query(x)
        else:
            queries, keys = query(x), key(y)
        F.mse_loss(queries, 2 * keys).backward()
        step_on_mean(optimizer, summed=[key[0].weight] * is_faulty)


@pytest.mark.parametrize("are_clones", [False, True])
def test_models_that_are_first_called_in_another_order(are_clones):
    assert_equal(diff_runs(partial(two_towers, are_clones, False), 2))
    finding = root_of(diff_runs(partial(two_towers, are_clones, True), 2))
    assert (finding.name, finding.cause) == ("Sequential#2.0.weight", "scaled")


def learnt_loss_weights(is_faulty):
    model, scales = tower(), [nn.Parameter(torch.zeros(())) for _ in range(2)]
    optimizer = optim.Adam([*model.parameters(), *scales[:: -1 if is_parallel() else 1]])
    for _ in range(3):
        x, y = batch()
        losses = F.mse_loss(output := model(x), y), output.square().mean()
        sum(loss * (-it).exp() + it for loss, it in zip(losses, scales, strict=True)).backward()
        step_on_mean(optimizer, summed=scales[:1] * is_faulty)


def test_bare_parameters_that_start_alike_and_are_listed_in_another_order():
    assert_equal(diff_runs(partial(learnt_loss_weights, False), 2))
    assert not diff_runs(partial(learnt_loss_weights, True), 2)


class GatedFromZero(nn.Module):
    def __init__(self):
        super().__init__()
        gate, up = torch.randn(2, 24, 12)
        self.gate_up = nn.Parameter(torch.cat([my_share(gate), my_share(up)]) / 4)
        self.down = nn.Parameter(torch.zeros(12, len(self.gate_up) // 2))

    def forward(self, x):
        gate, up = F.linear(x, self.gate_up).chunk(2, -1)
        term = F.linear(F.silu(gate) * up, self.down)
        dist.all_reduce(total := term.detach().clone())
        return term + (total - term.detach())


def test_a_shard_of_zeros_is_not_cut_as_its_fused_neighbour():
    def train():
        model = GatedFromZero()
        optimizer = optim.AdamW(model.parameters(), lr=0.01)
        for x, y in torch.randn(3, 2, 16, 12):
            F.mse_loss(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_equal(diff_runs(train, 2))


def test_bare_parameters_that_ranks_share_out_are_no_alarm():
    def program():
        rank, world = dist.get_rank(), dist.get_world_size()
        model, gains = regressor(), [nn.Parameter(torch.tensor(value)) for value in (0.5, 2.0)]
        weights = [*model.parameters(), *gains]
        optimizer = optim.Adam(weights[rank::world])
        (loss_of(model) * gains[0] * gains[1]).backward()
        for weight in weights:
            dist.all_reduce(weight.grad.div_(world))
        optimizer.step()
        for index, weight in enumerate(weights):
            dist.broadcast(weight.data, index % world)

    assert diff_runs(program, 2).verdict == "inconclusive"


def test_an_oblong_weight_may_be_stored_transposed():
    class InputsFirst(nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.weight, self.bias = nn.Parameter(linear.weight.data.T.clone()), linear.bias

        def forward(self, x):
            return x @ self.weight + self.bias

    def program():
        model = regressor()
        if dist.get_world_size() == 1:
            model[0] = InputsFirst(model[0])
        loss_of(DistributedDataParallel(model)).backward()

    report = diff_runs(program, 2)
    assert report.verdict == "inconclusive", report
    assert "0.weight" in report.notes[0]
