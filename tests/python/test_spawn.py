import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import rankwise
from rankwise._spawn import RankError, run_on_ranks


def sum_of_ranks():
    total = torch.tensor(float(dist.get_rank()))
    dist.all_reduce(total)
    return dist.get_rank(), total


def wait_until_gone(pid):
    stat = Path(f"/proc/{pid}/stat")
    for _ in range(600):
        try:
            if stat.read_text().rpartition(")")[2].split()[0] == "Z":
                return
        except OSError:
            return
        time.sleep(0.05)
    pytest.fail(f"process {pid} lives on")


def test_results_come_back_in_rank_order():
    assert run_on_ranks(sum_of_ranks, 3) == [(0, 3), (1, 3), (2, 3)]


def test_ranks_compute_after_the_parent_has_used_threads_and_autograd():
    def work():
        torch.set_num_threads(2)
        x = torch.ones(1 << 20, requires_grad=True)
        (x * x).sum().backward()
        return x.grad.sum().item()

    threads = torch.get_num_threads()
    expected = work()
    assert run_on_ranks(work, 2, timeout=60) == [expected] * 2
    torch.set_num_threads(threads)


def test_the_failing_rank_is_blamed_and_not_the_peers_that_lose_it():
    def fail_on_one():
        if dist.get_rank() == 1:
            dist.destroy_process_group()
            time.sleep(0.2)
            raise KeyError("the cause")
        dist.barrier()

    with pytest.raises(RankError, match=r"(?s)rank 1 failed.*in fail_on_one.*the cause") as failure:
        run_on_ranks(fail_on_one, 2)
    assert failure.value.rank == 1
    assert isinstance(failure.value.error, KeyError)


def test_a_killed_rank_is_named():
    def die():
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()

    with pytest.raises(RankError, match="rank 1 was killed by SIGKILL"):
        run_on_ranks(die, 2)


def test_a_hang_shows_where_each_rank_stands():
    def wait_alone():
        if os.environ["RANK"] == "0":
            time.sleep(600)

    with pytest.raises(RankError, match=r"(?s)timed out.*\[1\] had finished.*\[0\].*wait_alone"):
        run_on_ranks(wait_alone, 2, timeout=3, process_group=False)


def test_the_children_of_a_rank_end_with_it():
    (pid,) = run_on_ranks(lambda: subprocess.Popen(["sleep", "600"]).pid, 1)
    wait_until_gone(pid)


def test_ranks_end_when_their_parent_is_killed(tmp_path):
    def kill_parent():
        (tmp_path / "pid").write_text(str(os.getpid()))
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)

    def parent():
        run_on_ranks(kill_parent, 1)

    with pytest.raises(RankError, match="SIGKILL"):
        run_on_ranks(parent, 1, process_group=False)
    wait_until_gone(int((tmp_path / "pid").read_text()))


def test_a_function_can_make_its_own_group_from_the_environment():
    def join():
        dist.init_process_group("gloo")
        return sum_of_ranks()

    assert run_on_ranks(join, 2, process_group=False) == [(0, 1), (1, 1)]


def test_a_local_function_is_refused_where_forking_is_not_safe():
    with pytest.raises(RankError, match="define it at the top level"):
        run_on_ranks(lambda: run_on_ranks(lambda: 0, 2), 1)


def test_a_cuda_build_that_has_looked_for_gpus_forks_only_if_it_found_none(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(rankwise.Error, match="has used an accelerator"):
        run_on_ranks(lambda: 0, 1)
    monkeypatch.undo()
    torch.cuda.is_available()
    if torch.cuda.device_count() == 0:
        assert run_on_ranks(lambda: 0, 1) == [0]


@pytest.mark.slow
def test_ranks_start_afresh_where_forking_is_not_safe():
    assert run_on_ranks(lambda: run_on_ranks(sum_of_ranks, 2), 1) == [[(0, 1), (1, 1)]]


@pytest.mark.parametrize("ranks", [0, -1, 2.0, 100_000])
def test_an_impossible_rank_count_is_refused(ranks):
    with pytest.raises(rankwise.Error, match="whole number from 1"):
        run_on_ranks(sum_of_ranks, ranks)
