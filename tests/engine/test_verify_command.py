import itertools
import json
import re

import pytest
from engine_support import (
    hub_folder,
    json_lines,
    peak_megabytes,
    rankwise,
    save_tiny,
    save_tokens,
    shakespeare,
)

SHORT = ("--seq-len", 16, "--steps", 2)
THIRTY_TWO_RANKS = [
    "dp=4,pp=2,tp=4,mode=2d",
    "dp=2,pp=2,tp=8,mode=2.5d,depth=2",
    "dp=2,pp=2,tp=8,mode=3d",
]


def check_equal(layouts, *flags):
    reports = json_lines("verify", *flags, *(f"--layout={layout}" for layout in layouts))
    assert [report["layout"] for report in reports] == layouts
    for report in reports:
        assert (report["verdict"], report["findings"]) == ("equal", [])
        assert report["checked"] > 100
        assert 0 < report["sensitivity"] < 1e-4


def test_the_report_reads_at_a_glance(tmp_path):
    result = rankwise(
        "verify", "--layout", "dp=2,pp=2,tp=2", *SHORT, "--html", tmp_path / "page.html"
    )
    assert re.search(r"on 8 ranks, 2 steps.*\n.*equal.*\d+ tensors", result.stdout)
    assert "\x1b" not in result.stdout + result.stderr
    assert "h.7.mlp.c_proj.weight" in (tmp_path / "page.html").read_text()


def test_all_27_mixes():
    check_equal(
        [f"dp={d},pp={p},tp={t}" for d, p, t in itertools.product((1, 2, 3), repeat=3)], *SHORT
    )


def test_gloo():
    check_equal(["dp=2,pp=2,tp=2", "dp=3", "pp=2,tp=3"], *SHORT, "--backend", "gloo")


@pytest.mark.parametrize("dtype", ["fp64", "bf16", "fp16"])
def test_other_dtypes(dtype):
    (report,) = json_lines("verify", "--layout", "dp=2,pp=2,tp=2,zero=1", "--dtype", dtype, *SHORT)
    assert report["verdict"] == "equal"
    assert 0 < report["sensitivity"] < (1e-13 if dtype == "fp64" else 0.1)


def test_a_batch_whose_labels_are_all_ignored_proves_nothing(tmp_path):
    (tmp_path / "same.txt").write_text("a" * 200)
    (report,) = json_lines(
        "verify", "--data", tmp_path / "same.txt", "--ignore-token", ord("a"), *SHORT, status=3
    )
    assert report["verdict"] == "inconclusive"


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("gpt2", "--batch 4 --steps 60 --lr 0.01"),  # a few tokens come to dominate the noise
        ("llama", "--batch 4 --steps 60 --lr 0.003 --dtype fp64"),
        ("llama", "--batch 1 --steps 60 --seq-len 2"),  # "ee" has no gradient for queries
    ],
)
def test_no_false_alarm_as_a_model_learns(kind, flags, tmp_path):
    model = save_tiny(tmp_path / "model", kind, vocab_size=256)
    (model / "model.safetensors").unlink()
    check_equal(["tp=2"], "--model", model, "--seq-len", 8, *flags.split())


def test_a_reference_that_is_not_finite_proves_nothing(tmp_path):
    model = save_tiny(tmp_path / "model", vocab_size=256)
    flags = ("--model", model, "--eps", 0, "--seq-len", 1, "--layout", "tp=2")
    assert json_lines("verify", *flags, status=3)[0]["verdict"] == "inconclusive"


def test_a_sweep_prints_a_table(tmp_path):
    model, data = save_tiny(tmp_path / "model", "mixtral"), save_tokens(tmp_path / "ids.npy")
    lines = rankwise(
        "verify", "--model", model, "--data", data, "--sweep", 4, *SHORT
    ).stdout.splitlines()
    assert all(line.startswith("equal") for line in lines[1:-2])
    assert lines[-1] == f"{len(lines) - 3} of {len(lines) - 3} layouts equal"
    assert any("ep=2" in line for line in lines)


@pytest.mark.slow
def test_thirty_two_ranks_and_grids_of_side_three():
    check_equal([*THIRTY_TWO_RANKS, "tp=9,mode=2d", "tp=27,mode=3d"])


@pytest.mark.slow
def test_the_sweep_of_the_built_in_model():
    reports = json_lines("verify", "--sweep", 8, *SHORT)
    assert len(reports) >= 40
    assert {report["verdict"] for report in reports} == {"equal"}


@pytest.mark.slow
def test_distilgpt2_under_ten_gigabytes():
    hub_folder("distilbert/distilgpt2")
    flags = "--model distilbert/distilgpt2 --layout dp=2,pp=2,tp=2 --steps 2"
    flags += " --seq-len 64 --batch 8 --json"
    output, peak = peak_megabytes("verify", "--data", shakespeare(), *flags.split())
    assert json.loads(output)["verdict"] == "equal"
    assert peak * 2**20 < 10e9


@pytest.mark.slow
def test_a_real_llama():
    model = hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    flags = ("--model", model, "--data", shakespeare(), "--batch", 2, "--layout", "tp=3,pp=2")
    (report,) = json_lines("verify", *flags, *SHORT)
    assert (report["verdict"], report["findings"]) == ("equal", [])
    assert report["checked"] > 1000
