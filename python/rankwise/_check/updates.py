"""Logs the gradients that reach the optimizers. The reference then steps on the candidate's."""

import dataclasses
import itertools
from typing import Any

import torch
from torch.optim import Optimizer

from rankwise import _torch
from rankwise._check.follower import Follower
from rankwise._check.held import Held, Piece
from rankwise._check.log import Log
from rankwise._check.models import Models
from rankwise._check.places import here
from rankwise._check.settings import Settings
from rankwise._host_memory import fingerprint
from rankwise._program.graph import graph_behind
from rankwise._program.optimizers import loss_scale_of, parameters_of, settings_of
from rankwise._program.storages import storage_of
from rankwise._program.tensors import OF_A_FREE_LEAF, is_free_leaf
from rankwise._program.terms import Terms
from rankwise._rank import rank_and_world

_BY_HAND = {"algorithm": "", "numbers": {}}


@dataclasses.dataclass
class _Clipped:
    fields: dict[str, Any]
    """Of the gradient before it."""
    scale: float
    digest_after: str = ""


class Updates:
    def __init__(self, settings: Settings, log: Log, models: Models, follower: Follower) -> None:
        self._settings, self._log, self._models, self._follower = settings, log, models, follower
        self._own_settings: dict[int, list[tuple[dict[str, Any], str, Any, Any]]] = {}
        """Each group and key, with its own value and the one that took its place."""
        self._terms = Terms()
        self.finish_step()

    def finish_step(self) -> None:
        self._terms.clear()
        self.lines: dict[str, dict[str, Any]] = {}
        """Of the step's gradients, by the name of the weight."""
        self.first_use: dict[int, int] = {}
        self._free_leaves: set[int] = set()
        self._clipped: dict[str, _Clipped] = {}
        self._clipping: list[Held] = []
        self._unwritten: dict[Any, list[Held]] = {}
        """The weights that an update by hand has yet to reach, by their memory."""
        self._collectives = 0

    def before_backward(self, roots: list[torch.Tensor], rows: int, earlier_passes: int) -> None:
        for root in roots:
            graph = graph_behind(root, rows)
            if graph.cuts or graph.folds:
                self._log.fact("cuts", rows=rows, at=sorted(graph.cuts), folds=sorted(graph.folds))
            self.first_use = graph.first_use | self.first_use
            self._free_leaves.update(map(id, filter(is_free_leaf, graph.leaves)))
            if self._settings.role == "candidate":
                self._terms.watch(graph.leaves, self._models.shards())
        if self._settings.has_one_share and earlier_passes:
            for held in self._in_backward_order(None):
                if piece := held.part_of(held.parameter.grad):
                    name = f"{held.name} {earlier_passes}"
                    self._log.add("accumulated", name, **self._log.keep(piece))

    def list_free_leaves(self) -> None:
        """On several ranks, one is as a rule what a stage receives."""
        if (
            not self._free_leaves
            or not self._settings.follows
            or (rank_and_world() or (0, 1))[1] > 1
        ):
            return
        held = {id(it) for held in self._models.held() for it in (held.tensor, held.parameter)}
        if self._free_leaves - held:
            self._log.fact("unchecked", what=OF_A_FREE_LEAF[0], why=OF_A_FREE_LEAF[1])

    def before_clipping(self, weights: list[torch.Tensor], norm: Any, limit: float) -> None:
        norm = norm.full_tensor() if _torch.is_dtensor(norm) else norm
        scale = float(torch.clamp(limit / (norm + 1e-6), max=1.0))
        where = here().where
        if 0 < scale < 1:
            self._log.fact("clip", norm=float(norm), limit=limit)
        self._clipping = []
        for held in self._in_backward_order(weights):
            piece = self._gradient_of(held)
            if held.name in self._clipped or piece is None or not scale > 0:
                continue
            theirs = self._follower.recorded(held.name, "unclipped", self._log.step)
            fields = self._log.keep(piece, theirs, "unclipped")
            self._log.add("unclipped", held.name, **fields)
            self._clipped[held.name] = _Clipped(fields | {"where": where}, scale)
            self._clipping.append(held)

    def after_clipping(self) -> None:
        for held in self._clipping:
            if (piece := self._gradient_of(held)) is not None:
                self._clipped[held.name].digest_after = fingerprint(piece.values)["digest"]
        self._clipping = []

    def before_update(self, optimizer: Optimizer | None) -> None:
        """Without an `optimizer`, the program updates all its weights by hand."""
        settings = settings_of(optimizer, 0) if optimizer else {}
        followed: dict[int, dict[str, float]] = {}
        for held in self._in_backward_order(parameters_of(optimizer) if optimizer else None):
            is_due = self._is_due(held.name, optimizer)
            if is_due and (piece := self._gradient_of(held)) is not None:
                self._take_gradient(held, piece, loss_scale_of(optimizer))
            if line := self.lines.get(held.name):
                # An optimizer inside another is the one that steps. One after another has a turn.
                if "optimizer_communicates" in line and "parameter" not in line:
                    line.setdefault("earlier_optimizers", []).append(line["optimizer"])
                turn = len(line.get("earlier_optimizers", ()))
                line["optimizer"] = _finite(settings.get(id(held.parameter), _BY_HAND))
                line["parameter"] = id(held.parameter)
                followed[id(held.parameter)] = self._follower.settings(
                    held.name, self._log.step, line["optimizer"] | {"turn": turn}
                )
        if optimizer is not None:
            self._follow_settings(optimizer, followed)

    def _is_due(self, name: str, optimizer: Optimizer | None) -> bool:
        """A write to a weight may prove to be no update, but a decay or the end of SAM's ascent."""
        if optimizer is None:
            return name not in self.lines and not self._follower.is_optimized(name, self._log.step)
        if name not in self.lines:
            return True
        return self.lines[name].get("optimizer") == _BY_HAND and not self._follower.is_on

    def begin_by_hand(self) -> None:
        self._collectives = _torch.collectives_issued()
        for held in self._in_backward_order(None) if self.lines else ():
            self._unwritten.setdefault(storage_of(held.tensor), []).append(held)

    def before_write(self, storage: Any) -> None:
        """One loop may reduce a gradient, update its weight, and go on to the next."""
        weights = self._unwritten.pop(storage, [])
        is_candidate = self._settings.role == "candidate"
        if not weights or not is_candidate or _torch.collectives_issued() == self._collectives:
            return
        for held in weights:
            if (piece := self._gradient_of(held)) is not None:
                self._take_gradient(held, piece, 1)
                self.lines[held.name]["optimizer"] = _BY_HAND

    def drop_unused(self) -> None:
        """A rank that leaves a weight's update to another needs no right gradient of it."""
        for held in itertools.chain(*self._unwritten.values()):
            if self.lines.get(held.name, {}).get("optimizer") == _BY_HAND:
                del self.lines[held.name]
                self._log.drop("gradient", held.name)

    def after_update(self, optimizer: Optimizer, has_communicated: bool) -> None:
        # A scheduler goes on from the reference's own settings.
        for group, key, own, taken in reversed(self._own_settings.pop(id(optimizer), [])):
            if group[key] is taken:  # an optimizer may adapt its own
                group[key] = own
        stepped = set(map(id, parameters_of(optimizer)))
        for line in self.lines.values():
            if line.get("parameter") in stepped:
                del line["parameter"]
                line["optimizer_communicates"] = has_communicated

    def _in_backward_order(self, parameters: list[torch.Tensor] | None) -> list[Held]:
        wanted = None if parameters is None else set(map(id, parameters))
        found = [
            held
            for held in reversed(self._models.held())
            if (wanted is None or id(held.parameter) in wanted)
            and held.role == "weight"
            and held.parameter.grad is not None
        ]
        if all(id(held.tensor) in self.first_use for held in found):
            found.sort(key=lambda held: -self.first_use[id(held.tensor)])
        return found

    def _gradient_of(self, held: Held) -> Piece | None:
        weight: Any = held.parameter
        is_apart = _torch.is_dtensor(weight.grad) and weight.grad.placements != weight.placements
        # The candidate's gradient can take the place of a shard, but not of a partial sum.
        if is_apart and self._settings.role != "candidate":
            weight.grad = weight.grad.redistribute(placements=weight.placements)
        return held.part_of(weight.grad)

    def _take_gradient(self, held: Held, piece: Piece, loss_scale: float) -> None:
        log, gradient = self._log, held.parameter.grad
        assert gradient is not None
        theirs, their_scale = self._follower.gradient(held.name, log.step)
        clipped = self._clipped.get(held.name)
        if clipped and clipped.digest_after == fingerprint(piece.values)["digest"]:
            scales = {"scale": clipped.scale / loss_scale, "clipping": clipped.scale}
            fields: dict[str, Any] = clipped.fields | scales
        else:
            values = piece.values if loss_scale == 1 else piece.values / loss_scale
            fields = log.keep(dataclasses.replace(piece, values=values), theirs, "gradient")
            if held.clipping is not None and clipped is None:
                log.add("unclipped", held.name, scale=1 / held.clipping, **fields)
                fields |= {"clipping": held.clipping}
        self.lines[held.name] = log.add("gradient", held.name, **fields)
        if not _torch.is_flat_parameter(held.tensor):
            self.lines[held.name] |= self._terms.fields(held.tensor)
        if theirs is None:
            return
        theirs = theirs.to(piece.values.dtype).mul_(their_scale * loss_scale)
        if gradient.is_sparse:
            held.parameter.grad = theirs.to(gradient.device).to_sparse(gradient.sparse_dim())
        else:
            piece.overwrite(theirs)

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
                is_tensor = isinstance(own, torch.Tensor)
                group[key] = torch.full_like(own, theirs[key]) if is_tensor else theirs[key]
                replaced.append((group, key, own, group[key]))


def _finite(settings: dict[str, Any]) -> dict[str, Any]:
    """JSON has no word for the others."""
    numbers = {key: n for key, n in settings["numbers"].items() if abs(n) < float("inf")}
    return settings | {"numbers": numbers}
