"""Logs the gradients that reach the optimizers. The reference then steps on the candidate's."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from rankwise import _torch
from rankwise._check.follower import Follower
from rankwise._check.log import Log
from rankwise._check.models import Held, Models
from rankwise._check.places import here
from rankwise._check.state import overwrite
from rankwise._program.graph import graph_behind
from rankwise._program.optimizers import loss_scale_of, parameters_of, settings_of
from rankwise._program.tensors import Local, local_part

_BY_HAND = {"algorithm": "", "numbers": {}}


@dataclass
class _Clipped:
    fields: dict[str, Any]
    """Of the gradient before it."""
    scale: float
    digest_after: str = ""


class Updates:
    def __init__(self, log: Log, models: Models, follower: Follower, is_reference: bool) -> None:
        self._log, self._models, self._follower = log, models, follower
        self._is_reference = is_reference
        self._own_settings: dict[int, list[tuple[dict[str, Any], str, Any]]] = {}
        self.finish_step()

    def finish_step(self) -> None:
        self.lines: dict[int, dict[str, Any]] = {}
        """Of the step's gradients, by the id of the weight."""
        self._first_use: dict[int, int] = {}
        self._clipped: dict[int, _Clipped] = {}
        self._clipping: list[Held] = []

    def before_backward(self, roots: list[torch.Tensor]) -> None:
        for graph in map(graph_behind, roots):
            self._first_use = graph.first_use | self._first_use
            if graph.kinks:
                self._log.fact("kinks")

    def before_clipping(self, weights: list[torch.Tensor], norm: Any, limit: float) -> None:
        norm = norm.full_tensor() if _torch.is_dtensor(norm) else norm
        scale = float(torch.clamp(limit / (norm + 1e-6), max=1.0))
        where = here().where
        self._clipping = []
        for held in self._in_backward_order(weights):
            local = self._gradient_of(held)
            if id(held.tensor) in self._clipped or local is None or not scale > 0:
                continue
            theirs = self._follower.unclipped(held.name, self._log.step)
            fields = self._log.keep(local.values, theirs, "unclipped") | local.fields
            self._log.add("unclipped", held.name, **fields)
            self._clipped[id(held.tensor)] = _Clipped(fields | {"where": where}, scale)
            self._clipping.append(held)

    def after_clipping(self) -> None:
        for held in self._clipping:
            if (local := self._gradient_of(held)) is not None:
                digest = self._log.describe(local.values)["digest"]
                self._clipped[id(held.tensor)].digest_after = digest
        self._clipping = []

    def before_update(self, optimizer: Optimizer | None) -> None:
        """Without an `optimizer`, the program updates all its weights by hand."""
        settings = settings_of(optimizer, 0) if optimizer else {}
        followed: dict[int, dict[str, float]] = {}
        for held in self._in_backward_order(parameters_of(optimizer) if optimizer else None):
            key = id(held.tensor)
            if key not in self.lines and (local := self._gradient_of(held)) is not None:
                self._take_gradient(held, local, loss_scale_of(optimizer))
            if key in self.lines:
                # An optimizer inside another is the one that steps.
                self.lines[key]["optimizer"] = _finite(settings.get(key, _BY_HAND))
                followed[key] = self._follower.settings(held.name, self._log.step)
        if optimizer is not None:
            self._follow_settings(optimizer, followed)

    def after_update(self, optimizer: Optimizer, has_communicated: bool) -> None:
        # A scheduler goes on from the reference's own settings.
        for group, key, own in reversed(self._own_settings.pop(id(optimizer), [])):
            group[key] = own
        for weight in parameters_of(optimizer):
            self.lines.get(id(weight), {}).setdefault("optimizer_communicates", has_communicated)

    def _in_backward_order(self, weights: list[torch.Tensor] | None) -> list[Held]:
        wanted = None if weights is None else set(map(id, weights))
        found = [
            held
            for held in reversed(self._models.held())
            if (wanted is None or id(held.tensor) in wanted)
            and held.role == "weight"
            and held.tensor.grad is not None
        ]
        if all(id(held.tensor) in self._first_use for held in found):
            found.sort(key=lambda held: -self._first_use[id(held.tensor)])
        return found

    def _gradient_of(self, held: Held) -> Local | None:
        weight: Any = held.tensor
        is_apart = _torch.is_dtensor(weight.grad) and weight.grad.placements != weight.placements
        # The candidate's gradient can take the place of a shard, but not of a partial sum.
        if self._is_reference and is_apart:
            weight.grad = weight.grad.redistribute(placements=weight.placements)
        return local_part(weight.grad)

    def _take_gradient(self, held: Held, local: Local, loss_scale: float) -> None:
        log, gradient = self._log, held.tensor.grad
        assert gradient is not None
        theirs, their_scale = self._follower.gradient(held.name, log.step)
        clipped = self._clipped.get(id(held.tensor))
        if clipped and clipped.digest_after == log.describe(local.values)["digest"]:
            fields: dict[str, Any] = clipped.fields | {"scale": clipped.scale / loss_scale}
        else:
            values = local.values if loss_scale == 1 else local.values / loss_scale
            fields = log.keep(values, theirs, "gradient") | local.fields
        self.lines[id(held.tensor)] = log.add("gradient", held.name, **fields)
        if theirs is None:
            return
        theirs = theirs.to(local.values.dtype).mul_(their_scale * loss_scale)
        if gradient.is_sparse:
            held.tensor.grad = theirs.to(gradient.device).to_sparse(gradient.sparse_dim())
        else:
            overwrite(gradient, theirs)

    def _follow_settings(self, optimizer: Optimizer, followed: dict[int, dict[str, float]]) -> None:
        replaced = self._own_settings.setdefault(id(optimizer), [])
        for group in optimizer.param_groups:
            theirs: dict[str, Any]
            theirs = next(filter(None, (followed.get(id(p)) for p in group["params"])), {})
            if "betas" in group and theirs.keys() & {"beta1", "beta2"}:
                betas = enumerate(group["betas"], 1)
                theirs = theirs | {"betas": tuple(theirs.get(f"beta{i}", b) for i, b in betas)}
            for key in theirs.keys() & group.keys():
                own = group[key]
                replaced.append((group, key, own))
                is_tensor = isinstance(own, torch.Tensor)
                group[key] = torch.full_like(own, theirs[key]) if is_tensor else theirs[key]


def _finite(settings: dict[str, Any]) -> dict[str, Any]:
    """JSON has no word for the others."""
    numbers = {key: n for key, n in settings["numbers"].items() if abs(n) < float("inf")}
    return settings | {"numbers": numbers}
