"""Weights that an optimizer steps in another form: flat shards and master weights."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from loops import (
    assert_equal,
    assert_inconclusive,
    classify,
    is_parallel,
    mlp,
    own_batch,
    rank,
    root_of,
    train,
    world,
)
from torch import nn, optim
from torch.distributed.fsdp import FullyShardedDataParallel
from torch_releases import FSDP2_ON_CPU

import rankwise
from rankwise._check.adaptors import registry


class FlatZero:
    """Each rank steps an fp32 slice of all the weights, joined in the order given."""

    def __init__(self, weights, fault=""):
        self.weights, self.fault = weights, fault
        self.slice = self._mine(weights).clone().requires_grad_()
        self.optimizer = optim.AdamW([self.slice], 1e-2)

    def _mine(self, tensors):
        flat = torch.cat([tensor.detach().flatten() for tensor in tensors]).float()
        return nn.functional.pad(flat, (0, -len(flat) % world())).chunk(world())[rank()]

    def step(self):
        for weight in self.weights:
            dist.all_reduce(weight.grad.div_(world()))
        self.weights[1].grad *= 2 if self.fault == "doubled" else 1
        self.slice.grad = self._mine([weight.grad for weight in self.weights])
        self.optimizer.step()
        slices = [torch.empty_like(self.slice) for _ in range(world())]
        dist.all_gather(slices, self.slice.detach())
        sizes = [weight.numel() for weight in self.weights]
        pieces = torch.cat(slices)[: sum(sizes)].split(sizes)
        for weight, new in zip(self.weights, pieces, strict=True):
            first = int(self.fault == "stale" and weight is self.weights[1])
            weight.data[first:] = new.view_as(weight)[first:]
            weight.grad = None


def with_flat_zero(dtype=torch.float32, order=1, fault=""):
    model = mlp().to(dtype)
    zero = FlatZero(list(model.parameters())[::order], fault if is_parallel() else "")
    torch.manual_seed(rank())
    for step in range(3):
        x, y = own_batch(step)
        classify(model, (x.to(dtype), y)).backward()
        zero.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_zero_by_hand_is_placed_by_its_values(dtype):
    run = partial(with_flat_zero, dtype)
    assert_equal(rankwise.verify(run, 2))
    finding = root_of(rankwise.verify(partial(run, fault="doubled"), 2))
    assert (finding.name, finding.factor) == ("0.bias", 2)


@FSDP2_ON_CPU
def test_uneven_shards_that_were_drawn_from_one_seed():
    def wrap(model):
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=dist.init_device_mesh("cpu", (world(),)))
        torch.manual_seed(1)
        model[2].weight.detach().to_local().normal_()
        return model

    finding = root_of(rankwise.verify(partial(train, wrap=wrap), 2))
    assert (finding.name, finding.step) == ("2.weight", 0)


@FSDP2_ON_CPU
def test_tensor_peers_under_fsdp_are_no_duplicates():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    def wrap(model):
        mesh = dist.init_device_mesh("cpu", (1, world()), mesh_dim_names=("data", "tensor"))
        plan = {"1.0": parallel.ColwiseParallel(), "1.2": parallel.RowwiseParallel()}
        return fully_shard(
            parallel.parallelize_module(model, mesh["tensor"], plan), mesh=mesh["data"]
        )

    def batch(step):
        torch.manual_seed(step)
        return own_batch(step)

    assert_equal(
        rankwise.verify(
            partial(train, lambda: nn.Sequential(nn.Dropout(), mlp()), batch, wrap=wrap), 2
        )
    )


def test_a_weight_must_be_its_master_rounded():
    finding = root_of(rankwise.verify(partial(with_flat_zero, torch.bfloat16, fault="stale"), 2))
    assert (finding.step, finding.kind, finding.name) == (1, "update", "0.bias")


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setattr(registry, "_registered", [])

    def register(error=0):
        @rankwise.adaptor(FlatZero)
        def place(zero, state):
            offset = error - rank() * len(zero.slice)
            for weight in zero.weights:
                state.stepped(weight, zero.slice, max(offset, 0), max(-offset, 0))
                offset += weight.numel()

    return register


def test_an_adaptor_places_what_values_cannot(register):
    run = partial(with_flat_zero, order=-1)
    assert rankwise.verify(run, 2).verdict == "inconclusive"
    register()
    assert_equal(rankwise.verify(run, 2))
    finding = root_of(rankwise.verify(partial(run, fault="doubled"), 2))
    assert (finding.name, finding.factor) == ("2.weight", 2)


def test_an_adaptor_is_held_to_the_values(register):
    register(error=1)
    assert_inconclusive(rankwise.verify(with_flat_zero, 2), "adaptor is wrong")


def test_an_adaptor_that_raises_is_listed(register):
    register(error="one")
    report = rankwise.verify(with_flat_zero, 2)
    assert "TypeError" in report.unchecked["the state in FlatZero"]


@FSDP2_ON_CPU
@pytest.mark.parametrize("use_orig_params", [True, False])
def test_fsdp1(use_orig_params):
    def run(fault):
        wrapped = []

        def wrap(model):
            cpu = torch.device("cpu")
            wrapped.append(
                FullyShardedDataParallel(model, device_id=cpu, use_orig_params=use_orig_params)
            )
            return wrapped[0]

        def clip(model, *_):
            if wrapped and fault != "local norm":
                wrapped[0].clip_grad_norm_(0.1)
            else:
                nn.utils.clip_grad_norm_((wrapped or [model])[0].parameters(), 0.1)

        def loss(model, batch):
            return classify(model, batch) * (world() if fault == "summed" else 1)

        train(wrap=wrap, loss=loss, before_step=clip)

    assert_equal(rankwise.verify(partial(run, ""), 2))
    assert root_of(rankwise.verify(partial(run, "local norm"), 2)).mistake == "clipping"
    finding = root_of(rankwise.verify(partial(run, "summed"), 2))
    assert (finding.name, finding.factor) == ("2.bias", 2)
