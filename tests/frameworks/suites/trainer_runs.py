"""The Hugging Face Trainer, Accelerate and Lightning, with their own data and dropout."""

import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from loops import assert_equal, is_parallel, root_of
from programs import plain, with_accelerate, with_lightning, with_trainer
from transformers import Trainer  # noqa: F401 (once, rather than in each rank)

import rankwise

TUTORIAL = Path(__file__).parents[3] / "examples" / "masked_lm" / "train.py"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.mark.parametrize(
    "options",
    [{}, {"model": "llama", "lora": True, "gradient_checkpointing": True, "bf16": True}],
    ids=["gpt2", "lora"],
)
def test_the_trainer_is_equal(options):
    assert_equal(rankwise.verify(partial(with_trainer.train, **options), 2))


def test_a_kernel_without_float64_does_not_end_the_check():
    assert_equal(rankwise.verify(partial(with_trainer.train, "mixtral"), 2))


def test_a_mean_of_means_is_named():
    run = partial(with_trainer.train, average_tokens_across_devices=False)
    assert root_of(rankwise.verify(run, 2)).mistake == "token_weighting"


def test_the_tutorial_finds_its_fault(monkeypatch):
    main = runpy.run_path(TUTORIAL)["main"]
    monkeypatch.setattr(sys, "argv", ["train.py"])
    assert root_of(rankwise.verify(main, 2)).mistake == "token_weighting"
    sys.argv.append("--own-loss")
    assert_equal(rankwise.verify(main, 2))


def test_tp_plan(tmp_path):
    def train(bug=False):
        plan = {"tp_plan": "auto"} if is_parallel() else {}
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **plan).train()
        if bug:
            plain.double_gradient(model.model.layers[1].mlp.up_proj.weight)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        for tokens in plain.batches():
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        dist.barrier()

    rankwise._spawn.run_on_ranks(lambda: with_trainer.build("llama").save_pretrained(tmp_path), 1)
    assert_equal(rankwise.verify(train, 2))
    finding = root_of(rankwise.verify(partial(train, True), 2, reference=train))
    assert (finding.name, finding.factor) == ("model.layers.1.mlp.up_proj.weight", 2)


def test_accelerate():
    assert_equal(rankwise.verify(with_accelerate.train, 2))
    assert root_of(rankwise.verify(partial(with_accelerate.train, True), 2)).cause == "unreduced"


def test_the_launcher_of_accelerate():
    with rankwise._spawn.reserved_port() as port:
        launcher = ["accelerate", "launch", "--multi_gpu", "--num_processes=2"]
        command = [*launcher, f"--main_process_port={port}", with_accelerate.__file__]
        subprocess.run(["rankwise", "check", "--", *command], check=True)


def test_lightning_starts_its_own_ranks():
    program = [sys.executable, with_lightning.__file__]
    command = ["rankwise", "check", "--reference", " ".join([*program, "1"]), "--", *program, "2"]
    result = subprocess.run([*command, "rate"], capture_output=True, text=True, check=False)
    assert "lr = 0.02, where it should be 0.01" in result.stdout, result.stderr


def test_lightning():
    def train(bug=""):
        with_lightning.train(dist.get_world_size(), bug)

    assert_equal(rankwise.verify(train, 2))
    assert root_of(rankwise.verify(partial(train, "divided"), 2)).factor == 0.5
