"""What could make the noise that is measured too great, or too small."""

import pytest
import torch
import torch.nn.functional as F
from free_runs import diff_runs
from loops import is_parallel, root_of, shared_batch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module

import rankwise

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("judge", [rankwise.verify, diff_runs])]


def test_a_gradient_that_a_fault_shrinks_does_not_blunt_the_others(judge):
    def program():
        model = nn.Sequential(nn.Linear(12, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 5))
        wrapped = nn.parallel.DistributedDataParallel(model.eval())
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        for step in range(3):
            batches = list(zip(*(tensor.split(8) for tensor in shared_batch(step)), strict=True))
            for x, y in batches:
                (F.cross_entropy(wrapped(x), y) / len(batches)).backward()
            optimizer.step()
            optimizer.zero_grad()
            wrapped.train(is_parallel())

    report = judge(program, 2)
    assert root_of(report).step == 2
    assert report.sensitivity < 1e-4


def test_a_loss_in_fp32_that_is_sure_of_its_labels(judge):
    def program():
        model = nn.Sequential(nn.Embedding(32, 64), nn.LayerNorm(64), nn.Linear(64, 32, bias=False))
        model[2].weight.data = model[0].weight.data * 12 / 64
        if is_parallel():
            head = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
            parallelize_module(model, init_device_mesh("cpu", (2,)), {"2": head})
        optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
        for step in range(3):
            tokens = torch.randint(32, (16,), generator=torch.Generator().manual_seed(200 + step))
            with loss_parallel():
                F.cross_entropy(model(tokens).float(), tokens).backward()
            optimizer.step()
            optimizer.zero_grad()

    report = judge(program, 2)
    assert report, str(report)
