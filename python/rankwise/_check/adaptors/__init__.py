"""Where frameworks keep a model's weights, according to their own metadata.

An adaptor imports nothing that the program has not.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import nn

from rankwise._check.adaptors import deepspeed
from rankwise._check.held import Placement

Adaptor = Callable[[Sequence[nn.Module]], Iterable[tuple[torch.Tensor, Placement]]]
"""Takes all of a program's modules, and yields each weight that it knows the place of."""

ADAPTORS: list[Adaptor] = [deepspeed.placements]
