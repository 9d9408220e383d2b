"""Writes what training carries from step to step: weights, optimizer state and buffers."""

from torch.optim import Optimizer

from rankwise._program.models import extra_state
from rankwise._program.optimizers import idle_optimizers, other_slots_of, parameters_of, state_of
from rankwise._record.buffers import Buffers
from rankwise._record.digests import Digests
from rankwise._record.models import Models
from rankwise._record.output import Output


class State:
    def __init__(self, output: Output) -> None:
        self._output = output
        self.models = Models()
        self.buffers = Buffers(self.models)
        self._initial_weights: set[str] = set()
        self._has_initial_buffers = False
        self._optimizers: list[Optimizer] = []
        self._slots = Digests()

    def write_initial_weights(self) -> None:
        """Of those that are new, which have not changed in the steps so far."""
        write = self._output.write
        for parameter, (name, *aliases) in self.models.parameters():
            if name not in self._initial_weights and write(
                "weight", name, parameter, step=0, aliases=aliases
            ):
                self._initial_weights.add(name)
                for idle_step in range(1, self._output.step):
                    write("weight", name, parameter, step=idle_step)

    def write_initial_buffers(self) -> None:
        if not self._has_initial_buffers:
            self._has_initial_buffers = True
            self._write_buffers(self._output.step - 1)

    def forget_start(self) -> None:
        self._has_initial_buffers = False
        self.buffers.forget_values()
        self._initial_weights.clear()

    def adopt(self, optimizer: Optimizer) -> None:
        if optimizer in self._optimizers:
            return
        held = {id(p) for other in self._optimizers for p in parameters_of(other)}
        takes_over = any(id(parameter) in held for parameter in parameters_of(optimizer))
        for step in range(self._output.step - 1 if takes_over else 0, self._output.step):
            self._write_slots(optimizer, step)
        self._optimizers.append(optimizer)

    def write_slots_and_buffers(self, step: int) -> None:
        """Those that are new or have changed."""
        for optimizer in self._optimizers:
            self._write_slots(optimizer, step)
        self._write_buffers(step)

    def list_unreadable(self) -> None:
        for optimizer in self._optimizers:
            for slot in sorted(other_slots_of(optimizer)):
                why = "it is not shaped as its weight"
                self._output.list_as_unchecked(f"the optimizer's {slot}", why)
        for root in self.models.roots.values():
            for what, why in extra_state(root):
                self._output.list_as_unchecked(what, why)

    def list_unseen(self) -> None:
        for name in idle_optimizers(self._optimizers):
            self._output.list_as_unchecked(
                f"what an idle {name} holds", "on some rank it took no step while recording"
            )
        for name in sorted(self.buffers.unnamed):
            why = "several cannot be told apart; rankwise check can"
            self._output.list_as_unchecked(f"untrained {name} models", why)
        for name in sorted(self.buffers.named_late):
            why = "they began alike and are known by their later values, so two could be swapped"
            self._output.list_as_unchecked(f"which untrained {name} model is which", why)

    def _write_slots(self, optimizer: Optimizer, step: int) -> None:
        for parameter, names in self.models.parameters():
            for slot, value in state_of(optimizer, parameter).items():
                if self._slots.take(f"{step} {names[0]} {slot}", value):
                    self._output.write("state", names[0], value, step=step, slot=slot)

    def _write_buffers(self, step: int) -> None:
        for name, tensor, fields in self.buffers.changed() if self._has_initial_buffers else ():
            self._output.write("buffer", name, tensor, step=step, **fields)
