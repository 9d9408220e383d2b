"""The usual Accelerate loop: prepare, accumulate, clip, schedule."""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def train(unwraps=False):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    set_seed(0)
    data = TensorDataset(torch.randn(128, 16), torch.randint(4, (128,)))
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=16)
    model, optimizer, loader, schedule = accelerator.prepare(
        model, optimizer, DataLoader(data, 8, shuffle=True), schedule
    )
    for x, labels in loader:
        with accelerator.accumulate(model):
            called = accelerator.unwrap_model(model) if unwraps else model
            accelerator.backward(nn.functional.cross_entropy(called(x), labels))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()


if __name__ == "__main__":
    train()
