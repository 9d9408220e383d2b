"""Trains a small residual network, serially or with its MLPs split over the ranks. It has a bug."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

WIDTH, HIDDEN, CLASSES = 32, 128, 10


class Replicate(torch.autograd.Function):
    """Hands the same input to every rank, and so sums their gradients for it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        total = gradients[0].clone()
        dist.all_reduce(total)
        return total


class SumPartials(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        total = x.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.up = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def split(self, rank: int, world: int) -> None:
        self.up.weight = nn.Parameter(self.up.weight.chunk(world, 0)[rank].clone())
        self.down.weight = nn.Parameter(self.down.weight.chunk(world, 1)[rank].clone())

    def forward(self, x: Tensor) -> Any:
        if not dist.is_initialized():
            return x + self.down(functional.gelu(self.up(self.norm(x))))
        normed = self.norm(Replicate.apply(x))
        return x + SumPartials.apply(self.down(functional.gelu(self.up(normed))))


def main() -> None:
    torch.manual_seed(0)
    blocks = [Block() for _ in range(4)]
    model = nn.Sequential(*blocks, nn.Linear(WIDTH, CLASSES))
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        for block in blocks:
            block.split(dist.get_rank(), dist.get_world_size())
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, 4):
        x, labels = torch.randn(64, WIDTH), torch.randint(CLASSES, (64,))
        loss = functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if os.environ.get("RANK", "0") == "0":
            print(f"step {step}: loss {loss.item():.4f}")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
