"""An ordinary DDP script for a GPU, with dropout in and out of attention, and fused AdamW.

Usage: torchrun ... program.py BACKEND [bf16] [autocast] [tf32] [unreduced] [stuck] [graph]
"""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

VOCABULARY, WIDTH, HEADS, LENGTH = 50, 64, 2, 16


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Sequential(
            nn.Dropout(0.1), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)
        )

    def forward(self, ids):
        x = self.embedding(ids)
        heads = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, dropout_p=0.1, is_causal=True)
        return self.head(x + mixed.transpose(1, 2).flatten(2))


def replay_a_graph(device):
    counter, graph = torch.zeros(1, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counter += torch.rand(1, device=device) + 1
    graph.replay()
    assert counter.item() >= 1


def main(backend, *options):
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group(backend)
    torch.backends.cuda.matmul.allow_tf32 = "tf32" in options
    torch.manual_seed(dist.get_rank())
    dtype = torch.bfloat16 if "bf16" in options else torch.float32
    wrapped = nn.parallel.DistributedDataParallel(Model().to(device, dtype))
    model = wrapped.module if "unreduced" in options else wrapped
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)

    for step in range(1, 5):
        ids = torch.randint(VOCABULARY, (4, LENGTH + 1)).to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled="autocast" in options):
            logits = model(ids[:, :-1])
        loss = functional.cross_entropy(logits.float().flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if "stuck" in options and dist.get_rank() == 1:
            time.sleep(600)
        if "graph" in options and step == 2:
            replay_a_graph(device)
        total = loss.detach()
        dist.all_reduce(total)
        print(total.item())
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
