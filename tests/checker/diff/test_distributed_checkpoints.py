"""Folders that torch.distributed.checkpoint wrote from 2 and 4 ranks."""

import functools
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

from rankwise._spawn import run_on_ranks

HAS_OTHER_WRITERS = torch.__version__ >= "2.9"
needs_other_writers = pytest.mark.skipif(not HAS_OTHER_WRITERS, reason="torch cannot write these")


def tensors():
    generator = torch.Generator().manual_seed(0)
    return {
        "uneven": torch.randn(7, 9, generator=generator),
        "fewer_rows_than_ranks": torch.randn(1, 6, generator=generator).bfloat16(),
        "cube": torch.randn(4, 5, 3, generator=generator).to(torch.float64),
    }


def state_of(model):
    groups = [{"lr": 0.1, "betas": (0.9, 0.99), "params": ["uneven"]}]
    return {"model": model, "optim": {"param_groups": groups, "step": torch.tensor(3.0)}}


def save_layouts(folder):
    ranks = torch.distributed.get_world_size()
    line, grid = init_device_mesh("cpu", (ranks,)), init_device_mesh("cpu", (ranks // 2, 2))

    def placed(mesh, *placements):
        return {name: distribute_tensor(t, mesh, placements) for name, t in tensors().items()}

    def save(name, model, **options):
        dcp.save(state_of(model), checkpoint_id=folder / f"{name}{ranks}", **options)

    save("rows", placed(line, Shard(0)))
    save("columns", placed(line, Shard(1)))
    save("grid", placed(grid, Shard(0), Shard(1)))
    save("hybrid", placed(grid, Replicate(), Shard(0)))
    if ranks == 2 and HAS_OTHER_WRITERS:
        save("alone", placed(line, Shard(0)), use_collectives=False)
        drifted = {"w": torch.arange(4.0) + torch.distributed.get_rank()}
        dcp.save(drifted, checkpoint_id=folder / "drifted", use_collectives=False)
        writer = dcp.HuggingFaceStorageWriter(str(folder / "hub"), save_distributed=True)
        dcp.save(placed(line, Shard(1)), storage_writer=writer)
        as_safetensors = {"serialization_format": dcp.filesystem.SerializationFormat.SAFETENSORS}
        writer = dcp.FileSystemWriter(folder / "safetensors", **as_safetensors)
        dcp.save(placed(line, Shard(1)), storage_writer=writer)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributed")
    for ranks in (2, 4):
        run_on_ranks(functools.partial(save_layouts, folder), ranks)
    return folder


@pytest.fixture
def rows(saved, tmp_path):
    return shutil.copytree(saved / "rows4", tmp_path / "rows")


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("layout", ["rows", "columns", "grid", "hybrid"])
def test_any_layout_equals_the_whole_and_any_other(diff, save, saved, layout, ranks):
    diff(save("whole.pt", state_of(tensors())), saved / f"{layout}{ranks}").assert_equal(4)
    diff(saved / f"{layout}{ranks}", saved / "grid4").assert_equal(4)


@needs_other_writers
def test_reads_the_other_writers(diff, save, saved):
    diff(saved / "rows4", saved / "alone2").assert_equal(4)
    for folder in ("hub", "safetensors"):
        diff(save("whole.safetensors", tensors()), saved / folder).assert_equal(3)


def test_names_the_global_index_and_the_rank(diff, save, saved):
    state = state_of(tensors())
    state["model"]["uneven"][6, 2] += 1
    state["optim"]["param_groups"][0]["betas"] = (0.9, 0.95)
    outcome = diff(save("whole.pt", state), saved / "grid4")
    assert set(outcome.causes) == {"model.uneven", "optim.param_groups.0.betas.1"}
    assert "worst at [6, 2]" in outcome.finding("model.uneven")["detail"]
    assert outcome.finding("model.uneven")["ranks"] == [2]


@needs_other_writers
def test_replicas_that_disagree_are_found_on_either_side(diff, save, saved):
    whole = save("whole.pt", {"w": torch.arange(4.0)})
    for outcome in (diff(whole, saved / "drifted"), diff(saved / "drifted", whole)):
        assert outcome.causes == {"w": "replicas_differ"}
        assert outcome.finding("w")["ranks"] == [0, 1]


def test_a_gap_is_found_on_either_side(diff, saved, rows):
    metadata = pickle.loads((rows / ".metadata").read_bytes())
    del metadata.state_dict_metadata["model.uneven"].chunks[1]
    (rows / ".metadata").write_bytes(pickle.dumps(metadata))
    for outcome in (diff(saved / "grid2", rows), diff(rows, saved / "grid2"), diff(rows, rows)):
        assert outcome.causes == {"model.uneven": "missing"}
        assert "no shard holds [2:4, 0:9]" in outcome.finding("model.uneven")["detail"]


def test_damage_is_named(diff, saved, rows):
    data = rows / "__2_0.distcp"
    data.write_bytes(bytes(data.stat().st_size))
    diff(saved / "rows2", rows).assert_refused("__2_0.distcp", 'tensor "', "damaged")
    data.write_bytes(b"PK")
    diff(saved / "rows2", rows).assert_refused("__2_0.distcp", 'tensor "', "truncated")
    data.unlink()
    diff(saved / "rows2", rows).assert_refused("__2_0.distcp is missing")
    (rows / ".metadata").write_bytes((rows / ".metadata").read_bytes()[:300])
    diff(saved / "rows2", rows).assert_refused(".metadata is truncated")
    (rows / ".metadata").unlink()
    diff(saved / "rows2", rows).assert_refused("no .metadata")
