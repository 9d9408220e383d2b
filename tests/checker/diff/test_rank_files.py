"""Folders in which each rank saved its DTensors with torch.save."""

import functools
import shutil

import pytest
import torch
from diff_command import assert_holds, edit_saved
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from rankwise._spawn import run_on_ranks

LAYOUTS = {
    "rows": [Shard(0), Shard(0)],
    "grid": [Shard(1), Shard(0)],
    "hybrid": [Replicate(), Shard(1)],
}


def tensors():
    generator = torch.Generator().manual_seed(0)
    shapes = {"uneven": (7, 9), "one_row": (1, 6), "cube": (4, 5, 3)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def linear():
    torch.manual_seed(0)
    return nn.Linear(3, 8)


def save_layouts(folder):
    rank = torch.distributed.get_rank()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def save(name, state):
        (folder / name).parent.mkdir(exist_ok=True)
        torch.save(state, folder / name)

    for layout, placements in LAYOUTS.items():
        state = {name: distribute_tensor(t, mesh, placements) for name, t in tensors().items()}
        save(f"{layout}/rank{rank}.pt", state | {"plain": torch.ones(3)})
    save(f"series/model_world_size_4_rank_{rank}.pt", state)
    save(f"series/optim_world_size_4_rank_{rank}.pt", {"exp_avg": state["cube"]})
    save(f"series/extra_state_world_size_4_rank_{rank}.pt", {"rng": torch.tensor([rank])})
    both = fully_shard(parallelize_module(linear(), mesh["tp"], ColwiseParallel()), mesh=mesh["dp"])
    save(f"strided/{rank:02}.pt", both.state_dict())
    terms = DTensor.from_local(torch.ones(2), mesh, [Partial(), Replicate()])
    save(f"partial/{rank}.pt", {"terms": terms, "cube": state["cube"]})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_on_ranks(functools.partial(save_layouts, folder), 4)
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_equals_the_whole_and_any_other(diff, saved, layout):
    assert_holds(saved / layout, tensors() | {"plain": torch.ones(3)}, "uneven")
    diff(saved / layout, saved / "grid").assert_equal(4)


def test_fsdp_over_tensor_parallelism(saved):
    assert_holds(saved / "strided", dict(linear().state_dict()), "weight")


def test_further_files_of_each_rank_are_training_state(diff, saved, tmp_path):
    assert "optim.exp_avg" in assert_holds(saved / "series", tensors(), "cube").unchecked
    other = shutil.copytree(saved / "series", tmp_path / "other")
    diff(saved / "series", other).assert_equal(3 + 1 + 4)
    edit_saved(other / "extra_state_world_size_4_rank_2.pt", lambda state: state["rng"].add_(5))
    assert list(diff(saved / "series", other).causes) == ["rank_2.extra.rng"]


def test_replicas_that_disagree_are_found(diff, saved, tmp_path):
    drifted = shutil.copytree(saved / "grid", tmp_path / "drifted")
    edit_saved(drifted / "rank3.pt", lambda state: state["plain"].add_(1))
    outcome = diff(saved / "rows", drifted)
    assert outcome.causes == {"plain": "replicas_differ"}
    assert outcome.finding("plain")["ranks"] == [0, 3]


@pytest.mark.parametrize("rank", [0, 3])
def test_a_missing_rank_is_named(diff, saved, tmp_path, rank):
    folder = shutil.copytree(saved / "hybrid", tmp_path / "hybrid")
    (folder / f"rank{rank}.pt").unlink()
    diff(saved / "rows", folder).assert_refused(f"rank{rank}.pt is missing", "4 ranks")


def test_two_saves_in_one_folder_are_refused(diff, saved, tmp_path):
    for step in (1, 2):
        for rank in range(4):
            shutil.copy(saved / f"rows/rank{rank}.pt", tmp_path / f"step_{step}_rank{rank}.pt")
    diff(saved / "rows", tmp_path).assert_refused("step_1_rank0.pt and step_2_rank0.pt")


def test_what_is_not_whole_is_not_equal(diff, saved):
    one = diff(*[saved / "rows/rank0.pt"] * 2)
    assert one.code == 3
    assert "name the folder" in one.unchecked["uneven"]
    terms = diff(*[saved / "partial"] * 2)
    assert (terms.code, list(terms.unchecked)) == (3, ["terms"])
