"""Layouts of Megatron's that the pinned Megatron-Core does not write by itself, made by hand."""

import torch
import torch.distributed.checkpoint as dcp
from diff_command import assert_holds

LAYERS = torch.arange(4 * 2 * 3.0).view(4, 2, 3)
STACK = "decoder.layers.self_attention.linear_qkv.weight"


def name_of(layer):
    return STACK.replace("layers", f"layers.{layer}")


WHOLE = {name_of(layer): weight for layer, weight in enumerate(LAYERS)}


def test_virtual_stages_take_turns(diff, save, tmp_path):
    for stage in range(2):
        chunks = {f"model{chunk}": {name_of(0): LAYERS[2 * chunk + stage]} for chunk in range(2)}
        save(f"mp_rank_00_00{stage}/model_optim_rng.pt", chunks)
    assert_holds(tmp_path, WHOLE, name_of(2))
    save("mp_rank_00/model_optim_rng.pt", {"model": WHOLE})
    diff(tmp_path, tmp_path).assert_refused("mp_rank_00 and mp_rank_00_000", "different layouts")


def test_ranks_from_different_saves_are_refused(diff, save, tmp_path):
    save("mp_rank_00/model_optim_rng.pt", {"model": {name_of(0): LAYERS[0]}})
    save("mp_rank_01/model_optim_rng.pt", {"model": {name_of(0): LAYERS[0].T}})
    diff(tmp_path, tmp_path).assert_refused(name_of(0), "[3, 2] in mp_rank_01")
    save("mp_rank_01/model_optim_rng.pt", WHOLE)
    diff(tmp_path, tmp_path).assert_refused("mp_rank_01", 'no tensors under "model"')


def test_older_versions_keep_their_common_state_in_a_file(diff, save, tmp_path):
    for name, iteration in (("first", 3), ("second", 4)):
        dcp.save({STACK: LAYERS}, checkpoint_id=tmp_path / name)
        save(f"{name}/common.pt", {"iteration": iteration})
    assert_holds(tmp_path / "first", WHOLE, name_of(3))
    assert list(diff(tmp_path / "first", tmp_path / "second").causes) == ["iteration"]
