"""What the autograd graph behind a loss tells about a step."""

from dataclasses import dataclass, field
from typing import Any

import torch

from rankwise import _torch

_JUMP_AT_ZERO = ("Relu", "LeakyRelu", "Threshold", "Prelu", "Hardtanh", "Abs", "Clamp")
_CHOOSE = ("Topk", "Max", "Min", "Sort")


@dataclass
class Graph:
    kinks: set[tuple[int, int]] = field(default_factory=set)
    """The operations whose gradient jumps, as the manifest's (width, kept)."""
    first_use: dict[int, int] = field(default_factory=dict)
    """When forward first used each leaf, by its id. Backward finishes them in reverse."""
    leaves: list[torch.Tensor] = field(default_factory=list)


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
            if (leaf := _torch.leaf_of(parent)) is not None:
                graph.leaves.append(leaf)
                now = _torch.creation_order(node)
                graph.first_use[id(leaf)] = min(now, graph.first_use.get(id(leaf), now))
        name = node.name().partition("Backward")[0]
        if name.startswith(_JUMP_AT_ZERO):
            graph.kinks.add((0, 0))
        elif name in _CHOOSE and (width := _torch.input_width(node)) is not None:
            graph.kinks.add((width, _torch.output_width(node) if name == "Topk" else 1))
    return graph
