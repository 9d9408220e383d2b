"""Trains a classifier with DDP and gradient accumulation. It has a bug."""

import contextlib

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

ACCUMULATE = 2


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    features = torch.randn(512, 32)
    data = TensorDataset(features, features[:, :10].argmax(1))
    loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data))

    torch.manual_seed(1 + dist.get_rank())
    layers = nn.Linear(32, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 10)
    model = DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    for i, (x, labels) in enumerate(loader):
        with model.no_sync() if i % ACCUMULATE else contextlib.nullcontext():
            loss = functional.cross_entropy(model(x), labels)
            (loss / ACCUMULATE).backward()
        if (i + 1) % ACCUMULATE == 0:
            optimizer.step()
            optimizer.zero_grad()
            if dist.get_rank() == 0:
                print(f"step {(i + 1) // ACCUMULATE}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
