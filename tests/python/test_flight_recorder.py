"""Dumps that torch's flight recorder makes of real Gloo jobs."""

import contextlib
import os
import pickle
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from test_explain import explain, summary

from rankwise._spawn import run_on_ranks

C10D = torch._C._distributed_c10d
pytestmark = pytest.mark.skipif(not hasattr(C10D, "_dump_fr_trace"), reason="records only NCCL")


def dump(program, world, folder, monkeypatch, capacity=100, as_json=False):
    def run():
        rank = dist.get_rank()
        with contextlib.suppress(RuntimeError):
            program(rank)
        if as_json:
            (folder / f"rank{rank}.json").write_bytes(C10D._dump_fr_trace_json())
        else:
            (folder / f"nccl_trace_rank_{rank}").write_bytes(C10D._dump_fr_trace())
        while len(os.listdir(folder)) < world:
            time.sleep(0.01)
        time.sleep(0.05)

    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", str(capacity))
    run_on_ranks(run, world)
    return explain(folder)


def brief_group(ranks=None):
    dist.barrier()
    return dist.new_group(ranks, timeout=timedelta(seconds=2))


def honest(rank):
    pair, x = dist.new_group([0, 2]), torch.ones(3, 2)
    if rank != 1:
        dist.all_reduce(x, group=pair)
    for _ in range(5):
        dist.broadcast(x, 0)
        dist.all_gather([x.clone() for _ in range(3)], x)
        dist.gather(x, [x.clone() for _ in range(3)] if rank == 0 else None)
        dist.scatter(x, [x.clone() for _ in range(3)] if rank == 0 else None)
        dist.all_to_all_single(torch.ones(3 * rank), torch.ones(3), [rank] * 3, [0, 1, 2])
    for _ in range(3 * (rank != 1)):
        dist.barrier(pair)


@pytest.mark.parametrize(("capacity", "as_json"), [(100, False), (4, True)])
def test_an_honest_job(capacity, as_json, tmp_path, monkeypatch):
    report = dump(honest, 3, tmp_path, monkeypatch, capacity, as_json)
    assert report["verdict"] == "ok"
    assert "no reduce ops" in report["notes"][-1]


def test_the_end_of_a_chain_of_timeouts(tmp_path, monkeypatch):
    def program(rank):
        groups = [brief_group(ranks) for ranks in ([1, 2], [0, 1])]
        for step in range(2):
            for group, is_member in zip(groups, (rank > 0, rank < 2), strict=True):
                if is_member and (rank, step) != (2, 1):
                    dist.all_reduce(torch.ones(2), group=group)

    report = dump(program, 3, tmp_path, monkeypatch)
    assert summary(report) == {"cause": "absent", "ranks": [2], "field": None}
    assert report["findings"][0]["calls"][0]["where"].startswith("test_flight_recorder.py:")
    (tmp_path / "nccl_trace_rank_2").write_bytes(b"\x80\x02}")
    assert explain(tmp_path)["verdict"] == "inconclusive"


def test_a_wrong_dtype(tmp_path, monkeypatch):
    def program(rank):
        dist.all_reduce(torch.ones(2, dtype=torch.int32 if rank == 1 else torch.float32))

    report = dump(program, 3, tmp_path, monkeypatch)
    assert summary(report) == {"cause": "mismatch", "ranks": [1], "field": "dtype"}
    assert "rank 1 passed int32" in report["findings"][0]["detail"]


@pytest.mark.parametrize("state", ["completed", "scheduled"])
def test_messages_as_nccl_records_them(state, tmp_path):
    """Written here, with the fields that torch's own reader of dumps expects."""
    for rank in range(2):
        names = [f"nccl:recv {rank}<-{1 - rank}", f"nccl:send {rank}->{1 - rank}"]
        entries = [
            {"record_id": i, "profiling_name": name, "process_group": ("0", "default_pg")}
            | {"collective_seq_id": 0, "p2p_seq_id": i + 1, "is_p2p": True, "state": state}
            | {"time_created_ns": i + 1, "retired": False}
            | {f"{side}_sizes": [[4]] for side in ("input", "output")}
            | {f"{side}_dtypes": ["Float"] for side in ("input", "output")}
            for i, name in enumerate(names)
        ]
        fields = {"version": "2.10", "pg_config": {"0": {"ranks": "[0, 1]"}}, "entries": entries}
        (tmp_path / f"trace_{rank}").write_bytes(pickle.dumps(fields))
    cycle = {"cause": "cycle", "ranks": [0, 1], "field": None}
    report = explain(tmp_path)
    assert (report["checked"], summary(report)) == (4, None if state == "completed" else cycle)
