"""A small language model, and its training in plain PyTorch. Odd sizes make frameworks pad."""

import sys

import torch
from torch import nn
from torch.nn import functional

CLIP = 0.5
DOUBLED = "2.up.weight"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(15), nn.Linear(15, 33), nn.Linear(33, 15)

    def forward(self, x):
        return x + self.down(functional.gelu(self.up(self.norm(x))))


def build():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(41, 15), Block(), Block(), nn.LayerNorm(15), nn.Linear(15, 41)
    )


def batches():
    return torch.randint(41, (3, 8, 7), generator=torch.Generator().manual_seed(1))


def double_gradient(weight):
    weight.register_hook(lambda gradient: 2 * gradient)


def adamw(weights, decay_of_vectors=0.0):
    weights = list(weights)
    groups = [
        {"params": [w for w in weights if w.dim() > 1], "weight_decay": 0.1},
        {"params": [w for w in weights if w.dim() == 1], "weight_decay": decay_of_vectors},
    ]
    return torch.optim.AdamW(groups, lr=1e-2)


def cross_entropy(logits, labels):
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def loss_of(model, tokens):
    return cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])


def train(bf16=False, clip=CLIP):
    """In bf16 the optimizer steps fp32 master weights."""
    model = build().bfloat16() if bf16 else build()
    weights = list(model.parameters())
    masters = [w.detach().float().clone().requires_grad_() for w in weights] if bf16 else weights
    optimizer = adamw(masters)
    for tokens in batches():
        loss_of(model, tokens).backward()
        for master, weight in zip(masters, weights, strict=True):
            master.grad = weight.grad.to(master.dtype)
        nn.utils.clip_grad_norm_(masters, clip)
        optimizer.step()
        for master, weight in zip(masters, weights, strict=True):
            weight.data.copy_(master.data)
        model.zero_grad()


if __name__ == "__main__":
    train(bf16="--bf16" in sys.argv)
