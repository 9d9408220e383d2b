"""The folders of the Trainer, Accelerate and PEFT."""

import shutil

import peft
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from diff_command import assert_holds, diff, edit_saved
from programs import plain, with_trainer
from safetensors.torch import load_file

from rankwise._spawn import run_on_ranks


def zero_moments(optimizer):
    for state in optimizer["state"].values():
        state["exp_avg"].zero_()


def test_a_trainers_folder_is_compared_whole(tmp_path):
    def train(name):
        settings = {"out": tmp_path / name, "save_strategy": "steps", "save_steps": 2}
        run_on_ranks(lambda: with_trainer.train(**settings), 1, process_group=False)
        return tmp_path / name / "checkpoint-4"

    first, second = train("first"), train("second")
    weights = load_file(first / "model.safetensors")
    outcome = diff(first, second)
    outcome.assert_equal(4 * len(weights) + 2)
    assert set(outcome.unchecked) == {"training_args.bin", "trainer_state.json"}
    same = assert_holds(first, weights, "transformer.h.1.mlp.c_fc.weight")
    assert "optimizer.state.0.exp_avg" in same.unchecked
    earlier = diff(first, first.with_name("checkpoint-2"))
    assert {"trainer_state.global_step", "scheduler.last_epoch"} <= set(earlier.causes)
    edit_saved(second / "optimizer.pt", zero_moments)
    zeroed = {f"optimizer.state.{number}.exp_avg" for number in range(len(weights))}
    assert set(diff(first, second).causes) == zeroed


def save_with_accelerate(folder):
    accelerator = Accelerator(cpu=True)
    set_seed(0, device_specific=True)
    model, critic = plain.build(), torch.nn.Linear(2, 2)
    optimizer = plain.adamw(model.parameters())
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer)
    model, _, optimizer, _ = accelerator.prepare(model, critic, optimizer, schedule)
    accelerator.backward(plain.loss_of(model, plain.batches()[accelerator.process_index]))
    optimizer.step()
    accelerator.save_state(folder)
    return dict(accelerator.unwrap_model(model).state_dict())


def test_accelerates_folder_is_compared_whole(tmp_path):
    first = tmp_path / "first"
    weights = run_on_ranks(lambda: save_with_accelerate(first), 2)[0]
    assert "model_1.weight" in assert_holds(first, weights, plain.DOUBLED).unchecked
    second = shutil.copytree(first, tmp_path / "second")
    outcome = diff(first, second)
    outcome.assert_equal(4 * len(weights) + 2 + 2 * 2)
    assert not outcome.unchecked
    edit_saved(second / "optimizer.bin", lambda state: state["state"][3]["exp_avg"][0, 0].add_(1))
    edit_saved(second / "random_states_1.pkl", lambda state: state["torch_manual_seed"][30].add_(1))
    changed = {"optimizer.state.3.exp_avg", "random_states_1.torch_manual_seed"}
    assert set(diff(first, second).causes) == changed


def test_an_adapter_equals_the_model_that_it_was_saved_from(tmp_path):
    options = {"use_dora": True, "modules_to_save": ["norm"], "init_lora_weights": False}
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "embed_tokens"], **options)
    model = peft.get_peft_model(with_trainer.build("llama"), config)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    state = dict(model.state_dict())
    added = {name: value for name, value in state.items() if ".default" in name}
    changed = "base_model.model.model.layers.1.self_attn.q_proj.lora_B.default.weight"
    assert_holds(tmp_path / "adapter", added, changed)

    torch.save(state, tmp_path / "full.pt")
    outcome = diff(tmp_path / "full.pt", tmp_path / "adapter")
    outcome.assert_equal(len(added))
    assert set(outcome.unchecked) == set(state) - set(added)
    lost = changed.replace("q_proj", "k_proj")
    torch.save(state | {lost: state[changed].clone()}, tmp_path / "full.pt")
    assert diff(tmp_path / "full.pt", tmp_path / "adapter").causes == {lost: "missing"}
