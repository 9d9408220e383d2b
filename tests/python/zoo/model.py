"""The serial program that the others must agree with."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH, HEAD, HIDDEN = 61, 32, 8, 48
BATCH, LENGTH, STEPS, IGNORED = 8, 12, 3, -100


@dataclass(frozen=True)
class Setup:
    seed: int = 0
    dtype: torch.dtype = torch.float32
    bug: str | None = None
    architecture: str = "gpt"
    clip: float = 0.5
    """Low enough to bite."""


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = (t.unflatten(-1, (-1, HEAD)).transpose(1, 2) for t in self.qkv(x).chunk(3, -1))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up = nn.Linear(WIDTH, 2 * HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH)
        nn.init.zeros_(self.gate_up.bias)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


class Mixture(nn.Module):
    """Every token goes to every expert, which keeps the model smooth."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 4, bias=False)
        self.experts = nn.ModuleList(Mlp() for _ in range(4))

    def forward(self, x):
        outputs = torch.stack([expert(x) for expert in self.experts], -1)
        return (outputs * self.router(x).softmax(-1).unsqueeze(-2)).sum(-1)


class Block(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.norm2, self.mlp = nn.LayerNorm(WIDTH), mlp()

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Gpt(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Block(mlp) for _ in range(2))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        nn.init.normal_(self.embedding.weight, std=0.2)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


def build(setup):
    torch.manual_seed(setup.seed)
    if setup.architecture != "llama":
        return Gpt(Mixture if setup.architecture == "mixture" else Mlp).to(setup.dtype)
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=HIDDEN,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
    return LlamaForCausalLM(config).to(setup.dtype)


def batches(setup):
    """Tokens, labels, and the count of labels that are not ignored, which differs by sequence."""
    generator = torch.Generator().manual_seed(setup.seed)
    for _ in range(STEPS):
        text = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=generator)
        labels = text[:, 1:].clone()
        for row in range(BATCH):
            labels[row, LENGTH - row :] = IGNORED
        yield text[:, :-1], labels, int((labels != IGNORED).sum())


def summed_loss(output, labels):
    logits = getattr(output, "logits", output)
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(wide.flatten(0, 1), labels.flatten(), reduction="sum")


def adamw(parameters, lr=1e-3):
    return torch.optim.AdamW(parameters, lr=lr, weight_decay=0.1)


def my_share(tensor, group=None):
    return tensor.chunk(dist.get_world_size(group))[dist.get_rank(group)]


def clip_by_squares(parameters, squares, limit):
    """Clips by the norm that the ranks' `squares` add up to."""
    dist.all_reduce(squares)
    torch.nn.utils.clip_grads_with_norm_(parameters, limit, squares.sqrt())


def squares_of(parameters):
    return sum(parameter.grad.double().square().sum() for parameter in parameters)


def serial(setup):
    model = build(setup)
    optimizer = adamw(model.parameters())
    for tokens, labels, count in batches(setup):
        (summed_loss(model(tokens), labels) / count).backward()
        nn.utils.clip_grad_norm_(model.parameters(), setup.clip)
        optimizer.step()
        optimizer.zero_grad()
