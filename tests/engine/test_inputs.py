"""Ordinary files give the clean result, and bad ones a message that names the cause."""

import json
import shutil
import struct

import numpy as np
import pytest
from engine_support import edit_config, json_lines, rankwise, refusal, save_tiny, save_tokens
from safetensors.torch import load_file, save_file


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    for kind in ("gpt2", "llama", "mixtral"):
        save_tiny(folder / kind, kind)
    save_tokens(folder / "ids.npy")
    return folder


@pytest.fixture
def here(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "here"))
    return tmp_path / "here"


def losses(*flags):
    return [line["loss"] for line in json_lines("train", "--steps", 2, "--seq-len", 8, *flags)]


def test_a_config_file_is_read_as_people_save_it_and_flags_win(here):
    expected = losses(
        "--model", "gpt2", "--data", "ids.npy", "--lr", 0.01, "--no-shuffle", "--batch", 3
    )
    lines = [
        '\ufeffmodel = "gpt2"',
        "data='ids.npy'  # ids",
        "lr = 1e-2",
        "no_shuffle = true",
        "batch = 5",
        "seq-len = 4",
    ]
    (here / "run.toml").write_bytes("\r\n".join(lines).encode())
    assert losses("run.toml", "--batch", 3) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seq_length = 4", "Did you mean 'seq-len'?"),
        ('steps = "many"', 'steps is "many". Give a whole number'),
        ("layout = dp=2", "line 1"),
        ("seq-len = 4\nseq_len = 5", "one key"),
    ],
)
def test_a_bad_config_file(here, text, message):
    (here / "run.toml").write_text(text)
    assert message in refusal("verify", "run.toml")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--layout tp=5", "Try dp=5"),
        ("--layout dp=2 --layout pp=9", "Try dp=3,pp=3"),
        ("--layout dp=500000", "this machine has"),
        ("--seq-len 257", "positions for 1 to 256"),
        ("--batch 0", "batch is 0"),
        ("--steps 1.5", "--steps is 1.5"),
        ("--lr nan", "lr is"),
        ("--dtype fp8", "bf16, fp16, fp32, fp64"),
        ("--data absent.txt", "absent.txt"),
        ("--model ./absent", "does not exist"),
        ("--model gpt2", "position 0"),
        ("--sweep 0", "--sweep 0"),
    ],
)
def test_bad_flags(here, flags, message):
    assert message in refusal("verify", *flags.split())


def test_text_is_the_same_with_a_bom_and_crlf(here):
    text = "één, twee,\ndrie.\n" * 20
    (here / "clean.txt").write_bytes(text.encode())
    (here / "from windows.txt").write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    assert losses("--data", "clean.txt") == losses("--data", "from windows.txt")


def test_every_kind_of_token_file_gives_the_same_run(here):
    ids = np.load("ids.npy").astype("<u2")
    ids.tofile("bare.bin")
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, len(ids)
    (here / "llmc.bin").write_bytes(header.tobytes() + ids.tobytes())
    expected = losses("--model", "gpt2", "--data", "ids.npy")
    assert losses("--model", "gpt2", "--data", "llmc.bin") == expected
    assert losses("--model", "gpt2", "--data", "bare.bin", "--token-width", 2) == expected
    assert "--token-width" in refusal("train", "--model", "gpt2", "--data", "bare.bin")


def test_prefixes_masks_and_a_head_stored_twice(here):
    job = ("--model", "gpt2", "--data", "ids.npy")
    expected = losses(*job)
    tensors = load_file("gpt2/model.safetensors")
    tensors["lm_head.weight"] = tensors["transformer.wte.weight"].clone()
    tensors["transformer.h.0.attn.bias"] = tensors["lm_head.weight"].new_ones(1, 1, 32, 32)
    save_file(
        {"module._orig_mod." + name: t for name, t in tensors.items()}, "gpt2/model.safetensors"
    )
    assert losses(*job) == expected
    tensors["lm_head.weight"][0, 0] += 1
    save_file(tensors, "gpt2/model.safetensors")
    assert "tie_word_embeddings" in refusal("verify", *job)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("gpt2", {"n_layer": 3}, "no tensor h.2.ln_1.weight"),
        ("gpt2", {"n_layer": 1}, "no place for"),
        ("gpt2", {"n_embd": 48}, "calls for floats of shape [37, 48]"),
        ("gpt2", {"n_head": "six"}, "n_head"),
        ("gpt2", {"vocab_size": None}, "vocab_size is null"),
        ("llama", {"rms_norm_eps": None}, "rms_norm_eps is null"),
        ("gpt2", {"tie_word_embeddings": False}, "lm_head.weight"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"activation_function": "mish"}, "activation_function"),
        ("gpt2", {"model_type": "bert"}, '"bert"'),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("mixtral", {"output_router_logits": True}, "output_router_logits"),
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(here, kind, changes, message):
    edit_config(here / kind, **changes)
    assert message in refusal("verify", "--model", kind, "--data", "ids.npy", "--seq-len", 8)


