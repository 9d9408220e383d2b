"""What these tests run on. Without a GPU they rehearse, with the CPU and Gloo."""

import sys

import torch

GPUS = torch.cuda.device_count()
DEVICE, BACKEND = ("cuda", "nccl") if GPUS else ("cpu", "gloo")
RANKS = 1 if GPUS == 1 else 2  # NCCL gives each rank a GPU of its own


def torchrun(ranks):
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        f"--nproc-per-node={ranks}",
    ]
