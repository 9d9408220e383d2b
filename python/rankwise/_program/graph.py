"""What the autograd graph behind a loss tells about a step."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from rankwise import _torch

_JUMP_AT_ZERO = ("Relu", "LeakyRelu", "Threshold", "Prelu", "Hardtanh", "Abs", "Clamp")
_CHOOSE = ("Topk", "Max", "Min", "Sort", "Amax", "Amin")
_POOL = -2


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
        elif (name in _CHOOSE or "MaxPool" in name) and (choice := _choice(name, node)):
            graph.kinks.add(choice)
    return graph


def _choice(name: str, node: Any) -> tuple[int, int] | None:
    if window := _torch.saved_numbers(node, "kernel_size"):
        return _POOL, max(window)
    before, after = _torch.shapes_around(node)
    if before and name.startswith("Adaptive"):
        return _POOL, max(math.ceil(a / max(b, 1)) for a, b in zip(before, after, strict=True))
    dims = _torch.saved_numbers(node, "dim")
    if not dims or not before:
        return None
    if len(dims) > 1:
        return _POOL, max(before[dim] for dim in dims)
    return before[dims[0]], after[dims[0]] if name == "Topk" else 1
