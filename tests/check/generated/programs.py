"""Honest training programs, drawn from a seed."""

import random
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn, optim
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from generated.models import ACTIVATIONS, CLASSES, LENGTH, WIDTH, Network

STEPS, ROWS = 3, 12
OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1, momentum=0.9),
    "adamw": partial(optim.AdamW, lr=1e-2, foreach=False),
    "amsgrad": partial(optim.Adam, lr=1e-3, amsgrad=True, weight_decay=0.01, foreach=False),
    "rmsprop": partial(optim.RMSprop, lr=1e-3, foreach=False),
    "fused": partial(optim.AdamW, lr=3e-3, fused=True),
    "adafactor": optim.Adafactor,
}
PARALLELISMS = ["ddp", "ddp", "by_hand", "by_hand", "zero", "fsdp1", "fsdp2", "tensor"]


@dataclass(frozen=True)
class Program:
    seed: int
    architecture: str
    depth: int
    activation: str
    dropout: float
    batches: str
    microbatches: int
    dtype: str
    optimizer: str
    clip: float
    parallelism: str
    ranks: int

    @staticmethod
    def draw(seed):
        pick = random.Random(f"program {seed}").choice
        parallelism = pick(PARALLELISMS)
        # torch can run neither on a mix of DTensors and others, nor Adafactor on any shard.
        left_out = {"tensor": 2, "fsdp1": 1, "fsdp2": 1}.get(parallelism, 0)
        return Program(
            seed,
            architecture=pick(["mlp", "transformer", "convolutional"]),
            depth=pick([1, 1, 2, 3]),
            activation=pick(list(ACTIVATIONS)),
            dropout=pick([0, 0.1]),
            batches=pick(["own", "shared", "sorted", "loader"]),
            microbatches=pick([1, 1, 2]),
            dtype=pick(["fp32"] * 4 + ["autocast", "bf16"]),
            optimizer=pick(list(OPTIMIZERS)[: len(OPTIMIZERS) - left_out]),
            clip=0 if parallelism == "tensor" else pick([0, 0.3]),
            parallelism=parallelism,
            ranks=2 if parallelism == "tensor" else pick([2, 2, 2, 3]),
        )

    def train(self, watcher=None):
        """`watcher` is called with each stage of a step, and may change what it is shown."""
        is_parallel = dist.get_world_size() > 1
        watch = watcher if watcher and is_parallel else lambda *_: None
        torch.manual_seed(self.seed)
        model = Network(self.architecture, self.depth, self.activation, self.dropout)
        model.to(torch.bfloat16 if self.dtype == "bf16" else torch.float32)
        wrapped = self._parallelized(model) if is_parallel else model
        optimizer = self._optimizer(wrapped.parameters(), is_parallel)
        batches = self._batches()
        for step in range(1, STEPS + 1):
            for _ in range(self.microbatches):
                x, y = next(batches)
                with torch.autocast("cpu", torch.bfloat16, self.dtype == "autocast"):
                    logits = wrapped(x.bfloat16() if self._has_narrow(x) else x)
                (F.cross_entropy(logits, y) / self.microbatches).backward()
            if is_parallel and self.parallelism == "by_hand":
                for weight in model.parameters():
                    dist.all_reduce(weight.grad.div_(dist.get_world_size()))
            watch("backward", step, model, optimizer)
            if self.clip and isinstance(wrapped, FullyShardedDataParallel):
                wrapped.clip_grad_norm_(self.clip)
            elif self.clip:
                nn.utils.clip_grad_norm_(model.parameters(), self.clip)
            optimizer.step()
            optimizer.zero_grad()
            model.level.mul_(0.9).add_(0.05 * step)
            watch("update", step, model, optimizer)

    def _has_narrow(self, x):
        return self.dtype == "bf16" and x.is_floating_point()

    def _parallelized(self, model):
        if self.parallelism in ("ddp", "zero"):
            return nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
        if self.parallelism == "fsdp1":
            return FullyShardedDataParallel(
                model, device_id=torch.device("cpu"), use_orig_params=True
            )
        if self.parallelism == "by_hand":
            return model
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        if self.parallelism == "fsdp2":
            return fully_shard(model, mesh=mesh)
        for _, layer, _ in model.blocks:
            styles = {
                name: RowwiseParallel if name == "down" else ColwiseParallel
                for name, _ in layer.named_children()
            }
            parallelize_module(layer, mesh, {name: style() for name, style in styles.items()})
        return model

    def _optimizer(self, weights, is_parallel):
        build = OPTIMIZERS[self.optimizer]
        if not (is_parallel and self.parallelism == "zero"):
            return build(weights)
        return ZeroRedundancyOptimizer(
            weights, getattr(build, "func", build), **getattr(build, "keywords", {})
        )

    def _batches(self):
        is_split = self.parallelism != "tensor"
        rank, world = (dist.get_rank(), dist.get_world_size()) if is_split else (0, 1)
        if self.batches == "loader":
            data = TensorDataset(*self._examples(256))
            loader = DataLoader(data, 4, sampler=DistributedSampler(data, world, rank))
            torch.manual_seed(self.seed + rank)
            yield from loader
        shared = torch.Generator().manual_seed(self.seed)
        torch.manual_seed(self.seed + 1 + rank)
        while self.batches == "own":
            yield self._examples(4)
        while True:
            x, y = self._examples(ROWS, shared)
            order = y.argsort(stable=True) if self.batches == "sorted" else slice(None)
            yield x[order].chunk(world)[rank], y[order].chunk(world)[rank]

    def _examples(self, rows, generator=None):
        if self.architecture == "transformer":
            x = torch.randint(WIDTH, (rows, LENGTH), generator=generator)
        else:
            x = torch.randn(rows, LENGTH, WIDTH, generator=generator)
        return x, torch.randint(CLASSES, (rows,), generator=generator)
