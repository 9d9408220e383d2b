"""Jobs that a launcher starts, of tests/engine/comm/rank_program.cpp."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from rankwise._spawn import reserved_port, run_on_ranks

PROGRAM = Path(shutil.which("rankwise") or "").parent.parent / "tests" / "rank_program"
pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="needs the C++ tests to be built")


def results(ranks, stops=0):
    total = sum(range(ranks))
    return [f"rank {r}: sum {total}, stops {stops}, alone 1" for r in range(ranks) for _ in "12"]


def run_job(commands, environments):
    """Starts the ranks by hand, so that no launcher ends the survivors of a failure."""
    with contextlib.ExitStack() as stack:
        ranks = []
        for command, environment in zip(commands, environments, strict=True):
            variables = {**os.environ, **{name: str(value) for name, value in environment.items()}}
            variables.pop("GLOO_SOCKET_IFNAME", None)
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            ranks.append(
                stack.enter_context(subprocess.Popen(map(str, command), env=variables, **pipes))
            )
            stack.callback(ranks[-1].kill)
        return [(rank.communicate(timeout=60)[0], rank.returncode) for rank in ranks]


def srun(*arguments, tasks=3, started=None, timeout=120):
    started = range(tasks) if started is None else started
    with reserved_port() as port:
        step = {
            "SLURM_STEP_NUM_TASKS": tasks,
            "SLURM_STEP_TASKS_PER_NODE": tasks,
            "SLURM_STEP_NODELIST": "localhost",
            "MASTER_PORT": port,
        }
        return run_job(
            [[PROGRAM, "job", 3, timeout, *arguments] for _ in started],
            [{**step, "SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in started],
        )


def lines_of(outcomes):
    assert [status for _, status in outcomes] == [0] * len(outcomes), outcomes
    return [line for text, _ in outcomes for line in text.splitlines()]


def test_ranks_join_by_slurms_variables_and_hear_of_sigterm():
    assert lines_of(srun("stop", 1)) == results(3, stops=1)


@pytest.mark.parametrize("victim", [1, pytest.param(0, marks=pytest.mark.slow)])
def test_a_killed_rank_is_named_and_ends_even_a_busy_one(victim):
    for rank, (text, status) in enumerate(srun("die", victim)):
        if rank != victim:
            assert status == 2 and f"rank {victim} was killed" in text, text


def test_every_rank_shows_the_first_error():
    assert srun("throw", 2) == [("rankwise: rank 2: out of luck\n", 2)] * 3


@pytest.mark.slow
@pytest.mark.parametrize("missing", [0, 1])
def test_a_rank_that_never_joins_is_named(missing):
    for text, status in srun(started=[1 - missing, 2], timeout=4):
        assert status == 2 and f"4 s: rank {missing} never joined the job" in text, text


def test_a_job_of_the_wrong_size_is_refused():
    [(text, status)] = srun(tasks=2, started=[0])
    assert status == 2 and "srun started 2 processes, but this run has 3 ranks" in text


@pytest.mark.slow
@pytest.mark.parametrize("agent_store", [True, False])
def test_torchrun(agent_store):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
    command = [*torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2", PROGRAM, "job", 2, 120]
    lines = lines_of(
        run_job([command], [{"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": int(not agent_store)}])
    )
    assert sorted(line for line in lines if line.startswith("rank ")) == results(2)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_mpirun():
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 3, PROGRAM, "job", 3, 120]
    assert sorted(lines_of(run_job([mpirun], [{}]))) == results(3)
    [(text, status)] = run_job([[*mpirun, "die", 1]], [{}])
    assert status != 0 and "rank 1" in text


@pytest.mark.slow
def test_ranks_meet_again_after_two_agents_have_restarted_them(tmp_path):
    """The second agent sees no failure of its own, so it counts no restart."""
    (once := tmp_path / "once").touch()
    with reserved_port() as port:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--no-python"]
        torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--max-restarts=2"]
        torchrun += ["--local-addr=127.0.0.1"]
        rank = shlex.join(map(str, [PROGRAM, "job", 2, 20, "once", 0, once]))
        outlives_its_failure = ["sh", "-c", f"{rank} || exec sleep 60"]
        agents = [[*torchrun, "sh", "-c", rank], [*torchrun, *outlives_its_failure]]
        lines = lines_of(run_job(agents, [{}, {}]))
    assert sorted(line for line in lines if line.startswith("rank ")) == results(2)


@pytest.mark.slow
def test_mpich(tmp_path):
    """Its launcher is installed apart, since Open MPI's has the same names."""
    if not (conda := shutil.which("micromamba") or shutil.which("mamba")):
        pytest.skip("needs micromamba or mamba, to install MPICH")
    channel = ["--override-channels", "--channel", "conda-forge"]
    subprocess.run(
        [conda, "create", "-qy", "-p", tmp_path / "mpich", *channel, "mpich=4"], check=True
    )
    mpiexec = [tmp_path / "mpich/bin/mpiexec", "-hosts", "127.0.0.1", "-n", 3]
    assert sorted(lines_of(run_job([[*mpiexec, PROGRAM, "job", 3, 120]], [{}]))) == results(3)


@pytest.fixture
def two_hosts():
    """Two network namespaces joined by a cable, at 10.77.0.1 and 10.77.0.2."""
    hosts = [f"rankwise-{os.getpid()}-{i}" for i in (1, 2)]
    with contextlib.ExitStack() as stack:
        try:
            for host in hosts:
                subprocess.run(["ip", "netns", "add", host], check=True)
                stack.callback(subprocess.run, ["ip", "netns", "delete", host])
            steps = [f"-n {hosts[0]} link add cable type veth peer name cable netns {hosts[1]}"]
            for i, host in enumerate(hosts, 1):
                steps += [f"-n {host} address add 10.77.0.{i}/24 dev cable"]
                steps += [f"-n {host} link set {device} up" for device in ("cable", "lo")]
            for step in steps:
                subprocess.run(["ip", *step.split()], check=True)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("cannot make network namespaces")
        yield hosts


@pytest.mark.slow
def test_a_job_spans_two_hosts(two_hosts):
    def run(masters, *arguments):
        return run_job(
            [
                ["ip", "netns", "exec", two_hosts[r // 2], PROGRAM, "job", 4, 120, *arguments]
                for r in range(4)
            ],
            [
                {"RANK": r, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": masters[r // 2]}
                for r in range(4)
            ],
        )

    # On its own host, the master's name may resolve to loopback.
    lines = lines_of(run(["127.0.0.1", "10.77.0.1"]))
    assert [line for line in lines if line.startswith("rank ")] == results(4)
    assert "rank 2 was killed" in run(["10.77.0.1"] * 2, "die", 2)[1][0]


def test_our_gloo_backend_talks_to_pythons(tmp_path):
    def python_rank():
        store = dist.FileStore(str(tmp_path / "store"), 2)
        with subprocess.Popen([PROGRAM, "peer", tmp_path / "store"]) as peer:
            group = dist.ProcessGroupGloo(store, 0, 2, timedelta(seconds=60))
            tensor, answer = torch.ones(1000).double(), torch.empty(1000).double()
            group.allreduce([tensor]).wait()
            group.broadcast([tensor + 1]).wait()
            group.recv([answer], 1, 5).wait()
            group.barrier().wait()
        return peer.returncode, answer.tolist()

    expected = [2.0 * (i + 2) for i in range(1000)]
    assert run_on_ranks(python_rank, 1, process_group=False) == [(0, expected)]
