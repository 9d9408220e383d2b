"""Parts of programs whose ranks split a model by hand, and share each batch."""

import torch
import torch.distributed as dist
from loops import world


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(context, gradient):
        return gradient


def whole_batch(step):
    generator = torch.Generator().manual_seed(step + world())
    return torch.randn(8, 12, generator=generator), torch.randint(5, (8,), generator=generator)
