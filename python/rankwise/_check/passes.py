"""Logs a step's forward passes: their inputs, their random draws, and outputs for sampled rows.

The reference takes the candidate's draws for the same rows.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from rankwise import _torch
from rankwise._check.distributions import Distribution
from rankwise._check.draws import default_generator, state_of
from rankwise._check.follower import Follower
from rankwise._check.log import Log
from rankwise._check.models import Models
from rankwise._check.noise import Noise
from rankwise._check.places import here
from rankwise._check.plain_rows import has_plain_rows
from rankwise._check.settings import Settings
from rankwise._host_memory import fingerprint
from rankwise._program.graph import bypassed
from rankwise._program.tensors import local_part, tensors_in

_KEYED = 4096
_TOO_MANY_FOR_CHANCE = 128
"""With fewer numbers for a row, a mask that is joined wrongly may leave that row right."""
_NO_DROPOUT = "If both runs have dropout or other noise there, turn it off for the check"


@dataclass
class _Pass:
    number: int
    rows: int
    device: torch.device
    stage: object | None
    sampled: list[list[int]] = field(default_factory=list)
    """Rows whose activations are logged, each with the rank that has it in the candidate."""
    last_weight: str = ""
    draws: Counter[str] = field(default_factory=Counter)
    calls: Counter[str] = field(default_factory=Counter)
    is_after_guess: bool = False
    is_sorted: bool = False
    """Whether it may have reordered its rows or their tokens, as to pack or route them."""


class Passes:
    def __init__(
        self, settings: Settings, log: Log, models: Models, follower: Follower, noise: Noise
    ) -> None:
        self._log, self._models, self._follower, self._noise = log, models, follower, noise
        self._is_candidate = settings.role == "candidate"
        self.current: _Pass | None = None
        self.dtypes: set[torch.dtype] = set()
        self.is_drawing = False
        self._module, self._is_nested = "", False
        self._begin_step()

    def _begin_step(self) -> None:
        self.current = None
        self._fed = 0
        self._turns: Counter[int] = Counter()
        self._called: dict[int, nn.Module] = {}
        self._drawn: dict[int, torch.Tensor | None] = {}
        """By the generator's state before them, which recomputation restores."""
        self._states: set[int] = set()
        self._unfollowed: set[int] = set()
        """The generator's states before the draws of passes without gradients."""

    def begin(self, inputs: list[torch.Tensor], stage: object | None = None) -> None:
        """A pipeline's later `stage` is fed no data, and counts its passes by itself."""
        first_input = inputs[0]
        number = self._fed if stage is None else self._turns[id(stage)]
        self._fed += stage is None
        self._noise.begin_pass()
        self._turns[id(stage)] += 1
        self.current = _Pass(number, len(first_input), first_input.device, stage)
        local = local_part(first_input) if stage is None else None
        if not self._log.is_checked:
            return
        keys = _row_keys(inputs[1:], len(local.values)) if local and inputs[1:] else []
        if local is not None:
            stored = (fingerprint if self._follower.is_on else self._log.store)(local.values)
            line = self._log.add("input", str(number), tensors=[stored])
            if keys:
                line["keys"] = keys
        if self._is_candidate and number == 0:
            self.current.sampled = [[0, -1]]
        elif self._follower.is_on:
            rows = local.values if local else None
            found = self._follower.begin_pass(self._log.step, rows, keys)
            self.current.sampled = found.get("sampled", [])
            if found.get("is_interleaved"):
                self._log.fact("interleaved")
            if found.get("is_interleaved") and found["has_ties"]:
                self._log.fact("repeated_rows")
            if not found and local is not None:
                text = (
                    f"the model's input at {here().where} is not the run's, although its data "
                    "was followed. Look for a statistic or a draw that goes into it, and is a "
                    "rank's own. If it is meant to be, give the reference the run's microbatches"
                )
                self._log.fact("doubt", text=text, is_of_data=True, is_of_input=True)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """While this is open, what is drawn belongs to the current pass."""
        if self.current is None or not self._log.is_checked:
            yield
            return
        with _torch.unobserved():
            self._states.add(state_of(default_generator(self.current.device)))
        self.is_drawing = True
        try:
            yield
        finally:
            self.is_drawing = False
        with _torch.unobserved():
            self._look_for_unseen_draw()

    def call(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Runs any module inside a model's call."""
        part = self._models.part(module)
        if part is None or not self._log.is_checked:
            return call(module, *args, **kwargs)
        self._called[id(module)] = module
        current = self.current if self.is_drawing else None
        if current and not self._is_nested:
            self._log.fact("mode", module=part.name, is_training=module.training)
        if current and part.weight:
            current.last_weight = part.weight
        if current and self._follower.is_on and _reads_time_first(module, args, current.rows):
            self._log.fact("time_first", module=part.name, rows=current.rows)
        outer = self._module, self._is_nested
        self._module, self._is_nested = part.name, True
        try:
            output = call(module, *args, **kwargs)
        finally:
            self._module, self._is_nested = outer
        with _torch.unobserved():
            floats = [t for _, t in tensors_in(output) if t.is_floating_point()]
            self.dtypes.update(tensor.dtype for tensor in floats)
            if current and current.sampled:
                self._look_for_unseen_draw()
                self._log_output(current, part.name, [t for t in floats if t.dim() > 0])
        return output

    def drew(
        self, values: torch.Tensor, state: int, distribution: Distribution, is_for_update: bool
    ) -> None:
        if _torch.in_backward():
            self._drew_again(values, state)
        elif is_for_update:
            self._states.add(state_of(default_generator(values.device)))
            self._noise.drew_for_update(values, distribution)
        elif self.is_drawing and self.current is not None:
            if values.device.type != "cpu" and state not in self._states:
                self._doubt_unseen_draw()
            self._states.update((state, state_of(default_generator(values.device))))
            self._drawn[state] = self._follow(self.current, values, distribution)
            if state in self._unfollowed and self._follower.is_on:
                self._doubt("repeat those of a pass without gradients", is_firm=True)
        elif self._log.is_checked and not torch.is_grad_enabled():
            self._unfollowed.add(state)

    def ordered(self, length: int) -> None:
        current = self.current if self.is_drawing else None
        if current and current.rows > 1 and length % current.rows == 0:
            current.is_sorted = current.is_after_guess = True

    def drew_array(self) -> None:
        if self.is_drawing and self._follower.is_on:
            self._doubt("come from NumPy", "Draw them with torch", is_firm=True)

    def doubt_plain_rows(self, arguments: Any) -> None:
        if self.current and self._follower.is_on and has_plain_rows(arguments, self.current.rows):
            text = (
                f"the list or NumPy array that is used at {here().where} has a value for each row, "
                "and is not followed. Make it a tensor"
            )
            self._log.fact("doubt", text=text, is_firm=True)

    def doubt_attribute(self, name: str) -> None:
        text = (
            f"the attribute {name} was drawn with a value for each row, and is not followed. Pass "
            "it as an argument"
        )
        self._log.fact("doubt", text=text, is_small=True)

    def used(self, leaves: Container[int] = ()) -> set[int]:
        """The ids of the called modules' weights and buffers, less any that were bypassed."""
        return {
            id(tensor)
            for module in self._called.values()
            for tensor in (*module.parameters(False), *nn.Module.buffers(module, False))
        } - bypassed(self._called.values(), leaves)

    def finish_step(self) -> None:
        for part in filter(None, map(self._models.part, self._called.values())):
            self._log.fact("called", model=part.model)
            self.dtypes.update(weight.dtype for weight in part.module.parameters(False))
        for dtype in self.dtypes:
            if dtype.is_floating_point and dtype.itemsize > 1:
                self._log.fact("dtype", dtype=str(dtype).removeprefix("torch."))
        self._begin_step()

    def _log_output(self, current: _Pass, module: str, outputs: list[torch.Tensor]) -> None:
        key = f"{module}#{current.calls[module]}"
        current.calls[module] += 1
        local = local_part(outputs[0]) if outputs else None
        if local is None or len(local.values) != current.rows:
            return
        for row, rank in current.sampled:
            self._log.add(
                "activation",
                key if self._is_candidate else f"{rank} {key}",
                tensors=[self._log.store(local.values[row : row + 1])],
                row_of=rank,
                output=key,
                module=module,
                is_after_guess=current.is_after_guess,
                is_after_draw=current.draws.total() > 0,
            )

    def _follow(
        self, current: _Pass, values: torch.Tensor, distribution: Distribution
    ) -> torch.Tensor | None:
        weight, in_pass = current.last_weight, current.draws.total()
        index = current.draws[weight]
        current.draws[weight] += 1
        names = [f"{current.number} {weight} {index}", f"{current.number} {in_pass}"]
        self._noise.keep("draw", names, values, distribution)
        if not self._follower.is_on or values.numel() == 0:
            return None
        theirs, joined = self._noise.follow(
            values,
            distribution,
            self._module,
            after_weight=weight,
            index=index,
            index_in_pass=in_pass,
        )
        if theirs is None:
            self._log.fact("draw_not_found")
        if joined.get("has_rivals"):
            how = "differ between ranks that each draw them for the same rows"
            remedy = "Draw them from one seed or, if each rank keeps a part, only for that part"
            self._doubt(how, remedy, has_rivals=True)
        if current.is_sorted and not joined["is_guess"]:
            how = "come after a sort, and may have been joined in another order than the rows'"
            self._doubt(how, is_small=values.numel() < _TOO_MANY_FOR_CHANCE * current.rows)
        if joined["is_guess"]:
            current.is_after_guess = True
            how = (
                "were not found in the run, which may draw none there"
                if theirs is None
                else "were joined by their shapes alone"
            )
            self._doubt(
                how,
                is_firm=theirs is None,
                is_by_order=joined.get("is_by_order", False),
                is_small=values.numel() < _TOO_MANY_FOR_CHANCE * current.rows,
            )
        return theirs.bool() if theirs is not None and distribution.is_mask else theirs

    def _drew_again(self, values: torch.Tensor, state: int) -> None:
        if (theirs := self._drawn.get(state)) is not None and theirs.shape == values.shape:
            values.copy_(theirs)
        elif state not in self._drawn and self._drawn and self._module:
            self._log.fact("recomputed_otherwise", module=self._module)
        elif state not in self._drawn and self._follower.is_on:
            remedy = "Draw them in the forward pass, or turn that off for the check"
            self._doubt("are drawn in backward, where none is followed", remedy, is_firm=True)

    def _look_for_unseen_draw(self) -> None:
        if self.current and state_of(default_generator(self.current.device)) not in self._states:
            self._doubt_unseen_draw()

    def _doubt_unseen_draw(self) -> None:
        assert self.current is not None
        self.current.is_after_guess = True
        if self._follower.is_on:
            self._doubt("come from a fused kernel, which cannot be followed")

    def _doubt(self, how: str, remedy: str = _NO_DROPOUT, **kind: bool) -> None:
        place = f"in {self._module or 'the model'}, at {here().where}"
        text = f"the random numbers drawn {place}, {how}. {remedy}"
        self._log.fact("doubt", text=text, **kind)


def _reads_time_first(module: nn.Module, args: Any, rows: int) -> bool:
    """Whether it takes what are thought to be the batch's rows for the steps of a sequence."""
    is_time_first = getattr(module, "batch_first", None) is False
    return is_time_first and any(t.dim() == 3 and len(t) == rows for _, t in tensors_in(args[:1]))


def _row_keys(inputs: list[torch.Tensor], rows: int) -> list[float]:
    """Tells apart the rows that a model's first input has more than once, by its other inputs."""
    keys = torch.zeros(rows, dtype=torch.float64, device="cpu")
    for tensor in inputs:
        local = local_part(tensor)
        if local and len(local.values) == rows and local.values.numel() and not tensor.is_complex():
            values = local.values.reshape(rows, -1)[:, :_KEYED].to("cpu", torch.float64)
            weights = torch.arange(values.shape[1], dtype=torch.float64, device="cpu").cos()
            keys = keys * math.e + values.nan_to_num(0, 0, 0).asinh() @ weights
    return keys.tolist()
