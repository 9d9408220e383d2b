import json
import resource
import shutil
import signal
import subprocess
import time
from functools import partial

import pytest
import torch
import transformers
from engine_support import (
    edit_config,
    hub_folder,
    json_lines,
    load,
    logits_and_loss,
    peak_megabytes,
    rankwise,
    refusal,
    save_tiny,
    save_tokens,
    sequences,
    shakespeare,
)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("données de test")
    model = save_tiny(folder / "model", attn_pdrop=0.1, resid_pdrop=0.1)
    flags = "--seq-len 16 --lr 0.003 --warmup-steps 2 --decay-steps 8 --seed 7"
    return ("train", "--model", model, "--data", save_tokens(folder / "ids.npy"), *flags.split())


def curve(lines):
    return [(line["step"], line["loss"], line["grad_norm"], line["lr"]) for line in lines]


def logged(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def weights(run):
    return (run / "model" / "model.safetensors").read_bytes()


@pytest.mark.parametrize("backend", ["threads", "gloo"])
def test_repeating_or_resuming_gives_the_same_bits(job, backend, tmp_path):
    job += ("--layout", "dp=2,tp=2,zero=1", "--backend", backend)
    unbroken = json_lines(*job, "--steps", 6, "--out", tmp_path / "a")
    first = json_lines(*job, "--steps", 3, "--out", tmp_path / "b")
    rest = json_lines("train", "--resume", tmp_path / "b", "--steps", 6, "--backend", backend)
    assert curve(first + rest) == curve(unbroken) == curve(logged(tmp_path / "b"))
    assert weights(tmp_path / "a") == weights(tmp_path / "b")


def test_resuming_under_another_layout(job, tmp_path):
    unbroken = json_lines(
        *job,
        "--layout",
        "dp=2,tp=2,zero=1",
        "--steps",
        8,
        "--save-every",
        2,
        "--out",
        tmp_path / "a",
    )
    assert len(list((tmp_path / "a" / "checkpoints").iterdir())) == 3
    earlier = min((tmp_path / "a" / "checkpoints").iterdir())
    assert "later steps" in refusal("train", "--resume", earlier)
    rest = json_lines(
        "train", "--resume", earlier, "--layout", "pp=2,tp=4,mode=2d", "--out", tmp_path / "b"
    )
    assert [line["loss"] for line in rest] == pytest.approx(
        [line["loss"] for line in unbroken[4:]], rel=1e-6
    )
    rankwise("diff", tmp_path / "b" / "model", max((tmp_path / "b" / "checkpoints").iterdir()))


@pytest.mark.parametrize("backend", ["threads", "gloo"])
def test_sigterm_saves_and_exits(job, backend, tmp_path):
    words = [
        *job,
        "--layout",
        "pp=2",
        "--backend",
        backend,
        "--out",
        tmp_path,
        "--steps",
        10**6,
        "--json",
    ]
    with subprocess.Popen(
        ["rankwise", *map(str, words)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        run.stdout.readline()
        run.send_signal(signal.SIGTERM)
        _, messages = run.communicate(timeout=60)
    assert run.returncode == 0 and "--resume" in messages
    done = len(logged(tmp_path))
    assert [
        line["step"] for line in json_lines("train", "--resume", tmp_path, "--steps", done + 1)
    ] == [done + 1]


def test_another_run_is_never_replaced_unasked(job, tmp_path):
    rankwise(*job, "--steps", 2, "--out", tmp_path)
    before = weights(tmp_path)
    assert "--overwrite" in refusal(*job, "--steps", 1, "--out", tmp_path)
    assert "which this run reads" in refusal(
        *job, "--model", tmp_path / "model", "--out", tmp_path, "--overwrite"
    )
    assert "has done 2" in refusal("train", "--resume", tmp_path, "--steps", 1)
    assert weights(tmp_path) == before
    rankwise(*job, "--steps", 1, "--out", tmp_path, "--overwrite")
    assert len(logged(tmp_path)) == 1


def test_without_out_each_run_gets_a_new_folder(job, tmp_path):
    for name in ("rankwise-run", "rankwise-run-2"):
        result = rankwise(*job, "--steps", 2, cwd=tmp_path)
        assert f"{name}/model" in result.stderr and "0:00 left" in result.stderr
        assert "tokens/s" in result.stdout


def test_a_copied_checkpoint_does_not_make_its_surroundings_a_run(job, tmp_path):
    rankwise(*job, "--steps", 1, "--out", tmp_path / "run")
    shutil.copytree(tmp_path / "run" / "checkpoints", tmp_path / "checkpoints")
    shutil.copytree(job[2], tmp_path / "model")
    before = weights(tmp_path)
    rankwise(
        "train", "--resume", "checkpoints/step-1", "--model", "model", "--steps", 2, cwd=tmp_path
    )
    assert weights(tmp_path) == before != weights(tmp_path / "rankwise-run")
    edit_config(tmp_path / "model", n_head=2)
    assert "n_head = 6" in refusal("train", "--resume", "run", "--model", "model", cwd=tmp_path)


def test_rewinding_drops_the_abandoned_steps(job, tmp_path):
    rankwise(*job, "--steps", 6, "--save-every", 2, "--out", tmp_path)
    rankwise("train", "--resume", tmp_path / "checkpoints" / "step-2", "--overwrite", "--steps", 3)
    rankwise("train", "--resume", tmp_path, "--steps", 5)
    assert [line["step"] for line in logged(tmp_path)] == [1, 2, 3, 4, 5]


def test_a_folder_takes_one_run_at_a_time(job, tmp_path):
    words = ["rankwise", *map(str, job), "--out", tmp_path, "--steps", "1000000"]
    with subprocess.Popen(words, stdout=subprocess.PIPE) as run:
        try:
            run.stdout.readline()
            assert "right now" in refusal(*job, "--out", tmp_path, "--overwrite")
        finally:
            run.kill()


def test_a_run_that_breaks_down_fails_and_keeps_its_checkpoints(job, tmp_path):
    job += ("--eps", 0, "--save-every", 1, "--out", tmp_path)  # unused positions divide 0 by 0
    assert "broken down" in rankwise(*job, "--seq-len", 1, status=2).stderr
    assert (tmp_path / "checkpoints" / "step-1").exists() and not (tmp_path / "model").exists()


def test_a_limit_on_file_sizes_is_named(job, tmp_path):
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (4096, 4096))
    result = rankwise(*job, "--steps=1", "--out", tmp_path, status=2, preexec_fn=limit)
    assert "File too large" in result.stderr


def test_a_flipped_byte_is_found_and_its_file_named(job, tmp_path):
    rankwise(*job, "--layout", "tp=2", "--steps", 1, "--out", tmp_path)
    shard = max(tmp_path.glob("checkpoints/*/*.safetensors"))
    damaged = bytearray(shard.read_bytes())
    damaged[-9] ^= 1
    shard.write_bytes(damaged)
    assert shard.name in refusal("train", "--resume", tmp_path, "--steps", 2)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_half_precision_follows_the_fp32_curve(job, dtype, tmp_path):
    job += ("--steps", 8, "--layout", "dp=2,tp=2,zero=1")
    wide = json_lines(*job, "--out", tmp_path / "wide")
    narrow = json_lines(*job, "--dtype", dtype, "--out", tmp_path / "narrow")
    assert curve(narrow) != curve(wide)
    assert [line["loss"] for line in narrow] == pytest.approx(
        [line["loss"] for line in wide], rel=2e-3
    )
    assert ("loss_scale" in narrow[0]) == (dtype == "fp16")


def test_the_built_in_model_learns_and_transformers_loads_it(tmp_path):
    lines = json_lines(
        "train",
        "--steps",
        12,
        "--seq-len",
        16,
        "--holdout",
        0.1,
        "--layout",
        "pp=2,tp=2",
        "--out",
        tmp_path,
    )
    assert lines[-1]["eval_loss"] < lines[0]["initial_eval_loss"] - 0.5
    assert load(tmp_path / "model").config.n_head == 24


@pytest.mark.slow
def test_a_kill_at_any_moment_leaves_a_run_that_resumes(job, tmp_path):
    job += ("--layout", "dp=2,tp=2,zero=1", "--save-every", 1, "--keep", 1)
    unbroken = curve(json_lines(*job, "--steps", 60, "--out", tmp_path / "unbroken"))
    generator = torch.Generator().manual_seed(0)
    for delay in torch.rand(50, generator=generator) * 0.05:
        run = tmp_path / "run"
        with subprocess.Popen(
            ["rankwise", *map(str, job), "--steps", "60", "--out", run], stdout=subprocess.PIPE
        ) as child:
            for _ in range(2):  # the first checkpoint is complete before the second step is printed
                child.stdout.readline()
            time.sleep(delay.item())
            child.kill()
        last = min(len(logged(run)) + 1, 60)
        rankwise("train", "--resume", run, "--steps", last)
        assert curve(logged(run)) == unbroken[:last]
        shutil.rmtree(run)


@pytest.mark.slow
def test_fine_tuning_distilgpt2_lowers_the_loss_that_transformers_sees(tmp_path):
    hub_folder("distilbert/distilgpt2")
    flags = "--model distilbert/distilgpt2 --layout pp=2,tp=2 --steps 8 --seq-len 64 --batch 4"
    flags += " --lr 1e-4 --holdout 0.002"
    lines = json_lines("train", "--data", shakespeare(), "--out", tmp_path, *flags.split())
    assert lines[-1]["eval_loss"] < lines[0]["initial_eval_loss"] - 0.1

    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "model").encode(
        shakespeare().read_text()
    )
    count = (len(tokens) - 1) // 64
    held_out = -(-count * 2 // 1000)
    with torch.no_grad():
        _, loss = logits_and_loss(
            load(tmp_path / "model"), sequences(tokens, count - held_out, held_out, 64)
        )
    assert lines[-1]["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.slow
def test_memory_stays_flat_over_a_thousand_steps(tmp_path):
    job = ("train", "--layout", "pp=2,tp=2", "--seq-len", 8, "--batch", 2)
    peaks = [
        peak_megabytes(*job, "--steps", steps, "--out", tmp_path / str(steps))[1]
        for steps in (50, 1000)
    ]
    assert peaks[1] < peaks[0] * 1.03


def test_epochs_count_from_the_start_of_the_run(tmp_path):
    (tmp_path / "text").write_text("a" * 41)

    def steps(*flags):
        return [line["step"] for line in json_lines("train", *flags, cwd=tmp_path)]

    flags = ["--data", "text", "--seq-len", 4, "--batch", 4, "--out", "run"]
    assert steps(*flags, "--epochs", 1) == [1, 2, 3]
    assert steps("--resume", "run") == []
    assert steps("--resume", "run", "--epochs", 2, "--batch", 8) == [4]
    assert steps("--resume", "run", "--epochs", 3, "--batch", 2, "--seq-len", 8) == [5, 6, 7]
    assert "Give one of them" in refusal("train", "--epochs", 1, "--steps", 1, cwd=tmp_path)
