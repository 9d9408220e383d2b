import json
import subprocess
from pathlib import Path

import pytest
from engine_support import rankwise
from machine import BACKEND, GPUS, RANKS, torchrun

pytestmark = pytest.mark.slow

PROGRAM = Path(__file__).with_name("program.py")


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "lo")


def check(*options, flags=(), status=0):
    backend = BACKEND if RANKS == 2 else "gloo"  # whose ranks can share a card
    command = [*torchrun(2), PROGRAM, backend, *options]
    return json.loads(rankwise("check", "--json", *flags, "--", *command, status=status).stdout)


@pytest.mark.parametrize("precision", ["bf16", "autocast"])
def test_an_honest_run_in_16_bits_is_equal(precision):
    report = check(precision)
    assert report["checked"] > 30 and report["sensitivity"] < 1e-4


def test_a_missing_reduction_is_named():
    assert check("bf16", "unreduced", status=1)["findings"][0]["cause"] == "unreduced"


@pytest.mark.skipif(not GPUS, reason="TF32 needs a GPU")
def test_tf32_is_no_alarm():
    assert check("tf32")["checked"] > 30


@pytest.mark.skipif(not GPUS, reason="a CUDA graph needs a GPU")
def test_a_check_ends_at_a_graph():
    assert any("CUDA graph" in entry["why"] for entry in check("graph")["unchecked"])


def test_a_trace_holds_the_calls_of_ddp_and_of_the_program(tmp_path):
    program = [PROGRAM, BACKEND, *["graph"] * bool(GPUS)]
    subprocess.run(
        [*torchrun(RANKS), "-m", "rankwise.run", "--trace", tmp_path, *program],
        check=True,
        timeout=120,
    )
    report = json.loads(rankwise("explain", tmp_path, "--json").stdout)
    assert report["verdict"] == "ok" and report["checked"] >= 8


def test_a_stuck_rank_is_blamed():
    finding = check("stuck", flags=("--timeout", 5), status=1)["findings"][0]
    assert (finding["cause"], finding["ranks"]) == ("absent", [1])
