"""`--same-bits` as users see it: the exported file and the log, whatever the layout."""

import hashlib
import itertools
import os
import subprocess

import pytest
import torch
from engine_support import (
    hub_folder,
    json_lines,
    rankwise,
    refusal,
    save_tiny,
    save_tokens,
    shakespeare,
)

MODELS = {
    "gpt2": {"n_head": 4, "n_layer": 4, "attn_pdrop": 0.1, "resid_pdrop": 0.1, "embd_pdrop": 0.1},
    "qwen3": {"num_attention_heads": 8, "num_key_value_heads": 4, "num_hidden_layers": 4}
    | {"attention_dropout": 0.1, "tie_word_embeddings": True},
}
SPLITS = ["dp=2", "dp=4", "dp=8", "tp=2", "tp=4", "pp=2", "pp=4", "dp=2,tp=2", "dp=2,pp=2"]
LAYOUTS = [
    *SPLITS,
    *(f"{split},microbatches=4" for split in SPLITS if split not in ("dp=8", "pp=4")),
    *(f"{split},sp=1" for split in ("tp=2", "tp=4", "dp=2,tp=2", "pp=2,tp=2")),
    *(
        f"{split},zero={stage}"
        for split, stage in itertools.product(("dp=2,microbatches=2", "dp=4,zero_group=2"), "123")
    ),
    *(
        f"pp=2,microbatches=4,chunks={chunks},schedule={schedule}"
        for chunks, schedule in itertools.product("12", ("gpipe", "zero_bubble"))
    ),
    "microbatches=2",
    "microbatches=8",
    "recompute=1",
    "pp=2,chunks=2",
    "pp=3,microbatches=4,balance=1",
    "pp=2,tp=2,scatter=1,overlap=1",
    "dp=2,pp=2,tp=2",
    "dp=2,pp=2,tp=2,sp=1,zero=3,recompute=1",
    "dp=4,zero=2 --backend gloo",
    "tp=4 --backend gloo",
    "dp=2,pp=2 --backend gloo",
]


def job_of(folder, kind, dtype):
    """An odd vocabulary, an odd batch, and labels that leave each sequence another count."""
    model = save_tiny(folder / "model", kind, **MODELS[kind])
    flags = f"--same-bits --seq-len 9 --batch 11 --ignore-token 5 --lr 0.003 --dtype {dtype}"
    return ("train", "--model", model, "--data", save_tokens(folder / "ids.npy"), *flags.split())


def outcome(run, lines):
    weights = sorted((run / "model").glob("*.safetensors"))
    assert weights
    curve = [(line["loss"], line["grad_norm"]) for line in lines]
    return hashlib.sha256(b"".join(map(type(run).read_bytes, weights))).hexdigest(), curve


def train(job, run, steps, layout="dp=1", **variables):
    flags = ("--steps", steps, "--out", run, "--overwrite", "--layout", *layout.split())
    return outcome(run, json_lines(*job, *flags, env=os.environ | variables))


def train_in_turn(job, run, steps_by_layout):
    lines = []
    for layout, steps in steps_by_layout.items():
        start = ("train", "--resume", run) if lines else (*job, "--out", run)
        lines += json_lines(*start, "--steps", steps, "--layout", *layout.split())
    return outcome(run, lines)


@pytest.mark.parametrize(("kind", "dtype"), [("gpt2", "fp32"), ("qwen3", "bf16")])
def test_a_run_that_is_resharded_twice_is_the_serial_run(kind, dtype, tmp_path):
    job = job_of(tmp_path, kind, dtype)
    turns = {"dp=2,tp=2,zero=1": 30, "pp=2,microbatches=4": 70, "tp=2,sp=1 --backend gloo": 100}
    assert train_in_turn(job, tmp_path / "a", turns) == train(job, tmp_path / "b", 100)


def test_without_the_flag_layouts_do_differ(tmp_path):
    job = [word for word in job_of(tmp_path, "gpt2", "fp32") if word != "--same-bits"]
    assert train(job, tmp_path / "a", 2)[0] != train(job, tmp_path / "a", 2, "dp=2")[0]


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs AVX-512")
@pytest.mark.parametrize("kind", MODELS)
def test_avx2_and_avx512_agree_in_fp32(kind, tmp_path):
    job = job_of(tmp_path, kind, "fp32")
    narrow = train(job, tmp_path / "a", 100, "tp=2", ATEN_CPU_CAPABILITY="avx2")
    assert narrow == train(job, tmp_path / "a", 100)


def test_verify_allows_no_error_and_refuses_what_it_cannot_serve():
    (report,) = json_lines("verify", "--same-bits", "--layout", "dp=2,tp=2", "--steps", 1)
    assert (report["verdict"], report["sensitivity"]) == ("equal", 0)
    assert "bit for bit" in rankwise("verify", "--same-bits", "--steps", 1).stdout
    assert "dp=3 must be a power of two" in refusal("train", "--same-bits", "--layout", "dp=3")


def test_the_flag_is_turned_off_with_a_note(tmp_path):
    rankwise("train", "--same-bits", "--steps", 1, "--out", tmp_path)
    resume = ("train", "--resume", tmp_path, "--steps", 2, "--layout", "dp=3")
    assert "power of two" in refusal(*resume)
    done = rankwise(*resume, "--same-bits=false")
    assert "same-bits has changed" in done.stdout + done.stderr


@pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="needs bf16 instructions")
def test_cpus_that_round_apart_are_told(tmp_path):
    job = ("train", "--same-bits", "--dtype", "bf16", "--steps", "1", "--out", tmp_path / "a")
    rankwise(*job)
    narrow = os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}
    done = rankwise("train", "--resume", tmp_path / "a", "--steps", 2, env=narrow)
    assert "this CPU uses fused multiply-adds" in done.stdout + done.stderr

    script = '[ "$RANK" = 0 ] || export ATEN_CPU_CAPABILITY=avx2; exec rankwise "$@"'
    launch = ("torchrun", "--standalone", "--nproc-per-node", "2", "--no-python", "sh", "-c")
    command = [*launch, script, "sh", *job, "--overwrite", "--layout", "dp=2"]
    mixed = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert mixed.returncode != 0
    assert "rank 1 uses fused multiply-adds" in mixed.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "dtype"), [("gpt2", "fp32"), ("qwen3", "bf16")])
def test_a_hundred_steps_give_one_hash_in_forty_layouts(kind, dtype, tmp_path):
    assert len(set(LAYOUTS)) >= 40
    job = job_of(tmp_path, kind, dtype)
    serial = train(job, tmp_path / "run", 100)
    assert [name for name in LAYOUTS if train(job, tmp_path / "run", 100, name) != serial] == []


@pytest.mark.slow
def test_distilgpt2_gives_one_hash_in_three_layouts(tmp_path):
    job = ("train", "--same-bits", "--model", hub_folder("distilbert/distilgpt2"))
    job += ("--data", shakespeare(), "--batch", 4, "--seq-len", 32)
    layouts = ("dp=1", "pp=2,tp=2,sp=1", "dp=2,zero=3,microbatches=2")
    first, *others = (train(job, tmp_path / "run", 5, layout) for layout in layouts)
    assert others == [first, first]
