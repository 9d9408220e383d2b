"""What DeepSpeed saves, held to zero_to_fp32 and to what its engine gathers."""

import functools
import shutil

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.pipe import PipelineModule
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from diff_command import assert_holds, diff, edit_saved
from programs import plain, with_deepspeed

from rankwise._spawn import run_on_ranks

# The stage, the precision, the ranks, and options of ZeRO.
JOBS = {
    "0 fp32": (0, "fp32", 2, {}),
    "0 bf16": (0, "bf16", 2, {}),
    "1 fp32": (1, "fp32", 2, {}),
    "1 bf16": (1, "bf16", 3, {"elastic_checkpoint": True}),
    "2 fp32": (2, "fp32", 3, {"round_robin_gradients": True}),
    "2 bf16": (2, "bf16", 2, {}),
    "3 fp32": (3, "fp32", 2, {}),
    "3 bf16": (3, "bf16", 3, {"sub_group_size": 300}),
    "BF16_Optimizer": (1, "bf16acc", 2, {}),
}
ZERO = [job for job in JOBS if job[0] in "123"]
MOMENTS = ("exp_avg", "exp_avg_sq")
CHANGED = "2.up.weight"
TAG = "global_step3"


def gathered(engine):
    """The masters and the moments of the weights that are trained."""
    if engine.zero_optimization_stage() < 3:
        # It links weights to their state after the first group's step, when the rest have none.
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    state = {}
    for name, weight in engine.module.named_parameters():
        if weight.requires_grad:
            state[name] = safe_get_full_fp32_param(weight)
            for key in MOMENTS:
                state[f"optimizer.{key}.{name}"] = safe_get_full_optimizer_state(weight, key)
    return state


def train(stage, precision, zero, folder):
    """The model has a tie, a frozen weight and a buffer."""
    deepspeed.init_distributed("gloo")
    model = plain.build()
    model[4].weight = model[0].weight
    model[1].down.weight.requires_grad_(False)
    model.register_buffer("counts", torch.arange(3))
    optimizer = plain.adamw(weight for weight in model.parameters() if weight.requires_grad)
    config = with_deepspeed.config_of(stage, precision, 2, **zero)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for batch in plain.batches():
        engine.backward(plain.loss_of(engine, batch.split(2)[dist.get_rank()]))
        engine.step()
    engine.save_checkpoint(folder)
    if stage > 0:
        return gathered(engine)
    masters = {}
    if precision == "bf16":
        for group in zip(engine.optimizer.fp16_groups, engine.optimizer.fp32_groups, strict=True):
            masters.update(zip(*group, strict=True))
    weights = model.state_dict(keep_vars=True)
    return {name: masters.get(weight, weight).detach() for name, weight in weights.items()}


