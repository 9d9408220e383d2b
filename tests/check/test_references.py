"""References other than the same program on one rank."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from loops import (
    assert_equal,
    assert_inconclusive,
    classify,
    mine,
    mlp,
    rank,
    root_of,
    shared_batch,
    train,
    world,
)
from peers import Sum, whole_batch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch_releases import FSDP2_ON_CPU

import rankwise
from rankwise._spawn import run_on_ranks


class Gated(nn.Module):
    def __init__(self, out_first=False):
        super().__init__()
        if out_first:
            self.out = nn.Linear(8, 5)
        self.gate, self.up = nn.Linear(12, 8), nn.Linear(12, 8)
        if not out_first:
            self.out = nn.Linear(8, 5)

    def forward(self, x):
        return self.out(nn.functional.dropout(self.gate(x).sigmoid() * self.up(x), 0.2))


class Fused(nn.Module):
    def __init__(self, swaps=False, keeps_values=True):
        super().__init__()
        old = Gated()
        self.both, self.projection, self.swaps = nn.Linear(12, 16), old.out, swaps
        for name in ("weight", "bias") if keeps_values else ():
            getattr(self.both, name).data = torch.cat(
                [getattr(old.gate, name), getattr(old.up, name)]
            )

    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1)[:: -1 if self.swaps else 1]
        return self.projection(nn.functional.dropout(gate.sigmoid() * up, 0.2))


def against_the_old_code(build):
    return rankwise.verify(partial(train, build), 1, reference=partial(train, Gated))


@pytest.mark.parametrize(
    "build", [Fused, partial(Gated, out_first=True)], ids=["fused", "reordered"]
)
def test_a_refactor_is_held_to_the_code_before_it(build):
    assert_equal(against_the_old_code(build))


def test_a_wrong_refactor_is_named():
    assert root_of(against_the_old_code(partial(Fused, swaps=True))).kind == "activation"


def test_weights_that_nothing_pairs_are_inconclusive():
    assert_inconclusive(
        against_the_old_code(partial(Fused, keeps_values=False)), "gate", "--rename"
    )


def sharded(model):
    return fully_shard(model, mesh=dist.init_device_mesh("cpu", (world(),)))


def tensor_parallel(model):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(model, dist.init_device_mesh("cpu", (world(),)), plan)


def split_by_hand(model):
    model[0].weight, model[0].bias, model[2].weight = (
        nn.Parameter(mine(weight, dim).clone())
        for weight, dim in ((model[0].weight, 0), (model[0].bias, 0), (model[2].weight, 1))
    )
    model[2].forward = lambda x: Sum.apply(x @ model[2].weight.T) + model[2].bias
    return model


LAYOUTS = {
    "ddp": partial(train),
    "fsdp": partial(train, wrap=sharded),
    "dtensor": partial(train, batch=whole_batch, wrap=tensor_parallel),
    "by hand": partial(train, batch=whole_batch, wrap=split_by_hand),
}


@pytest.mark.parametrize(
    ("run", "ranks", "reference"),
    [
        pytest.param("ddp", 2, "fsdp", marks=FSDP2_ON_CPU),
        pytest.param("fsdp", 3, "dtensor", marks=FSDP2_ON_CPU),
        ("dtensor", 2, "ddp"),
        ("by hand", 4, "by hand"),
        ("by hand", 2, "by hand"),
        ("ddp", 2, "by hand"),
    ],
)
def test_one_layout_is_held_to_another(run, ranks, reference):
    verify = partial(rankwise.verify, ranks=ranks, reference=LAYOUTS[reference], reference_ranks=2)
    assert_equal(verify(LAYOUTS[run]))

    def before_step(model, optimizer, step):
        model[0].bias.grad *= 2

    finding = root_of(verify(partial(LAYOUTS[run], before_step=before_step)))
    assert (finding.name, finding.factor) == ("0.bias", 2)


def resumable(file, resumes=False, forgets=""):
    model = mlp()
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.AdamW(model.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    for name, state in torch.load(file).items() if resumes else ():
        if name != forgets:
            parts[name].load_state_dict(state)
    first = 4 if resumes and forgets != "position" else 0
    for step in range(first, 8):
        classify(wrapped, shared_batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step == 3 and rank() == 0 and not file.exists():
            torch.save({name: part.state_dict() for name, part in parts.items()}, file)


def checkpointed(folder, form, restores=None):
    """Without `restores` it is the unbroken run. Else that says if the optimizer's state is."""
    torch.manual_seed(0)
    model = mlp(nn.Dropout(0.1) if form == "dropout" else None)
    if form == "fsdp":
        wrapped = fully_shard(model, mesh=init_device_mesh("cpu", (world(),)))
    else:
        wrapped = DistributedDataParallel(model)
    kind = torch.optim.AdamW
    if form == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), kind, lr=1e-2)
    else:
        optimizer = kind(model.parameters(), 1e-2)
    file = folder / f"rank{0 if form == 'zero' else rank()}.pt"
    if restores is not None:
        saved = torch.load(file, weights_only=False)
        model.load_state_dict(saved["model"])
        if restores:
            optimizer.load_state_dict(saved["optimizer"])
    for step in range(0 if restores is None else 2, 6):
        torch.manual_seed(10 * step + rank())
        with torch.autocast("cpu", enabled=form == "bf16"):
            classify(wrapped, shared_batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 1 and restores is None and world() == 2:
            if form == "zero":
                optimizer.consolidate_state_dict()
            if form != "zero" or rank() == 0:
                torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["fsdp", "zero", "bf16", "dropout"])
def test_a_run_of_any_form_may_resume_a_reference_of_one_rank(tmp_path, form):
    unbroken = partial(checkpointed, tmp_path, form)
    run_on_ranks(unbroken, 2, timeout=60)
    whole, lossy = (
        rankwise.verify(partial(unbroken, restores), 2, reference=unbroken)
        for restores in (True, False)
    )
    if form == "dropout":
        assert_inconclusive(whole, "does not reach")
        assert_inconclusive(lossy, "does not reach")
    else:
        assert_equal(whole, 0.2 if form == "bf16" else 1e-4)
        assert root_of(lossy).mistake == "optimizer_state"


def test_a_resumed_run_is_held_to_the_unbroken_one(tmp_path):
    unbroken = partial(resumable, tmp_path / "step4.pt")
    assert_equal(rankwise.verify(unbroken, 2, steps=1))
    verify = partial(rankwise.verify, ranks=2, reference=unbroken)
    report = verify(partial(unbroken, resumes=True))
    assert_equal(report)
    assert "whose step 5 is its step 1" in report.notes[-1]
    assert root_of(verify(partial(unbroken, True, "optimizer"))).mistake == "optimizer_state"
    assert root_of(verify(partial(unbroken, True, "position"))).kind == "input"
