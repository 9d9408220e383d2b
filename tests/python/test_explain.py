"""Real Gloo programs, traced and explained. A comment marks each line that must be named."""

import contextlib
import inspect
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rankwise
from rankwise._spawn import run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")
FAULTS = []
HONEST = []


def fault(world, cause, ranks, field=None, quick=False):
    def register(program):
        expected = {"cause": cause, "ranks": ranks, "field": field}
        marks = () if quick else pytest.mark.slow
        FAULTS.append(pytest.param(program, world, expected, id=program.__name__, marks=marks))
        return program

    return register


def honest(world, quick=False):
    def register(program):
        marks = () if quick else pytest.mark.slow
        HONEST.append(pytest.param(program, world, id=program.__name__, marks=marks))
        return program

    return register


def ones(*shape, **options):
    return torch.ones(shape or (4,), **options)


@fault(3, "mismatch", [1], "shape", quick=True)
def sizes_differ(rank):
    dist.all_reduce(ones(8000 if rank == 1 else 4), async_op=True)  # here
    time.sleep(600)


@fault(2, "mismatch", [0, 1], "shape")
def sizes_differ_and_gloo_aborts(rank):
    dist.all_reduce(ones(8000 if rank == 1 else 4))  # here


@fault(4, "mismatch", [2], "shape")
def shapes_differ(rank):
    dist.all_reduce(ones(3, 2) if rank == 2 else ones(2, 3))  # here


@fault(3, "mismatch", [0], "dtype", quick=True)
def dtypes_differ(rank):
    dist.all_reduce(ones())
    dist.all_reduce(ones(dtype=torch.int32 if rank == 0 else torch.float32))  # here


@fault(3, "mismatch", [2], "reduce_op")
def reduce_ops_differ(rank):
    dist.all_reduce(ones(), dist.ReduceOp.MAX if rank == 2 else dist.ReduceOp.SUM)  # here


@fault(4, "mismatch", [3], "root")
def roots_differ_in_a_subgroup(rank):
    group = dist.new_group([1, 2, 3])
    if rank > 0:
        dist.broadcast(ones(), 2 if rank == 3 else 1, group)  # here
    dist.barrier()


@fault(3, "mismatch", [1], "op")
def operations_differ(rank):
    if rank == 1:
        dist.broadcast(ones(), 0)  # here
    else:
        dist.all_reduce(ones())  # here


@fault(2, "mismatch", [0, 1], "shape")
def send_is_larger(rank):
    dist.send(ones(8), 1) if rank == 0 else dist.recv(ones(4), 0)  # here


@fault(2, "mismatch", [0, 1], "shape")
def send_is_smaller(rank):
    dist.send(ones(2), 1) if rank == 0 else dist.recv(ones(4))  # here


@fault(2, "mismatch", [0, 1], "dtype")
def messages_cross(rank):
    tensors = [ones(), ones(dtype=torch.int32)]
    for tensor in reversed(tensors) if rank else tensors:
        dist.recv(tensor, 0) if rank else dist.send(tensor, 1)  # here


@fault(3, "mismatch", [0, 2], "shape")
def splits_differ(rank):
    expected = [2, 1, 1] if rank == 2 else [1, 1, 1]
    dist.all_to_all_single(ones(sum(expected)), ones(3), expected, [1, 1, 1])  # here


@fault(3, "swapped", [1], quick=True)
def tensors_swapped_through_a_helper(rank):
    def synchronize():
        dist.all_reduce(ones())  # here

    steps = [
        lambda: synchronize(),
        lambda: synchronize(),
    ]
    for step in steps[::-1] if rank == 1 else steps:
        step()


@fault(3, "swapped", [2])
def functions_called_in_another_order(rank):
    def weights():
        dist.all_reduce(ones())  # here

    def biases():
        dist.all_reduce(ones())  # here

    if rank == 2:
        biases()
        weights()
    else:
        weights()
        biases()


@fault(2, "swapped", [0, 1])
def asynchronous_calls_swapped(rank):
    calls = [
        lambda: dist.all_reduce(ones(), async_op=True),  # here
        lambda: dist.all_reduce(ones(), dist.ReduceOp.MAX, async_op=True),  # here
    ]
    for work in [call() for call in (calls[::-1] if rank else calls)]:
        work.wait()


