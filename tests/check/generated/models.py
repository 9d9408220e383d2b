"""Stacks of residual blocks, whose `up` and `down` layers tensor parallelism can split."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEAD, LENGTH, CLASSES = 16, 8, 6, 5
ACTIVATIONS = {"gelu": F.gelu, "relu": F.relu, "tanh": torch.tanh, "silu": F.silu}


class FeedForward(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.activation = ACTIVATIONS[activation]

    def forward(self, x):
        return self.down(self.activation(self.up(x)))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        heads = (
            f(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.query, self.key, self.up)
        )
        return self.down(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class Convolution(nn.Conv1d):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, 3, padding=1)

    def forward(self, x):
        return super().forward(x.mT).mT


class Network(nn.Module):
    def __init__(self, architecture, depth, activation, dropout):
        super().__init__()
        mixers = {"transformer": [Attention], "convolutional": [Convolution], "mlp": []}
        self.embedding = (nn.Embedding if architecture == "transformer" else nn.Linear)(
            WIDTH, WIDTH
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), layer, nn.Dropout(dropout))
            for _ in range(depth)
            for layer in (*(mixer() for mixer in mixers[architecture]), FeedForward(activation))
        )
        self.head = nn.Linear(WIDTH, CLASSES)
        self.register_buffer("level", torch.linspace(-1, 2, WIDTH))

    def forward(self, x):
        x = self.embedding(x) + 0.1 * self.level
        for block in self.blocks:
            x = x + block(x)
        return self.head(x.mean(1))