def train_pipeline(stage, precision, folder):
    deepspeed.init_distributed("gloo")
    model = PipelineModule(list(plain.build()), 2, loss_fn=plain.cross_entropy)
    config = with_deepspeed.config_of(stage, precision, 4)
    optimizer = plain.adamw(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for batch in plain.batches():
        rows = batch.chunk(2)[engine.grid.get_data_parallel_id()]
        engine.train_batch(iter([(rows[:, :-1], rows[:, 1:])]))
    engine.save_checkpoint(folder)
    return gathered(engine) if stage > 0 else dict(model.state_dict())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of a job, and what its engine held."""

    @functools.cache
    def run(job):
        stage, precision, ranks, zero = JOBS[job]
        folder = tmp_path_factory.mktemp("zero")
        return folder, run_on_ranks(lambda: train(stage, precision, zero, folder), ranks)[0]

    return run


@pytest.fixture
def copy(saved, tmp_path):
    return lambda job: shutil.copytree(saved(job)[0], tmp_path / "copy")


def assert_holds_moments(folder, state, *flags):
    flags = ("--ignore", "optimizer.param_groups.*", *flags)
    assert_holds(
        folder, state | {"optimizer.param_groups.0.lr": 0}, f"optimizer.exp_avg.{CHANGED}", *flags
    )


@pytest.mark.parametrize("job", ZERO)
def test_equals_zero_to_fp32(saved, job):
    folder, _ = saved(job)
    whole = dict(get_fp32_state_dict_from_zero_checkpoint(folder))
    flags = ["--atol", 0]
    if job[0] == "1":  # zero_to_fp32 leaves out the frozen weights of this stage
        flags += ["--ignore", "1.down.weight"]
    same = assert_holds(folder, whole, CHANGED, *flags)
    assert f"optimizer.exp_avg.{CHANGED}" in same.unchecked


@pytest.mark.parametrize("job", [*(job for job in ZERO if job != "2 fp32"), "BF16_Optimizer"])
def test_equals_what_the_engine_gathers(saved, job):
    """With round_robin_gradients the engine gathers other weights' values, so that is left out."""
    folder, state = saved(job)
    untrained = ["--ignore", "1.down.weight", "--ignore", "counts"]
    assert_holds_moments(folder / TAG, state | {"4.weight": state["0.weight"]}, *untrained)


@pytest.mark.parametrize("job", ["0 fp32", "0 bf16"])
def test_reads_the_masters_of_stage_0(saved, job):
    folder, state = saved(job)
    assert_holds(folder, state, CHANGED, "--atol", 0)


def test_stages_are_compared_with_their_optimizers(saved, copy):
    first, third = saved("1 fp32")[0], copy("3 fp32")
    flags = "--rtol", 1e-4, "--atol", 1e-6
    outcome = diff(first, third, *flags)
    outcome.assert_equal(18 + 15 * 3)
    assert (
        "is 3 where the reference has 1" in outcome.unchecked["ds_config.zero_optimization.stage"]
    )

    def change(state):
        optimizer = state["optimizer_state_dict"]["optimizer_state_dict"]
        optimizer["state"][0]["exp_avg"][0] += 1
        optimizer["param_groups"][1]["lr"] = 0.5

    edit_saved(third / TAG / "zero_pp_rank_1_mp_rank_00_optim_states.pt", change)
    outcome = diff(first, third, *flags)
    assert set(outcome.causes) == {"optimizer.exp_avg.0.weight"}
    assert outcome.finding("optimizer.exp_avg.0.weight")["ranks"] == [1]
    assert "worst at [20, 8]" in outcome.finding("optimizer.exp_avg.0.weight")["detail"]
    assert "rank_1.optimizer.param_groups.1.lr" in diff(saved("3 fp32")[0], third).causes


def test_an_optimizer_without_names_leaves_doubt(saved):
    outcome = diff(saved("0 fp32")[0], saved("1 fp32")[0], "--atol", 1)
    assert outcome.code == 3
    assert "by position" in outcome.unchecked["optimizer.state.0.exp_avg"]


def test_state_in_another_layout_is_compared_by_rank(copy, tmp_path):
    def add_scales(folder, last):
        def change(state):
            groups = state["optimizer_state_dict"]["base_optimizer_state"]["state"]
            groups[0]["scales"] = torch.tensor([1.0, last])

        edit_saved(folder / TAG / "zero_pp_rank_1_mp_rank_00_optim_states.pt", change)
        return folder

    first = add_scales(copy("1 fp32"), 2)
    second = add_scales(shutil.copytree(first, tmp_path / "second"), 3)
    assert list(diff(first, second).causes) == ["optimizer.rank_1.state.0.scales"]


def test_without_the_optimizers_files_the_module_is_read(saved, copy):
    folder, honest = copy("2 bf16"), saved("2 bf16")[0]
    for file in folder.glob("*/*_optim_states.pt"):
        file.unlink()
    same = assert_holds(folder, dict(get_fp32_state_dict_from_zero_checkpoint(honest)), CHANGED)
    assert "not their masters" in same.notes
    assert diff(honest, folder).causes[f"optimizer.exp_avg.{CHANGED}"] == "missing"


def test_a_stale_working_copy_is_found(saved, copy):
    stale = copy("2 bf16")
    file = stale / TAG / "mp_rank_00_model_states.pt"
    edit_saved(file, lambda state: state["module"][CHANGED][3, 4].add_(0.1))
    honest = saved("2 bf16")[0]
    for outcome in (diff(honest, stale), diff(stale, honest)):
        assert outcome.causes == {CHANGED: "replicas_differ"}
        assert "not its master rounded" in outcome.finding(CHANGED)["detail"]
    assert diff(stale, stale).code == 0


@pytest.mark.parametrize(("stage", "precision", "ranks"), [(0, "fp32", 2), (1, "bf16", 4)])
def test_joins_the_layers_of_a_pipeline(tmp_path, stage, precision, ranks):
    states = run_on_ranks(lambda: train_pipeline(stage, precision, tmp_path), ranks)
    state = states[0] | states[-1]
    assert_holds(tmp_path, {n: t for n, t in state.items() if "optimizer" not in n}, CHANGED)
    if stage > 0:
        assert_holds_moments(tmp_path, state)
    (tmp_path / TAG / "layer_02-model_states.pt").unlink()
    outcome = diff(tmp_path, tmp_path)
    assert "layer_02-model_states.pt" in (outcome.error if stage > 0 else outcome.notes)


@pytest.mark.parametrize(
    ("job", "file"),
    [
        ("1 bf16", "bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt"),
        ("2 fp32", "zero_pp_rank_0_mp_rank_00_optim_states.pt"),
        ("2 fp32", "mp_rank_00_model_states.pt"),
        ("3 fp32", "zero_pp_rank_1_mp_rank_00_model_states.pt"),
    ],
)
def test_a_missing_file_is_named(saved, copy, job, file):
    folder = copy(job)
    (folder / TAG / file).unlink()
    diff(saved(job)[0], folder).assert_refused(f"{file} is missing")


def test_what_cannot_be_joined_is_refused(saved, copy):
    folder = copy("3 fp32")
    first = saved("3 fp32")[0]

    def shorten(state):
        groups = state["optimizer_state_dict"]["fp32_flat_groups"]
        groups[0] = groups[0][:-1]

    edit_saved(folder / TAG / "zero_pp_rank_1_mp_rank_00_optim_states.pt", shorten)
    diff(first, folder).assert_refused("zero_pp_rank_1", "different saves")
    model_file = folder / TAG / "zero_pp_rank_0_mp_rank_00_model_states.pt"
    edit_saved(model_file, lambda state: state.update(mp_world_size=2))
    diff(first, folder).assert_refused("2 tensor-parallel ranks")
    (folder / TAG / "layer_0_expert_0_mp_rank_00_model_states.pt").touch()
    diff(first, folder).assert_refused("holds experts")
    (folder / "latest").write_text("global_step9\n")
    diff(first, folder).assert_refused("global_step9 is missing")


def test_files_of_placeholders_are_not_equal(saved):
    file = saved("3 fp32")[0] / TAG / "zero_pp_rank_0_mp_rank_00_model_states.pt"
    outcome = diff(file, file)
    assert outcome.code == 3
    assert "name the folder" in outcome.unchecked[f"module.{CHANGED}"]


def test_weights_exported_beside_the_tag_are_checked_too(saved, copy):
    folder, honest = copy("3 bf16"), saved("3 bf16")[0]
    whole = get_fp32_state_dict_from_zero_checkpoint(folder)
    exported = {name: value.bfloat16() for name, value in whole.items()}
    torch.save(exported, folder / "pytorch_model.bin")
    diff(honest, folder, "--exact").assert_equal(18 + 15 * 3)
    exported[CHANGED][0, 0] += 1
    torch.save(exported, folder / "pytorch_model.bin")
    assert list(diff(honest, folder).causes) == [CHANGED]
    shutil.rmtree(folder / TAG)
    assert "latest" in assert_holds(folder, exported, CHANGED).unchecked
