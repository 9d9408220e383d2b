import numpy as np
import pytest
from engine_support import (
    json_lines,
    load,
    logits_and_loss,
    refusal,
    save_tiny,
    save_tokens,
    sequences,
)
from machine import BACKEND, DEVICE, RANKS

pytestmark = pytest.mark.slow

LENGTH, BATCH = 16, 8
LAYOUTS = {
    "gpt2": ["dp=2,pp=2,tp=2", "tp=4,mode=2d", "dp=2,zero=3,recompute=1"],
    "llama": ["tp=2,sp=1", "cp=2", "pp=2,schedule=zero_bubble"],
    "mixtral": ["dp=2,ep=2,zero=1"],
}


def job(folder, kind):
    dropout = {"attn_pdrop": 0.1, "resid_pdrop": 0.1} if kind == "gpt2" else {}
    model, data = save_tiny(folder / "model", kind, **dropout), save_tokens(folder / "ids.npy")
    return ("--model", model, "--data", data, "--seq-len", LENGTH, "--device", DEVICE)


def verdicts(*flags):
    return [report["verdict"] for report in json_lines("verify", *flags)]


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", LAYOUTS)
def test_thread_ranks_share_one_card(kind, dtype, tmp_path):
    layouts = [f"--layout={layout}" for layout in LAYOUTS[kind]]
    assert verdicts(*job(tmp_path, kind), "--dtype", dtype, *layouts) == ["equal"] * len(layouts)


def test_a_sweep_forks_its_processes_again_and_again(tmp_path):
    flags = ("--backend", BACKEND, f"--layout=dp={RANKS}", "--sweep", RANKS)
    found = verdicts(*job(tmp_path, "gpt2"), *flags)
    assert len(found) > 1 and set(found) == {"equal"}


def test_without_a_gpu_the_remedy_is_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "use the CPU" in refusal("verify", "--device", "cuda")


def test_every_pair_of_keys(tmp_path):
    assert set(verdicts(*job(tmp_path, "mixtral"), "--sweep", 4)) == {"equal"}


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_the_first_loss_is_that_of_transformers(kind, tmp_path):
    flags = ("--no-shuffle", "--steps", 1, "--layout=dp=2,tp=2", "--out", tmp_path / "run")
    (line,) = json_lines("train", *job(tmp_path, kind), *flags)
    ids = sequences(np.load(tmp_path / "ids.npy"), 0, BATCH, LENGTH)
    _, loss = logits_and_loss(load(tmp_path / "model"), ids)
    assert line["loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(("kind", "layout"), [("gpt2", "dp=2,tp=2"), ("mixtral", "dp=2,ep=2")])
def test_resuming_gives_the_same_bits(kind, layout, tmp_path):
    flags = (*job(tmp_path, kind), "--dtype=bf16", "--layout", layout)
    json_lines("train", *flags, "--steps", 6, "--out", tmp_path / "a")
    json_lines("train", *flags, "--steps", 3, "--out", tmp_path / "b")
    json_lines("train", "--resume", tmp_path / "b", "--steps", 6, "--device", DEVICE)
    unbroken, resumed = (tmp_path / run / "model" / "model.safetensors" for run in "ab")
    assert unbroken.read_bytes() == resumed.read_bytes()
