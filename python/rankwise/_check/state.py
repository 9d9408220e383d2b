"""Logs the weights, buffers and optimizer state between steps.

The reference then takes the candidate's weights and buffers.
"""

import dataclasses
from typing import Any

import numpy as np
import torch
from numpy.random import PCG64, Generator  # bound before the program's draws are watched
from torch import nn

from rankwise._check.anchors import Anchors
from rankwise._check.follower import Follower
from rankwise._check.held import Held, Piece
from rankwise._check.log import Log, sketch_of
from rankwise._check.models import Models
from rankwise._check.settings import Settings
from rankwise._check.taint import Taint
from rankwise._check.trails import Trails
from rankwise._host_memory import fingerprint
from rankwise._rank import rank_and_world

_MISPLACED = (
    "the optimizer's copy of {} does not begin with that weight's values. Either one of the two "
    "was changed after the copy was made, as by loading weights, or its adaptor is wrong"
)
_STALE = (
    "the tensor made at {} comes of the reference's own first weights, which are not the run's. "
    "Make it a buffer, or draw the same weights in both"
)


class State:
    def __init__(
        self,
        settings: Settings,
        log: Log,
        models: Models,
        taint: Taint,
        trails: Trails,
        anchors: Anchors,
        follower: Follower,
    ) -> None:
        self._settings, self._log, self._models = settings, log, models
        self._taint, self._trails, self._follower = taint, trails, follower
        self._anchors = anchors
        self._empty: set[str] = set()
        """Buffers that begin so, as an observer's do."""
        self.has_lazy = False
        """Whether it began with weights that only a dry run makes."""
        self._digests: dict[str, str] = {}
        self._as_built: dict[str, str] = {}
        """For a late window: the digests that untrained tensors had in step 1."""
        self._buffers_at_start: dict[str, dict[str, Any]] = {}
        """Their fingerprints, once they were followed."""
        self._finished: dict[str, bool] = {}
        """What is logged for the open step, and whether that used or changed it."""
        self._overwritten: set[str] = set()
        """Kept by name, since DDP may be gone by the end of the last step."""

    def require_room(self) -> None:
        """For the least that this rank's tensors will take."""
        steps = self._settings.last_step - self._settings.first_step + 1
        self._log.require_room(
            sum(
                int(piece.values.nbytes * (1 + 2.5 * steps * held.tensor.requires_grad))
                for held in self._models.held()
                if (piece := held.values())
            )
        )

    def before_late_window(self) -> None:
        """In step 1, when a model is first met."""
        for held in self._models.held():
            if held.name in self._as_built or (piece := held.values()) is None:
                continue
            is_trained = held.tensor.requires_grad
            self._as_built[held.name] = "" if is_trained else fingerprint(piece.values)["digest"]
            if is_trained and self._settings.has_other_past:
                piece.values.data.mul_(0.5)

    def begin(self) -> None:
        """Before the first checked step. It may be called again, until the first backward."""
        step, log = self._settings.first_step - 1, self._log
        log.drop_state()
        self._digests.clear()
        self._empty.clear()
        self._overwritten = self._models.overwritten_buffers()
        taint = self._taint
        log.fact(
            "first_draws",
            digest=taint.digest,
            plain_digest=taint.plain_digest,
            plain_count=taint.plain_count,
        )
        is_paired = self._is_paired_by_names()
        self.has_lazy = False
        self._anchors.leave_out(state := self._models.held())
        for held in state:
            self.has_lazy |= torch.nn.parameter.is_lazy(held.tensor)
            if (piece := held.values()) is None:
                continue
            if held.role == "buffer" and not held.tensor.numel():
                self._empty.add(held.name)
            if step == 0 and held.is_misplaced():
                log.add("misplaced", held.name, step, why=_MISPLACED.format(held.name))
            is_random = self._taint.is_random(piece.values)
            fields: dict[str, Any] = {
                "model": held.model,
                "aliases": held.aliases,
                "is_random": is_random,
                "is_of_batches": self._trails.is_of_batches(piece.values),
                "requires_grad": held.tensor.requires_grad,
                "is_placed": held.placement is not None,
            }
            if as_built := self._as_built.get(held.name):
                fields["as_built"] = as_built
            if is_random:
                fields |= self._pattern_of(piece)
            is_named = is_random and is_paired and held.role == "weight"
            is_needed = not is_named or fields["fixed"] > 0 or fields["is_mixed"]
            fields |= log.keep_first(piece, is_needed) | held.shard
            self._digests[held.name] = fields["tensors"][0]["digest"]
            theirs = self._follower.state(held.name, step)
            self._anchors.follow(piece, theirs)
            self._log_and_follow(held, piece, step, fields, theirs)
            if step > 0:
                self._take_optimizer_state(held, step)
            else:
                self._sketch_optimizer_state(held, step)

    def _pattern_of(self, piece: Piece) -> dict[str, Any]:
        """What the candidate must keep of a tensor that is drawn."""
        head = piece.values.flatten()[:64]
        mask = self._taint.mask_of(piece.values)
        fixed = int((~mask).sum())
        fields: dict[str, Any] = {"varies": bool((head != head[:1]).any()), "fixed": fixed}
        fields["is_mixed"] = self._taint.is_mixed(piece.values)
        if fixed and self._settings.role == "probe":
            drawn = dataclasses.replace(piece, values=torch.tensor(mask, device="cpu"))
            fields["drawn"] = self._log.store(drawn.in_its_shape()[0])
        return fields

    def _is_paired_by_names(self) -> bool:
        """Then nobody will search the probe's random weights for the candidate's."""
        settings = self._settings
        if (
            settings.role != "probe"
            or not settings.candidate
            or rank_and_world() not in (None, (0, 1))
        ):
            return False
        theirs = self._log.candidates_whole_weights()
        return all(
            theirs.get(held.name) == list(piece.shape)
            for held in self._models.held()
            if held.role == "weight" and (piece := held.values())
        )

    def follow_ahead(self, module: nn.Module) -> None:
        """For a pass that comes before `begin`, and whose output the first checked step may use."""
        if not self._follower.is_on:
            return
        self._anchors.leave_out(self._models.held())
        for held in self._held_by(module):
            if piece := held.values():
                theirs = self._follower.state(held.name, self._log.step)
                self._anchors.follow(piece, theirs)
                piece.overwrite(theirs)

    def finish_running_buffers(self, module: nn.Module, used: set[int]) -> None:
        """Those that change, and that a pass after the update is about to change again."""
        for held in self._held_by(module):
            then = self._buffers_at_start.get(held.name)
            piece = held.values() if then and held.name not in self._finished else None
            if piece and fingerprint(piece.values) != then:
                self._finish(held, id(held.tensor) in used)

    def _held_by(self, module: nn.Module) -> list[Held]:
        own = set(map(id, (*module.parameters(), *nn.Module.buffers(module))))
        return [held for held in self._models.held() if id(held.tensor) in own]

    def finish_step(self, used: set[int], stepped: set[str]) -> None:
        """`used` has the ids of the tensors that the step's modules hold."""
        log = self._log
        self._overwritten |= self._models.overwritten_buffers()
        for held in self._models.held():
            if held.name not in self._finished:
                self._finish(held, id(held.tensor) in used or held.name in stepped)
        names = [name for name, counts in self._finished.items() if counts]
        log.fact("used", names=[name for name in names if name not in self._overwritten])
        self._finished.clear()
        if where := self._anchors.stale_line():
            log.fact("stale_anchor", text=_STALE.format(where))
            log.fact("noisy_updates", text=_STALE.format(where))
        for what, why in self._models.extra_state().items():
            log.fact("unchecked", what=what, why=why)
        for kind, error in self._models.adaptors.failures.items():
            log.fact("unchecked", what=f"the state in {kind}", why=f"its adaptor raised {error}")
            if kind in self._models.adaptors.have_worked:
                log.add("misplaced", kind, 0, why=f"the adaptor of {kind} raised {error}")

    def _finish(self, held: Held, is_used: bool) -> None:
        log, piece = self._log, held.values()
        if piece is None or held.name not in self._digests:
            self._list_as_unchecked(held, is_readable=piece is not None)
            return
        if held.name in self._empty and held.tensor.numel():
            log.fact("unchecked", what=held.name, why="it was empty before the first step")
        theirs = self._follower.state(held.name, log.step)
        is_due = theirs is not None and held.role == "buffer"
        if is_due and self._follower.keeps_own(held.name, log.step, piece.values):
            theirs = None
        fields = log.keep(piece, theirs, held.role)
        digest = fields["tensors"][0]["digest"]
        self._finished[held.name] = is_used or digest != self._digests[held.name]
        self._digests[held.name] = digest
        self._log_and_follow(held, piece, log.step, fields, theirs)
        self._sketch_optimizer_state(held, log.step)

    def log_restored(self) -> None:
        """The weights as the first update takes them, where the passes may have had others."""
        if self._settings.role == "candidate" and self._log.step == self._settings.first_step:
            digests = {
                held.name: fingerprint(piece.values)["digest"]
                for held in self._models.held()
                if held.role == "weight" and (piece := held.values())
            }
            self._log.fact("restored", digests=digests)

    def log_gathered(self, step: int) -> None:
        """The weights of `step` that the next forward pass changed, as a hook that gathers does."""
        for held in self._models.held():
            piece = held.values() if held.role == "weight" and not held.is_fsdp else None
            if piece is None or held.name not in self._digests:
                continue
            if fingerprint(piece.values)["digest"] != self._digests[held.name]:
                self._log.add("gathered", held.name, step, **self._log.keep(piece))
        self._log.add("fact", "next_pass", step)

    def _log_and_follow(
        self,
        held: Held,
        piece: Piece,
        step: int,
        fields: dict[str, Any],
        theirs: torch.Tensor | None,
    ) -> None:
        log, jitter = self._log, self._settings.jitter * held.tensor.requires_grad
        if not jitter:
            log.add(held.role, held.name, step, is_fsdp=held.is_fsdp, **fields)
        if master := held.master():
            is_wider = master.values.itemsize > piece.values.itemsize
            their_master = self._follower.recorded(held.name, "master", step)
            if is_wider and not jitter:
                log.add("master", held.name, step, **log.keep(master, their_master, "master"))
            # A master goes on gathering the updates that a candidate without one loses.
            is_own = is_wider and step >= self._settings.first_step
            master.overwrite(theirs if their_master is None and not is_own else their_master)
        if jitter and theirs is not None:
            theirs = _jittered(theirs, jitter, self._settings.jitter_seed)
        piece.overwrite(theirs)
        if held.role == "buffer":
            self._buffers_at_start[held.name] = fingerprint(piece.values)

    def _list_as_unchecked(self, held: Held, is_readable: bool) -> None:
        if not is_readable and getattr(held.tensor, "is_meta", False):
            return
        why = (
            "it was made after the first checked step began"
            if is_readable
            else f"the values of a {type(held.tensor).__name__} cannot be read"
        )
        matters = held.role == "weight" and held.tensor.requires_grad
        self._log.fact("unchecked", what=held.name, why=why, matters=matters)

    def _take_optimizer_state(self, held: Held, step: int) -> None:
        for slot, value in held.slots(self._models.optimizers()).items():
            is_elementwise = value.shape == held.parameter.shape
            if (piece := held.part_of(value) if is_elementwise else Piece.of(value)) is None:
                continue
            if self._follower.is_on:
                piece.overwrite(self._follower.optimizer_state(held.name, slot, piece.shape))
            elif self._settings.role == "candidate":
                self._log.add("state", f"{held.name} {slot}", step, **self._log.keep(piece))

    def _sketch_optimizer_state(self, held: Held, step: int) -> None:
        """Storing it would double the disk. The reference sketches each rank's piece of its own."""
        if self._settings.role == "probe" or self._settings.jitter:
            return
        for slot, value in held.slots(self._models.optimizers()).items():
            is_summary = value.shape != held.parameter.shape
            piece = Piece.of(value) if is_summary else held.part_of(value)
            if piece is None or slot == "step" or not value.is_floating_point():
                continue
            values, fields = piece.in_its_shape() if self._follower.is_on else piece.as_it_lies()
            sketches = [sketch_of(values)]
            if self._follower.is_on and not is_summary:
                sketches += self._follower.sketch_pieces(held.name, slot, step, values)
            self._log.add(
                "sketch",
                f"{held.name} {slot}",
                step,
                tensors=[self._log.store(sketch) for sketch in sketches],
                shape=list(values.shape),
                dtype=str(values.dtype).removeprefix("torch."),
                weight=held.name,
                slot=slot,
                is_summary=is_summary,
                **fields,
            )


def _jittered(values: torch.Tensor, ulps: float, seed: int) -> torch.Tensor:
    """Moves each element up or down, as the seed says, by at least one ulp."""
    wide = torch.promote_types(values.dtype, torch.float32)
    size = max(abs(ulps) * torch.finfo(wide).eps, torch.finfo(values.dtype).eps)
    bits = Generator(PCG64(seed)).integers(2, size=values.shape, dtype=np.int8)
    signs = torch.as_tensor(bits, device="cpu") * 2 - 1
    return values.addcmul(values, signs.to(values.dtype), value=size if ulps > 0 else -size)
