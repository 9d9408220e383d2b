"""What ColossalAI's Booster saves, held to what transformers loads from it."""

import shutil

import pytest
from diff_command import assert_holds, diff, edit_saved
from programs import with_colossalai
from transformers import LlamaForCausalLM

from rankwise._spawn import run_on_ranks


@pytest.mark.parametrize(
    "layout", [{"zero": 1, "precision": "bf16"}, {"tp": 2}, {"pp": 2}], ids=str
)
def test_the_model_and_the_optimizer_are_compared(tmp_path, layout):
    first = tmp_path / "first"
    run_on_ranks(lambda: with_colossalai.train(folder=first, **layout), 2)
    load = LlamaForCausalLM.from_pretrained
    weights = run_on_ranks(lambda: dict(load(first / "model").state_dict()), 1)[0]
    assert_holds(first / "model", weights, with_colossalai.DOUBLED)
    same = assert_holds(first, weights, with_colossalai.DOUBLED)
    assert "optimizer.state.0.exp_avg" in same.unchecked

    second = shutil.copytree(first, tmp_path / "second")
    diff(first, second).assert_equal(4 * len(weights))
    shard = min(file for file in second.glob("optimizer/*.bin") if "group" not in file.name)
    edit_saved(shard, lambda state: state[0]["exp_avg"].view(-1)[0].add_(1))
    assert list(diff(first, second).causes) == ["optimizer.state.0.exp_avg"]
    assert list(diff(first / "optimizer", second / "optimizer").causes) == ["state.0.exp_avg"]
    shard.unlink()
    diff(first, second).assert_refused(f"{shard.name} is missing")
