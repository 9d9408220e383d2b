"""What Megatron-Core saves, held to what it loads from that into a model on one rank."""

import argparse
import functools
import io
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from diff_command import assert_holds, diff, edit_saved
from programs.with_megatron import Job

from rankwise._spawn import run_on_ranks

# isort: split
from megatron.core import dist_checkpointing, parallel_state
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

JOBS = {
    "tensor": (Job(tp=2, bf16=True, distributed_optimizer=True), 4),
    "pipeline": (Job(tp=2, pp=2, bf16=True, tied=True), 4),
    "experts": (Job(ep=2, experts=4), 2),
}
CHANGED = {
    "tensor": "decoder.layers.1.mlp.linear_fc1.weight",
    "pipeline": "decoder.layers.1.self_attention.linear_proj.weight",
    "experts": "decoder.layers.1.mlp.experts.local_experts.3.linear_fc1.weight",
}
ITERATION = "iter_0000003"


def sharded_state(model, optimizer, sharding, **options):
    state = {"model": model.sharded_state_dict(), "iteration": 3}
    metadata = {"distrib_optim_sharding_type": sharding}
    return state | {"optimizer": optimizer.sharded_state_dict(state, metadata=metadata, **options)}


def save(job, folder):
    model, optimizer = job.train()
    for sharding in ("fully_reshardable", "dp_reshardable")[: 1 + job.distributed_optimizer]:
        (folder / sharding).mkdir(exist_ok=True)
        dist_checkpointing.save(sharded_state(model, optimizer, sharding), f"{folder}/{sharding}")
    # Megatron-LM's training script, which is not part of Megatron-Core, lays these out.
    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02}"
    name += f"_{parallel_state.get_pipeline_model_parallel_rank():03}" * (job.pp > 1)
    name += f"_{parallel_state.get_expert_model_parallel_rank():03}" * (job.ep > 1)
    own = folder / "ranks" / ITERATION / name
    own.mkdir(parents=True, exist_ok=True)
    (folder / "ranks" / "latest_checkpointed_iteration.txt").write_text("3")
    if job.distributed_optimizer:
        optimizer.save_parameter_state(own / "distrib_optim.pt")
    if job.ep > 1 or parallel_state.get_data_parallel_rank() == 0:
        arguments = argparse.Namespace(tensor_model_parallel_size=job.tp)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state | {"iteration": 3, "args": arguments}, own / "model_optim_rng.pt")
    dist.barrier()


def with_plain_metadata(folder):
    """A copy that names its folder in text: Megatron refuses to load the Path of Python 3.13."""
    copy = Path(shutil.copytree(folder, f"{folder} loadable", dirs_exist_ok=True))
    metadata = pickle.loads((copy / ".metadata").read_bytes())
    metadata.storage_meta.checkpoint_id = str(copy)
    (copy / ".metadata").write_bytes(pickle.dumps(metadata))
    return str(copy)


