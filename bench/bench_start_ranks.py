"""Starting N ranks for a test, one all-reduce and stopping them, beside torch.multiprocessing."""

import os
import tempfile
import time

import torch
import torch.distributed as dist
import torch.multiprocessing

from rankwise._spawn import run_on_ranks


def all_reduce() -> None:
    total = torch.ones(())
    dist.all_reduce(total)
    if total != dist.get_world_size():
        raise SystemExit("the sum is wrong")


def spawned_rank(rank: int, ranks: int, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    all_reduce()
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    print("ranks  pytest plugin s  torch's spawn s  ratio")
    for ranks in (2, 8):
        start = time.perf_counter()
        run_on_ranks(all_reduce, ranks)
        ours = time.perf_counter() - start
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(spawned_rank, (ranks, folder), ranks)
        theirs = time.perf_counter() - start - ours
        print(f"{ranks:5} {ours:16.2f} {theirs:16.2f} {theirs / ours:5.0f}x")


if __name__ == "__main__":
    main()
