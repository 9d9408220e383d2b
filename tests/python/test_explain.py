"""Real Gloo programs, traced and explained."""

import contextlib
import inspect
import json
import multiprocessing
import os
import shutil
import signal
import struct
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from gloo_programs import FAULTS, HONEST, reduce_op_that_the_backend_lacks

import rankwise
from rankwise import _torch
from rankwise._core import Status
from rankwise._spawn import run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")

STATUSES = {"ok": 0, "fault": 1, None: 2, "inconclusive": 3}


def explain(folder):
    result = subprocess.run(["rankwise", "explain", folder, "--json"], capture_output=True)
    report = json.loads(result.stdout or '{"findings": []}')
    assert result.returncode == STATUSES[report.get("verdict")]
    return report


def as_nccl_leaves_it(folder):
    """Explains a copy in which no call is seen to be waited for, to end or to fail."""
    header, volumes, entry = struct.Struct("<40xQ16xq"), struct.Struct("<8xQ"), 3
    copy = shutil.copytree(folder, folder.with_name(folder.name + "-nccl"))
    for path in copy.iterdir():
        log = bytearray(path.read_bytes())
        log[header.size - 8 : header.size] = bytes(8)
        at, (used,) = 136, volumes.unpack_from(log, header.size)
        while at < 136 + used:
            if log[at] != entry:
                at += 8 + -(-int.from_bytes(log[at + 4 : at + 8], "little") // 8) * 8
                continue
            if log[at + 1] != Status.REFUSED:
                log[at + 1] = Status.STARTED
            at += 40
        path.write_bytes(log)
    return explain(copy)


def run_rank(program, rank, world, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    signal.signal(signal.SIGABRT, signal.SIG_DFL)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=world)
    dist.barrier()
    with rankwise.trace(folder / "log"):
        program(rank)


@contextlib.contextmanager
def job(program, world, folder):
    """Unlike a launcher, lets ranks hang, and lets the others go on when one fails."""
    _torch.import_compiler()
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(program, r, world, folder)) for r in range(world)]
    try:
        for rank in ranks:
            rank.start()
        yield ranks
    finally:
        for rank in ranks:
            rank.kill()
        for rank in ranks:
            rank.join()


def summary(report):
    if not report["findings"]:
        return None
    finding = report["findings"][0]
    return {key: finding.get(key) for key in ("cause", "ranks", "field")}


def marked_lines(program):
    lines, first = inspect.getsourcelines(program)
    return {f"gloo_programs.py:{first + i}" for i, line in enumerate(lines) if "# here" in line}


@pytest.mark.parametrize(("program", "world", "expected"), FAULTS)
def test_a_fault_is_explained_while_the_job_runs_and_after(program, world, expected, tmp_path):
    with job(program, world, tmp_path) as ranks:
        deadline = time.monotonic() + 30
        while summary(report := explain(tmp_path / "log")) != expected:
            assert time.monotonic() < deadline, report
        for rank in ranks[::2]:
            rank.terminate()
    reduced = [as_nccl_leaves_it(tmp_path / "log")] if program.on_nccl else []
    for explained in (report, explain(tmp_path / "log"), *reduced):
        assert summary(explained) == expected
        assert marked_lines(program) <= {
            call["where"] for call in explained["findings"][0]["calls"]
        }


@pytest.mark.parametrize(("program", "world"), HONEST)
def test_an_honest_program_raises_no_alarm(program, world, tmp_path):
    def traced():
        with rankwise.trace(tmp_path / "log"):
            program(dist.get_rank())

    run_on_ranks(traced, world)
    for report in (explain(tmp_path / "log"), as_nccl_leaves_it(tmp_path / "log")):
        assert (report["verdict"], report["notes"]) == ("ok", [])
        assert report["checked"] >= world
    (tmp_path / "log" / "rank-1.trace").unlink()
    assert explain(tmp_path / "log")["verdict"] == "inconclusive"


def test_the_backends_own_error_is_shown(tmp_path):
    with job(reduce_op_that_the_backend_lacks, 2, tmp_path) as ranks:
        for rank in ranks:
            rank.join()
    [finding] = explain(tmp_path / "log")["findings"]
    assert "BAND" in finding["detail"] and "BAND" in finding["calls"][0]["error"]


def test_a_running_job_that_makes_progress_is_not_a_hang(tmp_path):
    def uneven_pace(rank):
        while True:
            time.sleep(0.02 * rank)
            dist.barrier()

    with job(uneven_pace, 2, tmp_path):
        deadline = time.monotonic() + 30
        while (report := explain(tmp_path / "log")).get("checked", 0) < 4 or report["findings"]:
            assert time.monotonic() < deadline, report
    assert report["notes"] == ["Still running: ranks 0, 1."]


SCRIPT = """
import os, sys, torch, torch.distributed as dist

def main(rank, store):
    dist.init_process_group("gloo", store, rank=rank, world_size=2)
    dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank else torch.float32))
    dist.barrier()
    dist.destroy_process_group()

if __name__ == "__main__":
    if "RANK" in os.environ:
        main(int(os.environ["RANK"]), sys.argv[1])
    else:
        torch.multiprocessing.start_processes(main, (sys.argv[1],), 2, start_method=sys.argv[2])
"""


@pytest.mark.slow
@pytest.mark.parametrize("start", ["torchrun", "spawn", "fork"])
def test_the_runner_traces_an_unchanged_script(start, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    runner = ["-m", "rankwise.run", "--trace", "log", "train.py", f"file://{tmp_path}/store", start]
    command = [sys.executable, *(torchrun if start == "torchrun" else []), *runner]
    subprocess.run(
        command,
        cwd=tmp_path,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        check=True,
        timeout=300,
    )
    report = explain(tmp_path / "log")
    assert summary(report) == {"cause": "mismatch", "ranks": [0, 1], "field": "dtype"}
    assert (report["findings"][0]["calls"][0]["where"], report["notes"]) == ("train.py:6", [])
