"""What a random draw is drawn from, under one name for all the operators that draw so."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Distribution:
    name: str
    arguments: dict[str, float | torch.Tensor]

    @property
    def is_mask(self) -> bool:
        return self.name == "bernoulli"

    def text(self) -> str:
        """As "normal(mean=0, std=1)". Empty if an argument varies from element to element."""
        numbers = {key: _number(value) for key, value in self.arguments.items()}
        if None in numbers.values():
            return ""
        return f"{self.name}({', '.join(f'{key}={n:.6g}' for key, n in numbers.items())})"


def distribution_of(operator: str, given: dict[str, Any]) -> Distribution:
    """`given` has all its arguments by name. Tensors are copied, as it may write them."""
    if operator == "native_dropout":
        return Distribution("bernoulli", {"p": 1 - given["p"]})
    if operator == "multinomial":
        return Distribution(operator, _moments(given["self"]))
    if operator == "random_" and "to" in given:
        given = {"from": 0} | given
    ignored = {"out", "self" if operator.endswith("_") else ""}
    return Distribution(
        operator.strip("_"),
        {
            key: value.detach().clone() if isinstance(value, torch.Tensor) else float(value)
            for key, value in given.items()
            if key not in ignored and isinstance(value, torch.Tensor | int | float)
        },
    )


def _moments(weights: torch.Tensor) -> dict[str, float | torch.Tensor]:
    """Of the index that is drawn, since the weights themselves are not shaped as the draw."""
    weights = weights.detach().double()
    odds = weights / weights.sum(-1, keepdim=True)
    index = torch.arange(1, odds.shape[-1] + 1, dtype=odds.dtype, device=odds.device)
    return {
        "mean": (odds * index).sum(-1, keepdim=True).float(),
        "mean_square": (odds * index.square()).sum(-1, keepdim=True).float(),
    }


def _number(value: float | torch.Tensor) -> float | None:
    if not isinstance(value, torch.Tensor):
        return value
    return float(value.max()) if value.numel() and value.min() == value.max() else None
