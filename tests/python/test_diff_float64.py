"""Programs that need care to be run in float64."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from free_runs import diff_runs
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from zoo.model import my_share

import rankwise

pytestmark = pytest.mark.slow


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(16, 16), nn.Linear(16, 16), middle

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


def train(middle, scale=1, optimizer=torch.optim.AdamW):
    model = DistributedDataParallel(Net(middle()))
    optimizer = optimizer(model.parameters())
    for x in torch.randn(3, 32, 16):
        loss = model(my_share(x)).square().mean()
        (loss * (scale if dist.get_world_size() > 1 else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()


def masked_wholly(x, narrowed=torch.clone):
    return x * narrowed(x + torch.finfo(x.dtype).min).softmax(1, dtype=torch.float32).to(x.dtype)


def noisy(x):
    return x + my_share(torch.randn(32, 16, dtype=x.dtype))


def sampled(x):
    return x + my_share(torch.distributions.Normal(x.new_zeros(32, 16), 1).rsample())


def grouped(x):
    weights = torch.eye(16, dtype=x.dtype).flip(0)[None]
    return torch.nn.functional.grouped_mm(x[None], weights)[0]


class Fourier(nn.Module):
    def __init__(self):
        super().__init__()
        self.modes = nn.Parameter(torch.randn(9, 9, dtype=torch.complex64))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x) @ self.modes)


RECENT = pytest.mark.skipif(torch.__version__ < "2.11", reason="older CPU builds cannot run it")


@pytest.mark.parametrize(
    "middle",
    [
        pytest.param(lambda: masked_wholly, id="mask"),
        pytest.param(lambda: noisy, id="noise"),
        pytest.param(lambda: sampled, id="rsample"),
        pytest.param(lambda: grouped, id="grouped", marks=RECENT),
        pytest.param(Fourier, id="complex", marks=RECENT),
    ],
)
def test_the_noise_is_measured_all_the_same(middle):
    report = diff_runs(partial(train, middle), 2)
    assert report, report
    assert report.sensitivity < 1e-5
    assert diff_runs(partial(train, middle, 1.05), 2).verdict == "diverged"


def test_a_float64_run_that_overflows_is_left_out():
    def middle():
        return partial(masked_wholly, narrowed=lambda scores: scores.detach().float() + 0 * scores)

    report = diff_runs(partial(train, middle), 2)
    assert report, report
    assert "the calibration run was left out" in str(report)
    assert diff_runs(partial(train, middle, 1.05), 2).verdict == "diverged"


class InABasis(torch.optim.Optimizer):
    def __init__(self, weights, shrinks=1):
        super().__init__(weights, {})
        self.signs = torch.tensor([1.0, (-1.0) ** dist.get_world_size()]).repeat(8)
        self.signs[0] = shrinks ** (dist.get_world_size() - 1)

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"][::2]:
            mean = self.state[weight].setdefault("exp_avg", torch.zeros_like(weight))
            weight -= 0.1 * mean.lerp_(weight.grad * self.signs, 0.1) / self.signs


def test_state_may_lie_in_a_basis_with_other_signs():
    report = diff_runs(partial(train, nn.Tanh, optimizer=InABasis), 2)
    assert report, report
    assert "first.weight.exp_avg" in report.unchecked
    shrunk = diff_runs(partial(train, nn.Tanh, optimizer=partial(InABasis, shrinks=0.5)), 2)
    assert shrunk.findings[0].kind == "state"


class Narrow(nn.Linear):
    def __init__(self, cast):
        super().__init__(16, 16)
        self.cast = cast

    def forward(self, x):
        return nn.functional.linear(self.cast(x), self.cast(self.weight)).to(x.dtype) + self.bias


@pytest.mark.parametrize("cast", [torch.Tensor.half, lambda it: it.to(dtype=torch.bfloat16)])
def test_the_rounding_of_a_models_own_casts_is_measured(cast):
    report = diff_runs(partial(train, partial(Narrow, cast)), 2)
    assert report, report
    assert report.sensitivity < 0.1
    assert diff_runs(partial(train, partial(Narrow, cast), 2), 2).findings[0].cause == "scaled"


def test_a_mask_that_is_sampled_from_the_output_stays_as_in_fp32():
    def train():
        model = nn.Linear(8, 8)
        output = model(torch.randn(16, 8))
        F.mse_loss(output, output.detach().sigmoid().bernoulli()).backward()
        torch.optim.SGD(model.parameters()).step()

    report = diff_runs(train, 1)
    assert report and report.sensitivity < 1e-5, str(report)


@pytest.mark.parametrize("judge", [rankwise.verify, diff_runs])
def test_the_default_epsilon_of_an_rms_norm_is_no_noise(judge):
    def program(factor):
        model = nn.Sequential(nn.Linear(8, 16, bias=False), nn.RMSNorm(16), nn.Linear(16, 4))
        wrapped, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters())
        loss = wrapped(my_share(0.01 * torch.randn(8, 8))).square().mean()
        (loss * (factor if dist.get_world_size() > 1 else 1)).backward()
        optimizer.step()

    report = judge(partial(program, 1), 2)
    assert report, report
    assert report.sensitivity < 1e-5
    assert judge(partial(program, 1.001), 2).verdict == "diverged"