@fault(3, "absent", [1, 2], quick=True)
def save_on_rank_zero(rank):
    if rank == 0:
        dist.all_gather([ones() for _ in range(3)], ones())  # here


@fault(2, "absent", [1])
def batch_counts_differ_under_ddp(rank):
    model = DistributedDataParallel(nn.Linear(4, 4))
    for _ in range(4 - rank):
        model(ones()).sum().backward()  # here


@fault(3, "absent", [2])
def hook_of_an_idle_expert(rank):
    experts = [nn.Linear(4, 4, bias=False) for _ in range(2)]
    for expert in experts:
        expert.weight.register_hook(lambda gradient: dist.all_reduce(gradient.clone()))  # here
    sum(expert(ones()).sum() for expert in experts[: 1 if rank == 2 else 2]).backward()


@fault(2, "absent", [1])
def call_skipped_in_one_step(rank):
    for step in range(3):
        dist.barrier()
        if (rank, step) != (1, 1):
            dist.all_reduce(ones())  # here


@fault(3, "absent", [1])
def rank_is_stuck_elsewhere(rank):
    time.sleep(600 if rank == 1 else 0)
    dist.barrier()  # here


@fault(4, "absent", [2])
def rank_is_killed(rank):
    dist.barrier()
    if rank == 2:
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(ones())  # here


@fault(3, "absent", [0])
def rank_raises(rank):
    assert rank != 0
    dist.all_reduce(ones(), async_op=True).wait()  # here


@fault(2, "absent", [1])
def monitored_barrier_times_out(rank):
    if rank == 0:
        dist.monitored_barrier(timeout=timedelta(seconds=0.2))  # here


@fault(2, "cycle", [0, 1], quick=True)
def both_receive_first(rank):
    dist.recv(ones(), 1 - rank)  # here
    dist.send(ones(), 1 - rank)


@fault(4, "cycle", [0, 1, 2, 3])
def ring_of_sends(rank):
    dist.send(ones(), (rank + 1) % 4)  # here
    dist.recv(ones(), (rank - 1) % 4)


@fault(2, "cycle", [0, 1])
def tags_differ(rank):
    dist.recv(ones(), 0, tag=2) if rank else dist.send(ones(), 1, tag=1)  # here


@fault(4, "cycle", [0, 1, 2, 3])
def groups_in_opposite_orders(rank):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups if rank < 2 else groups[::-1]:
        dist.all_reduce(ones(), group=group)  # here


@fault(2, "cycle", [0, 1])
def cycle_that_times_out(rank):
    if rank == 0:
        dist.all_reduce(ones(), async_op=True).wait(timedelta(seconds=1))  # here
    else:
        dist.recv(ones(), 0)  # here


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))


def train(model, steps=3):
    for _ in range(steps):
        model(ones(4, 8)).sum().backward()


@honest(3, quick=True)
def ranks_that_run_different_code(rank):
    for root in range(3):
        if rank == root:
            dist.broadcast(ones(), root)
        else:
            dist.broadcast(ones(), root)
    group = dist.new_group([0, 2])
    if rank != 1:
        dist.reduce(ones(), 2, group=group)
    sent = [(rank + 2 * peer) % 3 for peer in range(3)]
    received = [(peer + 2 * rank) % 3 for peer in range(3)]
    dist.all_to_all_single(ones(sum(received), 2), ones(sum(sent), 2), received, sent)
    dist.gather(ones(), [ones() for _ in range(3)] if rank == 1 else None, 1)
    dist.scatter(ones(), [ones() for _ in range(3)] if rank == 1 else None, 1)
    dist.all_gather_object([None] * 3, "x" * 100 * rank)
    dist.broadcast_object_list(["x" * rank], 2)
    if rank == 0:
        assert {dist.recv(ones()), dist.recv(ones())} == {1, 2}
        with pytest.raises((RuntimeError, ValueError)):
            dist.all_gather([ones()], ones())
    else:
        dist.send(ones(), 0)
    dist.barrier()
    ring = [
        dist.P2POp(dist.isend, ones(), (rank + 1) % 3),
        dist.P2POp(dist.irecv, ones(), (rank - 1) % 3),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    dist.monitored_barrier()


@honest(2, quick=True)
def ddp_with_uneven_inputs(rank):
    model = DistributedDataParallel(mlp(), find_unused_parameters=True)
    with model.join():
        train(model, 2 + 2 * rank)


@honest(2)
def ddp_with_a_python_hook(rank):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    model = DistributedDataParallel(mlp(), bucket_cap_mb=1e-4)
    model.register_comm_hook(None, fp16_compress_hook)
    train(model)


@honest(4)
def fsdp2_over_dtensor(rank):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(mlp(), mesh["tp"], plan)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh["dp"])
    train(model)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)


