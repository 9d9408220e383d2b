"""Logs the weights and buffers between steps. The reference then takes the candidate's."""

import torch

from rankwise._check.follower import Follower
from rankwise._check.log import Log
from rankwise._check.models import Held, Models
from rankwise._check.settings import Settings
from rankwise._check.taint import Taint
from rankwise._program.tensors import local_part


def overwrite(tensor: torch.Tensor, values: torch.Tensor | None) -> None:
    """Unseen by autograd, since a graph that has saved it may still be in use."""
    local = local_part(tensor)
    if values is not None and local is not None and local.values.shape == values.shape:
        local.values.data.copy_(values)


class State:
    def __init__(
        self, settings: Settings, log: Log, models: Models, taint: Taint, follower: Follower
    ) -> None:
        self._settings, self._log, self._models = settings, log, models
        self._taint, self._follower = taint, follower
        self._digests: dict[str, str] = {}

    def require_room(self) -> None:
        """For the least that this rank's tensors will take."""
        steps = self._settings.last_step - self._settings.first_step + 1
        parts = [(held.tensor, local_part(held.tensor)) for held in self._models.held()]
        self._log.require_room(
            sum(
                int(local.values.nbytes * (1 + 2.5 * steps * tensor.requires_grad))
                for tensor, local in parts
                if local
            )
        )

    def begin(self) -> None:
        """Before the first checked step. It may be called again, until the first backward."""
        step, log = self._settings.first_step - 1, self._log
        log.drop_state()
        self._digests.clear()
        for held in self._models.held():
            if (local := local_part(held.tensor)) is None:
                continue
            if self._settings.role == "calibration":
                stored = log.keep(local.values, None, held.role)["tensors"][0]
            else:
                stored = (log.describe if self._follower.is_on else log.store)(local.values)
            self._digests[held.name] = stored["digest"]
            log.add(
                held.role,
                held.name,
                step,
                tensors=[stored],
                model=held.model,
                aliases=held.aliases,
                is_random=self._taint.is_random(held.tensor),
                is_fsdp=held.is_fsdp,
                requires_grad=held.tensor.requires_grad,
                **local.fields,
            )
            overwrite(held.tensor, self._follower.state(held.name, step))
        if step > 0:
            self._take_optimizer_state(step)

    def finish_step(self, used: set[int]) -> None:
        """`used` has the ids of the tensors that took part in the step."""
        log, names, idle = self._log, [], self._models.overwritten_buffers()
        for held in self._models.held():
            local = local_part(held.tensor)
            if local is None or held.name not in self._digests:
                self._list_as_unchecked(held, is_readable=local is not None)
                continue
            theirs = self._follower.state(held.name, log.step)
            fields = log.keep(local.values, theirs, held.role) | local.fields
            log.add(held.role, held.name, is_fsdp=held.is_fsdp, **fields)
            digest = fields["tensors"][0]["digest"]
            is_used = id(held.tensor) in used or digest != self._digests[held.name]
            if is_used and id(held.tensor) not in idle:
                names.append(held.name)
            self._digests[held.name] = digest
            overwrite(held.tensor, theirs)
        log.fact("used", names=names)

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

    def _take_optimizer_state(self, step: int) -> None:
        names = {id(held.tensor): held.name for held in self._models.held()}
        for optimizer in self._models.optimizers():
            for parameter, slots in optimizer.state.items():
                if id(parameter) not in names or not isinstance(slots, dict):
                    continue
                for slot, value in slots.items():
                    if (local := local_part(value)) is None:
                        continue
                    name, shape = names[id(parameter)], local.values.shape
                    if self._follower.is_on:
                        overwrite(value, self._follower.optimizer_state(name, str(slot), shape))
                    elif self._settings.role == "candidate":
                        stored = [self._log.store(local.values)]
                        self._log.add(
                            "state", f"{name} {slot}", step, tensors=stored, **local.fields
                        )
