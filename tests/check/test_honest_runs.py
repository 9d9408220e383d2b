"""Awkward runs that are right, and must raise no alarm in `check` or in `diff` on recordings."""

import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from free_runs import diff_runs
from loops import (
    assert_equal,
    assert_inconclusive,
    classify,
    is_parallel,
    mine,
    mlp,
    rank,
    root_of,
    shared_batch,
    train,
    world,
)
from reported import average_gradients, by_hand
from torch import nn, optim
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import rankwise

JUDGES = pytest.mark.parametrize("judge", [rankwise.verify, diff_runs], ids=["check", "diff"])
shared = partial(train, batch=shared_batch)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.q, self.k, self.v, self.o = (nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        layers = self.q, self.k, self.v
        heads = (layer(self.norm(x)).unflatten(2, (-1, 8)).transpose(1, 2) for layer in layers)
        return x + self.o(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


@JUDGES
def test_the_bias_of_keys_in_a_deep_model(judge):
    def split(model):
        mesh = dist.init_device_mesh("cpu", (world(),))
        for block in model:
            plan = {name: ColwiseParallel() for name in "qkv"} | {"o": RowwiseParallel()}
            parallelize_module(block, mesh, plan)
        return model

    run = partial(
        train,
        lambda: nn.Sequential(*(Block() for _ in range(8))),
        lambda step: torch.randn(4, 6, 16, generator=torch.Generator().manual_seed(step)),
        lambda model, x: model(x).sin().mean(),
        partial(optim.AdamW, foreach=False),
        split,
    )
    report = judge(run, 2)
    assert report, report
    assert "the gradient of 0.k.bias" in report.unchecked


class InTF32(TorchDispatchMode):
    """The operands of fp32 products keep 10 bits of their mantissa, as on a GPU."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def cut(x):
            is_cut = x.dtype == torch.float32 and x.dim() == 2
            return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(x.dtype) if is_cut else x

        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            args = map(cut, args)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    "judge",
    [rankwise.verify, diff_runs, partial(diff_runs, calibrate=False)],
    ids=["check", "diff", "uncalibrated"],
)
def test_tf32(judge):
    def run():
        with InTF32():
            shared(batch=lambda step: [*map(mine, whole_batch(step))])

    def whole_batch(step):
        generator = torch.Generator().manual_seed(step)
        return torch.randn(24, 12, generator=generator), torch.arange(24) % 5

    assert judge(run, 3).verdict != "diverged"


@JUDGES
@pytest.mark.parametrize(
    "options",
    [
        {"fused": True},
        {"capturable": True, "foreach": True},
        {"betas": (torch.tensor(0.9), torch.tensor(0.999))},
    ],
    ids=["fused", "capturable", "tensor betas"],
)
def test_another_kernel_of_adam(options, judge, monkeypatch):
    for name in ("adam", "adamw"):
        module, devices = sys.modules[f"torch.optim.{name}"], "_get_capturable_supported_devices"
        monkeypatch.setattr(module, devices, lambda *a, **k: ["cpu"], raising=False)
    run = partial(shared, optimizer=partial(optim.AdamW, **options))
    assert_equal(judge(run, 2, reference=shared))


@JUDGES
def test_fake_quantisation(judge):
    class Quantised(nn.Linear):
        def forward(self, x):
            x = x * (1 + 2**-22 * is_parallel())  # as another order of summing moves it
            return super().forward(x + (x.round() - x).detach())

    def batch(step):
        x = torch.randn(16, 12, generator=torch.Generator().manual_seed(step))
        x[0, 0] = 0.5
        return mine(x), mine(torch.arange(16) % 5)

    def build():
        first = nn.Linear(12, 12, bias=False)
        nn.init.eye_(first.weight)
        return nn.Sequential(first, Quantised(12, 5))

    assert_inconclusive(judge(partial(train, build, batch), 2), "quantiser")


@JUDGES
def test_replicas_may_differ_by_an_ulp_unless_determinism_was_asked_for(judge):
    def as_atomics_do(model, *_):
        average_gradients(model)
        gradient = model[0].weight.grad
        gradient[0] = gradient[0].nextafter(gradient[0] + rank())

    def run(is_deterministic):
        torch.use_deterministic_algorithms(is_deterministic)
        by_hand(before_step=as_atomics_do)

    assert_equal(judge(partial(run, False), 2))
    report = judge(partial(run, True), 2)
    assert root_of(report).cause == "replicas_differ"
    assert "and replicas must have the same bits" in str(report)


@JUDGES
def test_weights_may_be_gathered_by_the_next_forward_pass(judge):
    def build(gathers):
        def gather(model, args):
            for index, weight in enumerate(model.parameters()):
                dist.broadcast(weight.data, index % world())

        model = mlp()
        if gathers:
            model.register_forward_pre_hook(gather)
        return model

    def run(gathers):
        by_hand(
            partial(build, gathers),
            optimizer=lambda weights: optim.AdamW(list(weights)[rank() :: world()]),
            after_step=lambda model, *_: model.zero_grad(),
            steps=4,
        )

    report = judge(partial(run, True), 2)
    assert report, report
    assert root_of(judge(partial(run, False), 2)).kind == "update"


def test_a_program_may_replace_the_methods_of_tensors(monkeypatch):
    negate = torch.Tensor.neg

    def loss(model, batch):
        assert batch[1].neg().equal(-2 * batch[1])
        return classify(model, batch)

    monkeypatch.setattr(torch.Tensor, "neg", lambda tensor: 2 * negate(tensor), raising=False)
    assert_equal(rankwise.verify(partial(shared, loss=loss), 2))