@honest(3)
def dtensor_with_uneven_shards(rank):
    from torch.distributed.tensor import Shard, distribute_tensor

    tensor = distribute_tensor(ones(4, 5), dist.init_device_mesh("cpu", (3,)), [Shard(0)])
    assert tensor.redistribute(placements=[Shard(1)]).full_tensor().sum() == 20


@honest(3)
def pipelining(rank):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    stage = PipelineStage(mlp(), rank, 3, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    for _ in range(2):
        schedule.step(*[ones(8, 8)] * (rank == 0), target=ones(8, 8) if rank == 2 else None)


@honest(2)
def compiled_collectives(rank):
    from torch.distributed import _functional_collectives as collectives

    step = torch.compile(
        lambda x: collectives.all_reduce(x + 1, "sum", dist.group.WORLD) * 2, backend="aot_eager"
    )
    assert step(ones()).tolist() == [8] * 4


def explain(folder):
    result = subprocess.run(["rankwise", "explain", folder, "--json"], capture_output=True)
    report = json.loads(result.stdout or '{"findings": []}')
    assert result.returncode == {"ok": 0, "fault": 1, None: 2}[report.get("verdict")]
    return report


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
    return {f"test_explain.py:{first + i}" for i, line in enumerate(lines) if "# here" in line}


@pytest.mark.parametrize(("program", "world", "expected"), FAULTS)
def test_a_fault_is_explained_while_the_job_runs_and_after(program, world, expected, tmp_path):
    with job(program, world, tmp_path) as ranks:
        deadline = time.monotonic() + 30
        while summary(report := explain(tmp_path / "log")) != expected:
            assert time.monotonic() < deadline, report
        for rank in ranks[::2]:
            rank.terminate()
    for explained in (report, explain(tmp_path / "log")):
        assert summary(explained) == expected
        assert marked_lines(program) <= {
            call["where"] for call in explained["findings"][0]["calls"]
        }


@pytest.mark.parametrize(("program", "world"), HONEST)
def test_an_honest_program_raises_no_alarm(program, world, tmp_path):
    def traced():
        with rankwise.trace(tmp_path):
            program(dist.get_rank())

    run_on_ranks(traced, world)
    report = explain(tmp_path)
    assert (report["verdict"], report["notes"]) == ("ok", [])
    assert report["checked"] >= world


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


@pytest.mark.parametrize(
    ("layout", "backend"),
    [
        ("dp=2,pp=2,tp=2", "gloo"),
        *[
            pytest.param(layout, "threads", marks=pytest.mark.slow)
            for layout in [
                "dp=3,zero=1,overlap=1",
                "dp=4,zero=1,zero_group=2",
                "pp=2,chunks=2,microbatches=4,overlap=1",
                "pp=3,tp=2,schedule=gpipe,scatter=1",
                "dp=2,tp=3,sp=1",
                "pp=2,tp=4,mode=2d",
                "tp=8,mode=2.5d,depth=2",
                "tp=8,mode=3d",
            ]
        ],
    ],
)
def test_the_engine_raises_no_alarm(layout, backend, tmp_path):
    run = ["--steps=2", "--seq-len=8", "--batch=12", "--save-every=1", "--out", tmp_path / "out"]
    options = ["--layout", layout, "--backend", backend, "--trace", tmp_path / "log"]
    subprocess.run(["rankwise", "train", *run, *options], check=True)
    report = explain(tmp_path / "log")
    assert (report["verdict"], report["notes"]) == ("ok", [])
    assert report["checked"] > 10
