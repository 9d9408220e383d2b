"""Tells which arguments of a model or a loss are data, and when they begin a pass."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rankwise._check.ledger import Ledger
from rankwise._check.origins import CONSTANT
from rankwise._check.passes import Passes
from rankwise._check.sources import Sources
from rankwise._program.tensors import map_tensors, tensors_in

Arguments = tuple[Any, Any]
"""A call's positional and keyword arguments."""

# What a program without modules computes from a weight and its data.
_LAYERS = re.compile(
    r"(__r?)?(linear|conv\w+|\w*mm|mv|matmul|einsum|\w*dot|embedding\w*|\w+_norm|getitem"
    r"|index_select|add|sub|mul)(__)?"
)


def is_layer(function: Callable[..., Any], arguments: Arguments) -> bool:
    return bool(_LAYERS.fullmatch(getattr(function, "__name__", ""))) and any(
        isinstance(tensor, nn.Parameter) for _, tensor in _tensors_in(arguments)
    )


class Feeding:
    """Its methods return the arguments that the program gets."""

    def __init__(self, ledger: Ledger, sources: Sources, passes: Passes) -> None:
        self._ledger, self._sources, self._passes = ledger, sources, passes
        self.is_fed = False
        """Whether a pass has had data since the last backward."""

    def has_data(self, arguments: Arguments) -> bool:
        return any(self._ledger.is_data(tensor) for _, tensor in _tensors_in(arguments))

    def to_model(self, model: object, arguments: Arguments) -> Arguments:
        """Begins a pass, unless the model goes on from what another has computed."""
        inputs = [tensor for _, tensor in _tensors_in(arguments) if tensor.dim() > 0]
        inputs = [tensor for tensor in inputs if not isinstance(tensor, nn.Parameter)]
        current = self._passes.current
        goes_on = current is not None and current.stage is not model
        if goes_on and any(tensor.grad_fn is not None for tensor in inputs):
            return self.to_loss(arguments)
        if not inputs:
            return arguments
        first = inputs[0]
        is_constant = self._ledger.origin_of(first) is CONSTANT
        if first.requires_grad and not self._ledger.is_data(first):
            self._passes.begin([first], stage=model)
            return self.to_loss(arguments)
        if is_constant and (self.is_fed or not (first.is_floating_point() or first.dim() > 1)):
            return arguments  # such as positions
        self.is_fed = True
        position = next(i for i, (_, t) in enumerate(_tensors_in(arguments)) if t is first)
        arguments = self._use(arguments, len(first), first)
        self._passes.begin([t for _, t in _tensors_in(arguments)[position:] if t.dim() > 0])
        return arguments

    def doubt_attributes(self, model: nn.Module) -> None:
        """Rows that are drawn for a pass may reach it as a module's attribute, unfollowed."""
        if (current := self._passes.current) is None:
            return
        for module in model.modules():
            for name, value in vars(module).items():
                origin = isinstance(value, torch.Tensor) and self._ledger.origin_of(value)
                if origin and origin.is_drawn and origin.has_rows(current.rows):
                    self._passes.doubt_attribute(f"{type(module).__name__}.{name}")

    def to_loss(self, arguments: Arguments) -> Arguments:
        current = self._passes.current
        return self._use(arguments, current.rows, None) if current else arguments

    def _use(self, arguments: Arguments, rows: int, first: torch.Tensor | None) -> Arguments:
        paths = {id(tensor): path for path, tensor in reversed(_tensors_in(arguments))}
        used: dict[int, torch.Tensor] = {}

        def use(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in used and (tensor is first or self._ledger.is_data(tensor)):
                path = paths[id(tensor)]
                used[id(tensor)] = self._sources.use(tensor, path, rows, tensor is first)
            return used.get(id(tensor), tensor)

        args, kwargs = map_tensors(use, arguments, in_objects=True)
        return args, kwargs


def _tensors_in(arguments: Arguments) -> list[tuple[str, torch.Tensor]]:
    return tensors_in(arguments, in_objects=True)
