"""Reads an optimizer's settings and state, for the replay of its updates."""

import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

_REPLAYED = (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD)
_ALWAYS_READ = ("lr", "weight_decay", "betas", "eps", "momentum")
_PAIRS = ("eps", "etas", "step_sizes")


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def slots_of(optimizer: Optimizer, parameter: torch.Tensor) -> dict[str, Any]:
    # ZeroRedundancyOptimizer loads None for the weights of other ranks.
    return optimizer.state.get(parameter) or {}


def all_optimizers() -> list[Optimizer]:
    found = (other for other in gc.get_objects() if issubclass(type(other), Optimizer))
    return [optimizer for optimizer in found if hasattr(optimizer, "param_groups")]


def idle_optimizers(stepped: list[Optimizer]) -> list[str]:
    """The classes of those that hold none of the weights that have been `stepped`."""
    known = {id(parameter) for optimizer in stepped for parameter in parameters_of(optimizer)}
    idle = (it for it in all_optimizers() if known.isdisjoint(map(id, parameters_of(it))))
    return sorted({type(optimizer).__name__ for optimizer in idle})


def settings_of(optimizer: Optimizer, depth: int) -> dict[int, dict[str, Any]]:
    """How the step that `optimizer` is about to take treats each parameter, by its id."""
    algorithm, settings = _algorithm_of(optimizer), {}
    for group in optimizer.param_groups:
        shared = dict(_numbers(group, {*optimizer.defaults, *_ALWAYS_READ}))
        for parameter in group["params"]:
            taken = float(slots_of(optimizer, parameter).get("step", 0))
            settings[id(parameter)] = {
                "algorithm": algorithm,
                "depth": depth,
                "numbers": shared | {"step": taken},
            }
    return settings


def _algorithm_of(optimizer: Optimizer) -> str:
    for kind in _REPLAYED:
        if isinstance(optimizer, kind):
            return kind.__name__
    name = type(optimizer).__name__
    return f"custom {name}" if name in (kind.__name__ for kind in _REPLAYED) else name


def loss_scale_of(optimizer: Optimizer | None) -> float:
    """What a GradScaler has left it to a fused optimizer to divide the gradients by."""
    scale = getattr(optimizer, "grad_scale", None)
    return float(scale) if scale is not None and hasattr(optimizer, "found_inf") else 1


def state_of(optimizer: Optimizer, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
    """The state that has a value for each element of `parameter`."""
    return {
        slot: value
        for slot, value in slots_of(optimizer, parameter).items()
        if isinstance(value, torch.Tensor) and value.shape == parameter.shape and slot != "step"
    }


def other_slots_of(optimizer: Optimizer) -> set[str]:
    """The names of its tensors that `state_of` leaves out, such as a factored moment."""
    return {
        str(slot)
        for parameter in parameters_of(optimizer)
        for slot, value in slots_of(optimizer, parameter).items()
        if isinstance(value, torch.Tensor) and value.shape != parameter.shape and slot != "step"
    }


def _numbers(group: dict[str, Any], keys: set[str]) -> Iterator[tuple[str, float]]:
    """A group's other keys are the notes of a scheduler or a framework."""
    for key, value in group.items():
        if key not in keys:
            continue
        if key == "betas":
            yield from ((f"beta{i}", float(beta)) for i, beta in enumerate(value, 1))
        elif key in _PAIRS and isinstance(value, tuple | list):
            yield from ((f"{key}[{i}]", float(it)) for i, it in enumerate(value) if it is not None)
        elif isinstance(value, int | float) or (torch.is_tensor(value) and value.numel() == 1):
            yield key, float(value)
