"""Parts of training loops, for ranks that `rankwise.verify` has started."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def rank():
    return dist.get_rank()


def world():
    return dist.get_world_size()


def is_parallel():
    return world() > 1


def mine(tensor, dim=0):
    return tensor.chunk(world(), dim)[rank()]


def gathered(rows):
    parts = [torch.empty_like(rows) for _ in range(world())]
    dist.all_gather(parts, rows.detach().contiguous())
    return torch.cat(parts)


def mlp(middle=None):
    return nn.Sequential(nn.Linear(12, 24), middle or nn.GELU(), nn.Linear(24, 5))


def own_batch(step):
    """As most programs have it: each rank draws its own, so no serial run sees the same."""
    return torch.randn(8, 12), torch.randint(5, (8,))


def shared_batch(step):
    generator = torch.Generator().manual_seed(step)
    x, y = torch.randn(16, 12, generator=generator), torch.randint(5, (16,), generator=generator)
    return mine(x), mine(y)


def loaded(rows=16):
    generator = torch.Generator().manual_seed(rows)
    x = torch.randn(4 * rows, 12, generator=generator)
    data = TensorDataset(x, torch.randint(5, (4 * rows,), generator=generator))
    batches = iter(DataLoader(data, rows // world(), sampler=DistributedSampler(data)))
    return lambda step: next(batches)


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def train(
    build=mlp,
    batch=own_batch,
    loss=classify,
    optimizer=torch.optim.AdamW,
    wrap=DistributedDataParallel,
    before_step=None,
    after_step=None,
    steps=3,
):
    model = build()
    wrapped = wrap(model) if is_parallel() else model
    optimizer = optimizer(wrapped.parameters())
    torch.manual_seed(100 + rank())
    for step in range(1, steps + 1):
        loss(wrapped, batch(step)).backward()
        if before_step:
            before_step(model, optimizer, step)
        optimizer.step()
        optimizer.zero_grad()
        if after_step:
            after_step(model, optimizer, step)


def assert_equal(report, sensitivity=1e-4):
    assert report, str(report)
    assert 0 < report.sensitivity < sensitivity


def root_of(report):
    assert report.verdict == "diverged", str(report)
    return report.findings[0]


def assert_inconclusive(report, *words):
    assert report.verdict == "inconclusive", str(report)
    for word in words:
        assert word in report.notes[0]
