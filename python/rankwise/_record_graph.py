"""What the autograd graph behind a loss tells about a step."""

from dataclasses import dataclass, field
from typing import Any

import torch

_JUMP_AT_ZERO = ("Relu", "LeakyRelu", "Threshold", "Prelu", "Hardtanh", "Abs", "Clamp")
_CHOOSE = ("Topk", "Max", "Min", "Sort")


@dataclass
class Graph:
    kinks: set[tuple[int, int]] = field(default_factory=set)
    """The operations whose gradient jumps, as the manifest's (width, kept)."""
    first_use: dict[int, int] = field(default_factory=dict)
    """When forward first used each leaf, by its id. Backward finishes them in reverse."""


def graph_behind(loss: torch.Tensor) -> Graph:
    graph = Graph()
    seen = set()
    pending: list[Any] = [loss.grad_fn]
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        for parent, _ in node.next_functions:
            pending.append(parent)
            if isinstance(parent, torch._C._functions.AccumulateGrad):
                leaf, now = id(parent.variable), node._sequence_nr()
                graph.first_use[leaf] = min(now, graph.first_use.get(leaf, now))
        name = node.name().partition("Backward")[0]
        if name.startswith(_JUMP_AT_ZERO):
            graph.kinks.add((0, 0))
        elif name in _CHOOSE and (sizes := getattr(node, "_saved_self_sym_sizes", None)):
            graph.kinks.add((sizes[-1], node._input_metadata[0].shape[-1] if name == "Topk" else 1))
    return graph