def test_damaged_weights(here):
    file = here / "gpt2" / "model.safetensors"
    for content, message in [
        (file.read_bytes()[:-100], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "LFS"),
        (b"<!DOCTYPE html><html>Not found</html>", "HTML"),
    ]:
        file.write_bytes(content)
        assert message in refusal("verify", "--model", "gpt2", "--data", "ids.npy")


def test_a_folder_with_only_a_config_starts_from_the_seed(here):
    (here / "gpt2" / "model.safetensors").unlink()
    job = ("--model", "gpt2", "--data", "ids.npy", "--no-shuffle")
    assert losses(*job) == pytest.approx(losses(*job, "--layout", "tp=4,mode=2d"), rel=1e-6)
    assert losses(*job) != losses(*job, "--seed", 1)


@pytest.mark.parametrize("flag, name", [("--model", "gpt2"), ("--data", "ids.npy")])
def test_resuming_after_an_input_was_moved(here, flag, name):
    losses("--model", "gpt2", "--data", "ids.npy", "--out", "run")
    moved = (here / name).rename(f"moved-{name}")
    resume = ("train", "--resume", "run", "--steps", 3)
    assert f"{name}, which is no longer there. Give its new place with {flag}" in refusal(*resume)
    assert [line["step"] for line in json_lines(*resume, flag, moved)] == [3]


def test_a_megatron_name_resumes_from_another_directory(here):
    np.load("ids.npy").astype("<u2").tofile("corpus.bin")
    count = len(np.load("ids.npy"))
    (here / "corpus.idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQiq", 1, 8, 1, 0, count, 0))
    losses("--model", "gpt2", "--data", "corpus", "--out", "run")
    assert len(json_lines("train", "--resume", here / "run", "--steps", 3, cwd=here.parent)) == 1


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mixtral"])
def test_balancing_moves_layers_away_from_a_costly_head(tmp_path, kind):
    config = {"model_type": kind, "num_hidden_layers": 8, "hidden_size": 16, "vocab_size": 4000}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 32}
    (tmp_path / "config.json").write_text(json.dumps(config))
    job = ("--model", tmp_path, "--layout", "pp=3,balance=1")
    assert json_lines("plan", *job)[0]["parts"] == [[[0, 3]], [[3, 7]], [[7, 8]]]
    assert json_lines("verify", *job, "--seq-len", 8)[0]["verdict"] == "equal"


def test_a_plan(here):
    (plan,) = json_lines("plan", "--layout", "dp=2,pp=2,tp=2,zero=1", "--model", "gpt2")
    assert plan["world"] == 8
    assert plan["groups"]["pipeline"] == [[0, 2], [1, 3], [4, 6], [5, 7]]
    assert plan["parts"] == [[[0, 1]], [[1, 2]]]
    assert plan["orders"][1] == [["F", 0, 0], ["B", 0, 0], ["F", 0, 1], ["B", 0, 1]]
    assert plan["memory"][0]["optimizer_bytes"] == pytest.approx(
        plan["memory"][0]["parameter_bytes"], rel=0.02
    )
    assert "bubble 33.3%" in rankwise("plan", "--layout", "pp=2", "--layers", 4).stdout
    assert "without layers" in refusal("plan", "--layout", "pp=4", "--layers", 3)


def test_a_plan_of_16384_ranks_for_a_large_model(here):
    config = {
        "model_type": "llama",
        "num_hidden_layers": 128,
        "hidden_size": 16384,
        "num_attention_heads": 128,
    }
    (here / "llama" / "config.json").write_text(json.dumps(config))
    (plan,) = json_lines(
        "plan", "--layout", "dp=128,pp=16,tp=8,zero=1,chunks=4,microbatches=64", "--model", "llama"
    )
    assert len(plan["memory"]) == 16384
