"""Turns the events of a training loop into the steps of a recording."""

import fnmatch
import os
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import get_worker_info

from rankwise import _torch
from rankwise._core import Ending, Error, RecordingWriter, unicode
from rankwise._host_memory import in_host_memory
from rankwise._program.callers import in_construction, in_shape_inference
from rankwise._program.graph import graph_behind
from rankwise._program.hooks import CAPTURED, Observer
from rankwise._program.models import Samples, extra_state, has_parameters
from rankwise._program.optimizers import (
    idle_optimizers,
    loss_scale_of,
    other_slots_of,
    parameters_of,
    settings_of,
    state_of,
)
from rankwise._program.tensors import local_part, tensors_in
from rankwise._program.terms import Terms
from rankwise._rank import rank_and_world
from rankwise._record import quantisers
from rankwise._record.buffers import Buffers
from rankwise._record.digests import Digests
from rankwise._record.draws import Draws
from rankwise._record.models import Models
from rankwise._record.precision import precision_of
from rankwise._record.settling import Settling

_OF_MODULES_AND_WEIGHTS = ("weight", "activation", "unclipped", "gradient", "state", "buffer")


class Recorder(Observer):
    """Turns the hooks' events into steps.

    A step ends not when its optimizer returns, but when the next begins. Only then have all its
    optimizers stepped, and have the ranks exchanged the weights that each of them updated.
    """

    current: "Recorder | None" = None

    def __init__(
        self,
        folder: str | os.PathLike[str],
        steps: int,
        only: list[str],
        skip: list[str],
        activations: bool,
        is_lazy: bool = False,
    ) -> None:
        """If it `is_lazy`, the process learns its rank later, or may be no rank at all."""
        # The program may change its working directory. The writer refuses an empty name.
        self._folder = os.fspath(folder) and os.path.join(os.getcwd(), folder)
        self._is_filtered = bool(only or skip)
        self._opened = None if is_lazy else self._open()
        self._samples: Samples | None = Samples()
        self._last_step = steps
        self._only, self._skip, self._activations = only, skip, activations
        self._process: int | None = os.getpid()
        self._models = Models()
        self._buffers = Buffers(self._models)
        self._has_initial_buffers = False
        self._unchecked: dict[str, str] = {}
        self._initial_weights: set[str] = set()
        self._settling: Settling | None = None
        self._gathered_late: set[str] = set()
        self._replaces_weights = False
        """Whether it does so as part of training, as from master weights."""
        self._optimizers: list[Optimizer] = []
        self._written_state = Digests()
        self._stepping: list[Optimizer] = []
        self._thread = threading.get_ident()
        self._in_forward = False
        self._is_watching = False
        self.draws = Draws()
        self._calls: Counter[str] = Counter()
        self._output_dtypes: Counter[torch.dtype] = Counter()
        self._terms = Terms()
        self._step = 0
        self._begin_step()

    def _open(self) -> RecordingWriter:
        return RecordingWriter(self._folder, *(rank_and_world() or (0, 1)), self._is_filtered)

    @property
    def _writer(self) -> RecordingWriter:
        self._opened = self._opened or self._open()
        return self._opened

    @property
    def has_begun(self) -> bool:
        return self._opened is not None

    def _begin_step(self) -> None:
        self._step += 1
        self._terms.clear()
        self._stepped: list[Optimizer] = []
        self._is_updated = False
        self._has_work = False
        self._drew_unseen = False
        self._kinks: set[tuple[int, int]] = set()
        self._first_use: dict[int, int] = {}
        self._unclipped: set[int] = set()
        self._with_gradient: set[int] = set()
        self._weights_at_backward: list[tuple[torch.Tensor, torch.Tensor]] = []

    @property
    def is_on(self) -> bool:
        # A forked child inherits the hooks. It is a rank only if its parent has recorded nothing.
        if self._process and not self.has_begun and get_worker_info() is None:
            self._process = os.getpid()
        return self._process == os.getpid()

    def call_module(self, call: Callable[..., Any], module: nn.Module, /, *a: Any, **k: Any) -> Any:
        if not self.is_on or _torch.in_backward() or threading.get_ident() != self._thread:
            return call(module, *a, **k)
        if self._in_forward:
            return self._watch(call, module, a, k)
        has_gradients = torch.is_grad_enabled() and not (in_shape_inference() or in_construction())
        trains = has_gradients and any(weight.requires_grad for weight in module.parameters())
        # A metric that one rank logs may come between two optimizers of a step.
        is_of_a_pass = has_gradients or has_parameters(module)
        is_first_since_step = is_of_a_pass and not self._stepping and self._is_updated
        if is_first_since_step:
            self._finish_step(is_before_forward=True)
        elif trains:
            self._write_late_changes()
        self._is_watching = has_gradients and self._step <= self._last_step
        if self._is_watching:
            self._before_forward(module, a, k)
        self._in_forward = True
        try:
            output = self._watch(call, module, a, k)
            if is_first_since_step or trains:
                # A program may leave it to a pass to gather the weights that it updated.
                self._gathered_late.update(self._rewrite_weights())
        finally:
            self._in_forward = False
            if trains:
                self._settle()
        if self._samples and self._has_work:
            self._samples.take(module)
        return output

    def after_quantising(self) -> None:
        if self._in_forward:
            self._kinks.add(quantisers.KINK)

    def settle_start(self) -> None:
        self._samples = None

    def before_backward(self, roots: Any) -> None:
        if not self._stepping:
            self._resume_training()
        if not self.is_on or in_shape_inference():
            return
        self.settle_start()
        self._has_work = True
        for _, root in tensors_in(roots):
            if root.numel() == 1:
                graph = graph_behind(root)
                self._first_use = graph.first_use | self._first_use
                self._terms.watch(graph.leaves, self._models.shards())
                kinks = sorted(graph.kinks | self._kinks)
                self._write("loss", "loss", root, kinks=kinks, random=self._drew_unseen)
        self._writer.flush()
        trained = [p for p, _ in self._models.parameters() if p.requires_grad]
        parts = [local.values for p in trained[-2:] if (local := local_part(p))]
        self._weights_at_backward = [(part, part.clone()) for part in parts]

    def before_clipping(
        self, parameters: list[torch.Tensor], norm: torch.Tensor | None = None, limit: float = 0
    ) -> None:
        if not self.is_on:
            return
        fresh = {id(parameter) for parameter in parameters} - self._unclipped
        self._unclipped |= fresh
        for parameter, names in self._in_backward_order():
            if id(parameter) in fresh:
                self._write("unclipped", names[0], parameter.grad, **self._terms.fields(parameter))
        self._write("grad_norm", "grad_norm", norm, limit=limit)

    def before_optimizer(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        # torch's get_state_dict takes a step at a rate of 0, only to create the state.
        if not self._has_work and all(group.get("lr") == 0 for group in optimizer.param_groups):
            return None
        if not self._stepping and (optimizer in self._stepped or not self._is_updated):
            self._resume_training()
        self._stepping.append(optimizer)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not self.is_on or not callable(closure):
            self._write_gradients(optimizer)
            return None

        def recorded_closure() -> Any:
            loss = closure()
            self._write_gradients(optimizer)
            return loss

        if len(self._stepping) == 1:
            self._resume_training()
        if len(args) > 1:
            return (args[0], recorded_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": recorded_closure}

    def after_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not self._stepping:
            return
        self._stepping.pop()
        if self.is_on:
            self._stepped.append(optimizer)
            if not self._stepping:
                self._mark_updated()

    def list_as_unchecked(self, what: str, why: str) -> None:
        self._unchecked.setdefault(what, why)

    def after_overflow(self) -> None:
        # Runs overflow in different steps, and the float64 run in none.
        self._end(
            Ending.FAILED,
            "its GradScaler skipped a step, as gradients were not finite; lower init_scale",
        )

    def before_capture(self) -> None:
        if not self._stepping:
            self._resume_training()
        if self.is_on and self._step == 1:
            self._end(Ending.FAILED, CAPTURED)
        elif self.is_on:
            self.list_as_unchecked(f"the steps after step {self._step - 1}", CAPTURED)
            self._writer.remark(went_on=True)
            self._end(Ending.LIMIT, "")

    def before_manual_update(self) -> None:
        self._resume_training()
        self._write_gradients(None)
        self._mark_updated()

    def add_named(self, name: str, tensor: torch.Tensor) -> None:
        if not isinstance(name, str) or not isinstance(tensor, torch.Tensor):
            raise Error(f"cannot add {name!r}, a {type(tensor).__name__}: give a name and a tensor")
        self.settle_start()
        self._has_work = True
        self._write("named", name, tensor)

    def close(self, failure: str | None) -> None:
        """`failure` says what went wrong with the program, if anything."""
        if not self.is_on or not self.has_begun:
            return
        if settling := self._settling:
            # No training goes on, so the evaluated weights count, unless they were swapped in.
            keeps_evaluated = settling.were_written_as_stepped and bool(settling.changed())
            if keeps_evaluated or (settling.are_replaced() and not self._replaces_weights):
                self._writer.remark(replaced=self._step - (not self._is_updated))
            if not keeps_evaluated:
                self._write_late_changes()
        is_open = self._has_work and not self._is_updated and self._step <= self._last_step
        if is_open and not failure:
            # A program without an optimizer has taken one step, up to its gradients.
            self._write_gradients(None)
            self._is_updated = self._weights_have_changed()
            if not self._is_updated:
                self._write_end_of_step()
        if self._is_updated:
            self._finish_step()
        self._settle(goes_on=False)
        self._end(Ending.FAILED if failure else Ending.FINISHED, failure or "")

    def _weights_have_changed(self) -> bool:
        """Since the last backward. A sharded program may have freed a weight's memory by now."""
        return any(
            local_part(now) and not torch.equal(now, then)
            for now, then in self._weights_at_backward
        )

    def _before_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._stepping and self._weights_have_changed():
            self._end(
                Ending.FAILED,
                "it changed its weights without a torch.optim optimizer. For an update by hand, "
                "use rankwise.record, and call the recording's step() just before it; for an "
                "ascent between two passes, as in SAM, use rankwise check",
            )
        if not self.is_on:
            return
        if self._samples and self._has_work and self._samples.differ_from(module):
            self._start_again()
        if self._models.adopt(module):
            self._write_initial_weights()
        if self._models.name_of(module) is not None:
            if not self._has_initial_buffers:
                self._has_initial_buffers = True
                self._write_buffers(self._step - 1)
            self._has_work = True
            inputs = tensors_in(args) + tensors_in(kwargs)
            # What is drawn before a pass's first module makes the batch.
            if any(tensor.grad_fn is not None for _, tensor in inputs):
                self._drew_unseen |= self.draws.since_last_module()
            for path, tensor in inputs:
                if not tensor.requires_grad:
                    self._write("input", path, tensor)
        self._calls.clear()

    def _start_again(self) -> None:
        """Drops a trial pass, after which the weights were broadcast or loaded."""
        self._writer.end(Ending.FAILED, "")
        self._opened = self._open()
        self._samples = Samples()
        self._drew_unseen = False
        self._has_initial_buffers = False
        self._buffers.forget_values()
        self._initial_weights.clear()
        self._write_initial_weights()

    def _watch(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._buffers.note_call(module)
        name = self._models.name_of(module)
        if not self._is_watching or name is None:
            return call(module, *args, **kwargs)
        with self.draws.of_module() as draws:
            output = call(module, *args, **kwargs)
        floats = [t for _, t in tensors_in(output) if t.is_floating_point() and t.dim() > 0]
        self._output_dtypes.update(tensor.dtype for tensor in floats[:1])
        values = floats[0] if floats and self._activations else None
        if not self._write("activation", name, values, call=self._calls[name], random=draws.drew):
            self._drew_unseen |= draws.drew
        self._calls[name] += 1
        return output

    def _in_backward_order(self) -> list[tuple[torch.Tensor, list[str]]]:
        found = [pair for pair in reversed(self._models.parameters()) if pair[0].grad is not None]
        if all(id(parameter) in self._first_use for parameter, _ in found):
            found.sort(key=lambda pair: -self._first_use[id(pair[0])])
        return found

    def _write_initial_weights(self) -> None:
        # A trial pass may go through one part of a model, to initialise another.
        if self._samples is not None:
            for root in self._models.roots.values():
                self._samples.take(root)
        for parameter, (name, *aliases) in self._models.parameters():
            if name not in self._initial_weights and self._write(
                "weight", name, parameter, step=0, aliases=aliases
            ):
                self._initial_weights.add(name)
                for idle_step in range(1, self._step):
                    self._write("weight", name, parameter, step=idle_step)

    def _write_gradients(self, optimizer: Optimizer | None) -> None:
        if not self.is_on:
            return
        self.settle_start()
        settings = {}
        if optimizer is not None:
            settings = settings_of(optimizer, depth=len(self._stepping) - 1)
            self._models.adopt_parameters(parameters_of(optimizer))
        self._write_initial_weights()
        if optimizer is not None and optimizer not in self._optimizers:
            held = {id(p) for other in self._optimizers for p in parameters_of(other)}
            takes_over = any(id(parameter) in held for parameter in parameters_of(optimizer))
            for step in range(self._step - 1 if takes_over else 0, self._step):
                self._write_state(optimizer, step)
            self._optimizers.append(optimizer)
        # A later optimizer of the same step speaks for its own parameters again.
        for parameter, names in self._in_backward_order():
            how = settings.get(id(parameter))
            if how or id(parameter) not in self._with_gradient:
                fields = ({"optimizer": how} if how else {}) | self._terms.fields(parameter)
                scale = loss_scale_of(optimizer) if how else 1
                if self._write("gradient", names[0], parameter.grad, scale, **fields):
                    self._with_gradient.add(id(parameter))
        self._writer.flush()

    def _write_state(self, optimizer: Optimizer, step: int) -> None:
        for parameter, names in self._models.parameters():
            for slot, value in state_of(optimizer, parameter).items():
                if self._written_state.take(f"{step} {names[0]} {slot}", value):
                    self._write("state", names[0], value, step=step, slot=slot)

    def _write_buffers(self, step: int) -> None:
        for name, tensor, fields in self._buffers.changed() if self._has_initial_buffers else ():
            self._write("buffer", name, tensor, step=step, **fields)

    def _mark_updated(self) -> None:
        self._is_updated = True
        self._settling = Settling(self._models)

    def _finish_step(self, is_before_forward: bool = False) -> None:
        if not self.is_on:
            return
        written = []
        for parameter, (name, *_) in self._models.parameters():
            if name in self._gathered_late and not is_before_forward:
                self.list_as_unchecked(
                    f"the update of {name} in step {self._step}",
                    "the next forward pass would have gathered it, and none came",
                )
            elif self._write("weight", name, parameter):
                written.append((name, parameter))
        if self._settling and is_before_forward:
            self._settling.note_written(written)
        for optimizer in self._optimizers:
            self._write_state(optimizer, self._step)
            for slot in sorted(other_slots_of(optimizer)):
                self.list_as_unchecked(f"the optimizer's {slot}", "it is not shaped as its weight")
        for root in self._models.roots.values():
            self._unchecked.update(extra_state(root))
        self._write_buffers(self._step)
        self._write_end_of_step()
        self._begin_step()

    def _write_end_of_step(self) -> None:
        self._remark(called=self._buffers.pop_called())
        self._writer.finish_step(self._step)

    def _rewrite_weights(self) -> list[str]:
        """Those that have changed since the last step was written. Returns their names."""
        changed = self._settling.changed() if self._settling and not self._is_updated else []
        return [
            name for name, new in changed if self._write("weight", name, new, step=self._step - 1)
        ]

    def _write_late_changes(self) -> None:
        """Those since the first call of a module after the last step, as in an evaluation."""
        if self._settling and not self._is_updated:
            self._rewrite_weights()
            for optimizer in self._optimizers:
                self._write_state(optimizer, self._step - 1)
            self._write_buffers(self._step - 1)

    def _resume_training(self) -> None:
        if self._is_updated:
            self._finish_step()
        else:
            self._write_late_changes()
        self._settle()

    def _settle(self, goes_on: bool = True) -> None:
        """The weights of the last finished step are final."""
        if self._settling and not self._is_updated:
            self._replaces_weights |= self._settling.are_replaced()
            self._settling = None
        if self.is_on and self._step > self._last_step:
            self._writer.remark(went_on=goes_on)
            self._end(Ending.LIMIT, "")

    def _remark(self, **fields: Any) -> None:
        deterministic = torch.are_deterministic_algorithms_enabled()
        precision = precision_of(self._output_dtypes)
        self._writer.remark(deterministic=deterministic, precision=precision, **fields)

    def _end(self, ending: Ending, reason: str) -> None:
        self._remark()
        for name in idle_optimizers(self._optimizers):
            self.list_as_unchecked(f"what an idle {name} holds", "it never stepped")
        for name in self._buffers.unnamed:
            why = "several cannot be told apart; rankwise check can"
            self.list_as_unchecked(f"untrained {name} models", why)
        for what, why in self._unchecked.items():
            self._writer.remark(unchecked=unicode(what), why=why)
        self._writer.end(ending, reason)
        self._process = self._settling = None
        self._terms.clear()
        self.settle_start()
        self._models = Models()
        self._buffers = Buffers(self._models)
        self._optimizers.clear()

    def _is_wanted(self, name: str) -> bool:
        # Wrappers put prefixes before a name, so a glob may match from any dot on.
        def matches(globs: list[str]) -> bool:
            return any(fnmatch.fnmatchcase(f".{name}", f"*.{glob}") for glob in globs)

        return (not self._only or matches(self._only)) and not matches(self._skip)

    def _write(
        self, role: str, name: str, tensor: torch.Tensor | None, scale: float = 1, /, **fields: Any
    ) -> bool:
        if not self.is_on or (role in _OF_MODULES_AND_WEIGHTS and not self._is_wanted(name)):
            return False
        local = local_part(tensor)
        if local is None:
            if role == "weight" and tensor is not None and _torch.is_wrapper(tensor):
                why = f"the values of a {type(tensor).__name__} cannot be read"
                self.list_as_unchecked(name, why)
            return False
        line = {"role": role, "step": self._step, "name": name} | fields | local.fields
        self._writer.add(line, in_host_memory(local.values if scale == 1 else local.values / scale))
        return True
