"""Where a training loop stands, as its forward passes need to know it."""

import weakref
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from rankwise import _torch
from rankwise._check.held import Held
from rankwise._program.models import AsUpdated


@dataclass
class Step:
    """What has happened in the step that is open."""

    earlier_backwards: int = 0
    """Those of the step before."""
    backwards: int = 0
    has_pass: bool = False
    is_updated: bool = False
    written_at: str = ""
    """The line of an update by hand, of a weight that an optimizer holds."""
    collectives_before: int = field(default_factory=_torch.collectives_issued)
    collectives_at_pass: int | None = None
    """As its first pass began."""
    stepped: list[Optimizer] = field(default_factory=list)
    """Kept alive for their state, should the step end with the program."""
    trained_models: list[nn.Module] = field(default_factory=list)
    trained_memory: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    as_updated: AsUpdated = field(default_factory=AsUpdated)

    @property
    def has_work(self) -> bool:
        """If not, an optimizer's step is a dummy, as get_state_dict takes to create the state."""
        return self.has_pass or self.backwards > 0


class Loop(Protocol):
    step: Step
    held: list[Held]

    @property
    def is_on(self) -> bool: ...
    @property
    def is_stepping(self) -> bool: ...
    def is_state(self, tensor: torch.Tensor) -> bool: ...
    def before_write(self, tensor: torch.Tensor, is_clamp: bool = False) -> None: ...
    def before_forward(self, module: nn.Module | None) -> None: ...
    def before_evaluation(self, module: nn.Module) -> None: ...
    def after_gathering(self, has_run: bool) -> None: ...
    def sample_weights(self, module: nn.Module | None) -> None: ...
    def begin_again_if_replaced(self, module: nn.Module | None) -> None: ...
