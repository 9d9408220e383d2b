"""Writes one step's gradients, in the order in which backward computes them."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from rankwise._program.graph import Graph
from rankwise._program.optimizers import loss_scale_of
from rankwise._program.tensors import OF_A_FREE_LEAF, is_free_leaf
from rankwise._program.terms import Terms
from rankwise._rank import rank_and_world
from rankwise._record.models import Models
from rankwise._record.output import Output


class Gradients:
    def __init__(self, output: Output, models: Models) -> None:
        self._output = output
        self._models = models
        self._terms = Terms()
        self._first_use: dict[int, int] = {}
        self._shapes: dict[int, list[int]] = {}
        """Of the parameters that backward reaches, by their ids."""
        self._free_leaves: set[int] = set()
        self._unclipped: set[int] = set()
        self._written: set[int] = set()

    def watch(self, graph: Graph) -> None:
        self._first_use = graph.first_use | self._first_use
        shards = self._models.shards()
        self._terms.watch(graph.leaves, shards)
        self._free_leaves.update(map(id, filter(is_free_leaf, graph.leaves)))
        for leaf in graph.leaves:
            if isinstance(leaf, nn.Parameter) and id(leaf) not in shards:
                self._shapes[id(leaf)] = list(leaf.shape)

    def list_strays(self) -> None:
        known = {id(parameter) for parameter, _ in self._models.parameters()}
        # On several ranks, it is as a rule what a stage receives.
        if self._free_leaves - known and (rank_and_world() or (0, 1))[1] == 1:
            self._output.list_as_unchecked(*OF_A_FREE_LEAF)
        for key, shape in self._shapes.items():
            if key not in known:
                why = "it gets a gradient, but is in no model or optimizer"
                self._output.list_as_unchecked(f"a parameter of shape {shape}", why)

    def unwatch(self) -> None:
        self._terms.clear()

    def write_unclipped(self, parameters: list[torch.Tensor]) -> None:
        fresh = {id(parameter) for parameter in parameters} - self._unclipped
        self._unclipped |= fresh
        for parameter, name in self._in_backward_order():
            if id(parameter) in fresh:
                fields = self._terms.fields(parameter)
                self._output.write("unclipped", name, parameter.grad, **fields)

    def write(self, optimizer: Optimizer | None, settings: dict[int, Any]) -> None:
        # A later optimizer of the same step speaks for its own parameters again.
        for parameter, name in self._in_backward_order():
            how = settings.get(id(parameter))
            if how or id(parameter) not in self._written:
                fields = ({"optimizer": how} if how else {}) | self._terms.fields(parameter)
                scale = loss_scale_of(optimizer) if how else 1
                if self._output.write("gradient", name, parameter.grad, scale, **fields):
                    self._written.add(id(parameter))

    def _in_backward_order(self) -> list[tuple[torch.Tensor, str]]:
        parameters = reversed(self._models.parameters())
        found = [(weight, names[0]) for weight, names in parameters if weight.grad is not None]
        if all(id(parameter) in self._first_use for parameter, _ in found):
            found.sort(key=lambda pair: -self._first_use[id(pair[0])])
        return found