def load_on_one_rank(job, folder):
    """Returns the masters, and saves everything again from there."""
    model, optimizer = replace(job, tp=1, pp=1, ep=1).train()
    wanted = {"model": model.sharded_state_dict()}
    if job.bf16:
        wanted = sharded_state(model, optimizer, "fully_reshardable", is_loading=True)
    state = dist_checkpointing.load(wanted, with_plain_metadata(folder / "fully_reshardable"))
    model.load_state_dict(state["model"])
    if job.bf16:
        optimizer.load_state_dict(state["optimizer"])
        (folder / "serial").mkdir()
        dist_checkpointing.save(
            sharded_state(model, optimizer, "dp_reshardable"), f"{folder}/serial"
        )
    return {
        name: getattr(weight, "main_param", weight).detach().view_as(weight).clone()
        for name, weight in model.named_parameters()
    }


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of a job, and its whole weights."""

    @functools.cache
    def run(name):
        job, ranks = JOBS[name]
        folder = tmp_path_factory.mktemp(name)
        run_on_ranks(lambda: save(job, folder), ranks)
        return folder, run_on_ranks(lambda: load_on_one_rank(job, folder), 1)[0]

    return run


@pytest.fixture
def copy(saved, tmp_path):
    return lambda job, name: shutil.copytree(saved(job)[0] / name, tmp_path / name)


def change_chunks(folder, is_chosen, change):
    """Rewrites the values of the chunks whose key and offsets are chosen. Returns how many."""
    places = pickle.loads((folder / ".metadata").read_bytes()).storage_data
    chosen = [place for at, place in places.items() if at.offset and is_chosen(at.fqn, at.offset)]
    for place in chosen:
        data = bytearray((folder / place.relative_path).read_bytes())
        values = torch.load(io.BytesIO(data[place.offset : place.offset + place.length]))
        before = values.numpy().tobytes()
        start = data.index(b"Z", data.index(b"/data/0", place.offset))
        start = data.index(before, start + (place.offset - start) % 64)
        change(values.view(-1))
        data[start : start + len(before)] = values.numpy().tobytes()
        (folder / place.relative_path).write_bytes(data)
    return len(chosen)


@pytest.mark.parametrize("kind", ["fully_reshardable", "ranks"])
@pytest.mark.parametrize("job", JOBS)
def test_equals_the_model_on_one_rank(saved, job, kind):
    folder, weights = saved(job)
    same = assert_holds(folder / kind, weights, CHANGED[job], "--exact")
    assert "iteration" in same.unchecked


def test_finds_the_masters_in_buckets(saved):
    folder, weights = saved("tensor")
    assert_holds(folder / "dp_reshardable", weights, CHANGED["tensor"], "--exact")


@pytest.mark.parametrize(
    ("job", "kind"),
    [
        ("tensor", "dp_reshardable"),
        ("tensor", "ranks"),
        ("tensor", "serial"),
        ("pipeline", "ranks"),
        ("pipeline", "serial"),
    ],
)
def test_the_optimizer_is_the_same_in_any_format(saved, job, kind):
    folder, weights = saved(job)
    outcome = diff(folder / "fully_reshardable", folder / kind, "--exact", "--ignore", "*_step")
    outcome.assert_equal(3 * len(weights))


def test_equals_its_conversion_to_one_file(saved, tmp_path):
    folder, weights = saved("tensor")
    # In one file the weights have lost their shards, so the two ranks' buckets stay buckets.
    counts = {"fully_reshardable": 3 * len(weights), "dp_reshardable": len(weights) + 2 * 3}
    for sharding, count in counts.items():
        dcp_to_torch_save(with_plain_metadata(folder / sharding), tmp_path / "whole.pt")
        diff(tmp_path / "whole.pt", folder / sharding).assert_equal(count)
        assert_holds(tmp_path / "whole.pt", weights, CHANGED["tensor"])


def test_padding_is_passed_over_and_the_rest_of_a_bucket_is_not(saved, copy):
    folder, weights = saved("tensor")
    honest, changed = folder / "dp_reshardable", copy("tensor", "dp_reshardable")
    noise = torch.Tensor.normal_
    assert change_chunks(changed, lambda key, at: "bucket_idx" in key and at[0] % 64, noise) > 50
    diff(honest, changed).assert_equal(3 * len(weights))

    def first_of(state):
        return lambda key, at: "idx_1.gbuf" in key and key.endswith(state) and at[0] == 0

    for state in (".exp_avg", ".param"):
        assert change_chunks(changed, first_of(state), lambda values: values[0].add_(1)) == 1
    outcome = diff(honest, changed)
    assert set(outcome.causes) == {"output_layer.weight", "optimizer.exp_avg.output_layer.weight"}
    assert (
        "in 1 of 640 values; worst at [20, 0]" in outcome.finding("output_layer.weight")["detail"]
    )

    # Masters that resemble no weight have no name, and are compared where they lie.
    change_chunks(changed, first_of(".param"), noise)
    outcome = diff(honest, changed)
    assert sorted(name.split("bucket_idx_")[1] for name in outcome.causes) == [
        "0.exp_avg",
        "0.param",
    ]
    assert diff(folder / "fully_reshardable", changed).code == 3


def save_with_equal_norms(folder):
    model, optimizer = Job(bf16=True, distributed_optimizer=True).train()
    for name, weight in model.named_parameters():
        if name.endswith("norm.weight"):
            weight.data.fill_(1)
    optimizer.reload_model_params()
    for name in ("dp_reshardable", "dp_reshardable again", "fully_reshardable"):
        (folder / name).mkdir(exist_ok=True)
        state = sharded_state(model, optimizer, name.split()[0])
        dist_checkpointing.save(state, f"{folder}/{name}")
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def test_weights_that_look_alike_are_not_guessed_at(tmp_path):
    weights = run_on_ranks(lambda: save_with_equal_norms(tmp_path), 4)[0]
    buckets = tmp_path / "dp_reshardable"
    assert_holds(buckets, weights, "decoder.final_layernorm.weight")
    diff(buckets, tmp_path / "dp_reshardable again").assert_equal(len(weights) + 3)
    outcome = diff(buckets, tmp_path / "fully_reshardable")
    assert outcome.code == 3
    assert "optimizer.exp_avg.decoder.final_layernorm.weight" in outcome.unchecked
    assert "optimizer.exp_avg.output_layer.weight" not in outcome.unchecked
    dcp_to_torch_save(with_plain_metadata(buckets), tmp_path / "whole.pt")
    diff(buckets, tmp_path / "whole.pt").assert_equal(len(weights) + 3)


def test_a_missing_rank_is_named(saved, copy):
    folder, _ = saved("pipeline")
    ranks = copy("pipeline", "ranks") / ITERATION
    (ranks / "mp_rank_00_001" / "model_optim_rng.pt").unlink()
    diff(folder / "ranks", ranks).assert_refused("mp_rank_00_001/model_optim_rng.pt is missing")
    for stage in ("000", "001"):
        shutil.rmtree(ranks / f"mp_rank_01_{stage}")
    diff(folder / "ranks", ranks).assert_refused("mp_rank_01_000 is missing", "tp=2")
    (ranks.parent / "latest_checkpointed_iteration.txt").write_text("3/..")
    diff(folder / "ranks", ranks.parent).assert_refused("must hold a number")
    sharded = copy("pipeline", "fully_reshardable")
    (sharded / "__3_0.distcp").unlink()
    diff(folder / "ranks", sharded).assert_refused("__3_0.distcp is missing")


def test_ranks_that_disagree_are_found(saved, copy):
    ranks, norm = copy("pipeline", "ranks"), "decoder.final_layernorm.weight"
    file = ranks / ITERATION / "mp_rank_01_001" / "model_optim_rng.pt"
    edit_saved(file, lambda state: state["model"][norm][0].add_(1))
    assert diff(saved("pipeline")[0] / "fully_reshardable", ranks).causes == {
        norm: "replicas_differ"
    }


def test_an_unknown_layer_needs_its_split_declared(saved, copy):
    ranks, (_, weights) = copy("tensor", "ranks"), saved("tensor")
    whole = torch.randn(3, 8)
    for rank, file in enumerate(sorted(ranks.glob("*/*/model_optim_rng.pt"))):
        part = {"mixer.weight": whole.chunk(2, 1)[rank]}
        edit_saved(file, lambda state, part=part: state["model"].update(part))
    outcome = diff(ranks, ranks)
    assert outcome.code == 3
    assert "--place" in outcome.unchecked["mixer.weight"]
    assert_holds(ranks, weights | {"mixer.weight": whole}, "mixer.weight", "--place", "mixer.*=1")
