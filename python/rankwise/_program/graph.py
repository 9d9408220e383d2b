"""What the autograd graph behind a loss tells about a step."""

import itertools
import math
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from rankwise import _torch

_JUMP_AT_ZERO = ("Relu", "LeakyRelu", "Threshold", "Prelu", "Hardtanh", "Abs", "Clamp")
_CHOOSE = ("Topk", "Max", "Min", "Sort", "Amax", "Amin")
_UNSEEN = (
    *("Median", "Nanmedian", "Kthvalue", "Mode", "Cummax", "Cummin", "Renorm", "Copysign"),
    *("MultiMarginLoss", "MultilabelMarginLoss"),
)
_POOL, _UNSEEN_JUMP = -2, -4
_BAG_MAX = 2


@dataclass
class Graph:
    kinks: set[tuple[int, int]] = field(default_factory=set)
    """The operations whose gradient jumps, as the manifest's (width, kept)."""
    first_use: dict[int, int] = field(default_factory=dict)
    """When forward first used each leaf, by its id. Backward finishes them in reverse."""
    leaves: list[torch.Tensor] = field(default_factory=list)
    cuts: set[int] = field(default_factory=set)
    """Where a tensor with the batch's rows is cut, as pairs are into chosen and rejected."""
    folds: set[int] = field(default_factory=set)
    """The lengths to which a view shortens such a tensor."""


def graph_behind(loss: torch.Tensor, rows: int = 0) -> Graph:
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
        elif _jumps_unseen(name, node):
            # The fewer outcomes it has, the more a flip of one moves the gradients.
            graph.kinks.add((_UNSEEN_JUMP, math.prod(_torch.shapes_around(node)[1])))
        elif (name in _CHOOSE or "MaxPool" in name) and (choice := _choice(name, node)):
            graph.kinks.add(choice)
        elif rows and _torch.saved_numbers(node, "self_sym_sizes")[:1] == [rows]:
            graph.cuts.update(at for at in _cuts(name, node, rows) if 0 < at < rows)
            if name == "View" and (after := _torch.shapes_around(node)[1]) and 1 < after[0] < rows:
                graph.folds.add(after[0])
    return graph


def bypassed(modules: Iterable[torch.nn.Module], leaves: Container[int]) -> set[int]:
    """The ids of the trainable weights that are no leaves, beside one in their module that is."""
    found = set()
    for module in modules:
        weights = {id(it) for it in module.parameters(False) if it.requires_grad}
        if any(key in leaves for key in weights):
            found |= {key for key in weights if key not in leaves}
    return found


def _jumps_unseen(name: str, node: Any) -> bool:
    """Whether its gradient jumps, and nothing measures how near the values come to that."""
    if name.endswith("Reduce"):
        return _torch.saved_argument(node, "reduce") in ("amax", "amin", "max", "min")
    if name in ("Cdist", "Pdist", "Dist", "Norm"):
        return not 1 < (_torch.saved_argument(node, "p") or 2) < math.inf
    if name == "EmbeddingBag":
        return bool(_torch.saved_argument(node, "mode") == _BAG_MAX)
    return name in _UNSEEN


def _cuts(name: str, node: Any, rows: int) -> Iterable[int]:
    def saved(argument: str) -> list[int]:
        return _torch.saved_numbers(node, argument)

    if saved("dim") != [0]:
        return ()
    if name == "Split":
        return range(0, rows, *saved("split_size"))
    if name == "Slice" and saved("step") == [1]:
        return (at + rows * (at < 0) for at in saved("start") + saved("end"))
    return itertools.accumulate(saved("split_sizes"))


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
