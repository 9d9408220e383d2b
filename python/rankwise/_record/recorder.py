"""Turns the events of a training loop into the steps of a recording."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from rankwise import _torch
from rankwise._core import Ending, Error
from rankwise._program.callers import in_construction, in_dummy_step, in_shape_inference
from rankwise._program.graph import graph_behind
from rankwise._program.hooks import CAPTURED, Observer
from rankwise._program.models import Samples, has_parameters
from rankwise._program.optimizers import parameters_of, settings_of
from rankwise._program.tensors import local_part, tensors_in
from rankwise._record.draws import Draws
from rankwise._record.gradients import Gradients
from rankwise._record.kinks import Kinks
from rankwise._record.output import Output
from rankwise._record.precision import precision_of
from rankwise._record.settling import Settling
from rankwise._record.state import State


class Recorder(Observer):
    """Turns the hooks' events into steps.

    A step ends not when its optimizer returns, but when the next begins. Only then have all its
    optimizers stepped, and have the ranks exchanged the weights that each of them updated.
    """

    current: "Recorder | None" = None

    def __init__(self, output: Output, steps: int, activations: bool) -> None:
        self._output = output
        self._last_step = steps
        self._activations = activations
        self._state = State(output)
        self._samples: Samples | None = Samples()
        self._settling: Settling | None = None
        self._gathered_late: set[str] = set()
        self._replaces_weights = self._touches_weights = False
        """Whether it does so as part of training, as from master weights."""
        self._stepping: list[Optimizer] = []
        self._thread = threading.get_ident()
        self._in_forward = False
        self._is_watching = False
        self.draws, self.kinks = Draws(), Kinks(lambda: self._in_forward)
        self._calls: Counter[str] = Counter()
        self._output_dtypes: Counter[torch.dtype] = Counter()
        self._begin_step()

    def _begin_step(self) -> None:
        self._gradients = Gradients(self._output, self._state.models)
        self._stepped: list[Optimizer] = []
        self._is_updated = False
        self._is_solitary = False
        self._has_work = False
        self._drew_unseen = False
        self._collectives = _torch.collectives_issued()
        """How many came before the step's first pass or, until there is one, before the step."""
        self.kinks.begin_step()
        self._weights_at_backward: list[tuple[torch.Tensor, torch.Tensor]] = []

    @property
    def is_on(self) -> bool:
        return self._output.is_on

    @property
    def _step(self) -> int:
        return self._output.step

    def call_module(self, call: Callable[..., Any], module: nn.Module, /, *a: Any, **k: Any) -> Any:
        if not self.is_on or _torch.in_backward() or threading.get_ident() != self._thread:
            return call(module, *a, **k)
        if self._in_forward:
            return self._watch(call, module, a, k)
        has_gradients = torch.is_grad_enabled() and not (in_shape_inference() or in_construction())
        trains = has_gradients and any(weight.requires_grad for weight in module.parameters())
        # A program may test the weights that it has loaded, and forget no_grad.
        if trains and not module.training and self._settling and self._settling.are_replaced():
            trains = self._replaces_weights
        # A metric that one rank logs may come between two optimizers of a step.
        is_of_a_pass = has_gradients or has_parameters(module)
        is_first_since_step = is_of_a_pass and not self._stepping and self._is_updated
        if is_first_since_step:
            self._finish_step(is_before_forward=True)
        elif trains:
            self._write_late_changes()
        self._is_watching = has_gradients and self._step <= self._last_step
        if self._is_watching:
            if not self._has_work:
                self._collectives = _torch.collectives_issued()
            self._before_forward(module, a, k)
        self._in_forward = True
        self.draws.is_in_loop = self.draws.is_in_loop or not in_construction()
        if self._step <= self._last_step:
            self.kinks.before_call(has_gradients)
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

    def settle_start(self) -> None:
        self._samples = None

    def before_backward(self, roots: Any) -> None:
        self.kinks.end_pass()
        if not self._stepping:
            self._resume_training()
        drawn = self.draws.pop_of_loss()
        if not self.is_on or in_shape_inference():
            return
        self.settle_start()
        self._has_work = True
        for _, root in tensors_in(roots):
            if root.numel() == 1:
                graph = graph_behind(root)
                self._gradients.watch(graph)
                kinks = sorted(graph.kinks | self.kinks.found())
                fields = {"kinks": kinks, "random": self._drew_unseen, "drawn": drawn}
                if names := self._state.models.bypassed_by(graph):
                    fields["bypassed"] = names
                self._output.write("loss", "loss", root, **fields)
        self._output.writer.flush()
        trained = [p for p, _ in self._state.models.parameters() if p.requires_grad]
        parts = [local.values for p in trained[-2:] if (local := local_part(p))]
        self._weights_at_backward = [(part, part.clone()) for part in parts]

    def before_clipping(
        self, parameters: list[torch.Tensor], norm: torch.Tensor | None = None, limit: float = 0
    ) -> None:
        if not self.is_on:
            return
        self._gradients.write_unclipped(parameters)
        self._output.write("grad_norm", "grad_norm", norm, limit=limit)

    def before_optimizer(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        is_still = all(group.get("lr") == 0 for group in optimizer.param_groups)
        if is_still and (not self._has_work or in_dummy_step()):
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
            if not self._stepped and _torch.collectives_issued() == self._collectives:
                self._is_solitary = True
            self._stepped.append(optimizer)
            if not self._stepping:
                self._mark_updated()

    def list_as_unchecked(self, what: str, why: str) -> None:
        self._output.list_as_unchecked(what, why)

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
            self._output.writer.remark(went_on=True)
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
        self._output.write("named", name, tensor)

    def close(self, failure: str | None) -> None:
        """`failure` says what went wrong with the program, if anything."""
        if not self.is_on or not self._output.has_begun:
            return
        if settling := self._settling:
            # No training goes on, so the evaluated weights count, unless they were swapped in.
            keeps_evaluated = settling.were_written_as_stepped and bool(settling.changed())
            last = self._step - (not self._is_updated)
            if keeps_evaluated or (settling.are_replaced() and not self._replaces_weights):
                self._output.writer.remark(replaced=last)
            elif last > 1 and settling.are_touched() and not self._touches_weights:
                self._output.writer.remark(replaced=last, in_part=True)
            if not keeps_evaluated:
                self._write_late_changes()
        is_open = self._has_work and not self._is_updated and self._step <= self._last_step
        if is_open and not failure:
            # A program without an optimizer has taken one step, up to its gradients.
            self._write_gradients(None)
            self._is_updated = self._weights_have_changed()
            if not self._is_updated:
                self._gradients.list_strays()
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
        if self._state.models.adopt(module):
            self._write_initial_weights()
        if self._state.models.name_of(module) is not None:
            self._state.write_initial_buffers()
            self._has_work = True
            inputs = tensors_in(args) + tensors_in(kwargs)
            # What is drawn before a pass's first module makes the batch.
            if any(tensor.grad_fn is not None for _, tensor in inputs):
                self._drew_unseen |= self.draws.since_last_module()
            for path, tensor in inputs:
                if not tensor.requires_grad:
                    self._output.write("input", path, tensor)
        self._calls.clear()

    def _start_again(self) -> None:
        """Drops a trial pass, after which the weights were broadcast or loaded."""
        self._output.start_again()
        self._state.forget_start()
        self._samples = Samples()
        self._drew_unseen = False
        self._write_initial_weights()

    def _watch(self, call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        self._state.buffers.note_call(module)
        name = self._state.models.name_of(module)
        if not self._is_watching or name is None:
            return call(module, *args, **kwargs)
        with self.draws.of_module() as draws:
            output = call(module, *args, **kwargs)
        floats = [t for _, t in tensors_in(output) if t.is_floating_point() and t.dim() > 0]
        self._output_dtypes.update(tensor.dtype for tensor in floats[:1])
        values = floats[0] if floats and self._activations else None
        fields = {"call": self._calls[name], "random": draws.drew, "in_eval": not module.training}
        if self._output.write("activation", name, values, **fields):
            self.kinks.recorded(floats[0])
        else:
            self._drew_unseen |= draws.drew
        self._calls[name] += 1
        return output

    def _write_initial_weights(self) -> None:
        # A trial pass may go through one part of a model, to initialise another.
        if self._samples is not None:
            for root in self._state.models.roots.values():
                self._samples.take(root)
        self._state.write_initial_weights()

    def _write_gradients(self, optimizer: Optimizer | None) -> None:
        if not self.is_on:
            return
        self.settle_start()
        settings = {}
        if optimizer is not None:
            settings = settings_of(optimizer, depth=len(self._stepping) - 1)
            self._state.models.adopt_parameters(parameters_of(optimizer))
        self._write_initial_weights()
        if optimizer is not None:
            self._state.adopt(optimizer)
        self._gradients.write(optimizer, settings)
        self._output.writer.flush()

    def _mark_updated(self) -> None:
        self._is_updated = True
        self._settling = Settling(self._state.models)

    def _finish_step(self, is_before_forward: bool = False) -> None:
        if not self.is_on:
            return
        written = []
        drawn = self.draws.of_update(weight for weight, _ in self._state.models.parameters())
        noise = {"drawn": drawn} if drawn else {}
        for parameter, (name, *_) in self._state.models.parameters():
            if name in self._gathered_late and not is_before_forward:
                self.list_as_unchecked(
                    f"the update of {name} in step {self._step}",
                    "the next forward pass gathers or changes it, and none came",
                )
            elif self._output.write("weight", name, parameter, **noise):
                written.append((name, parameter))
        if self._settling and is_before_forward:
            self._settling.note_written(written)
        self._state.write_slots_and_buffers(self._step)
        self._state.list_unreadable()
        self._gradients.list_strays()
        self._write_end_of_step()
        self._gradients.unwatch()
        self._output.step += 1
        self._begin_step()

    def _write_end_of_step(self) -> None:
        self._remark(called=self._state.buffers.pop_called(), solitary=self._is_solitary)
        self._output.writer.finish_step(self._step)

    def _rewrite_weights(self) -> list[str]:
        """Those that have changed since the last step was written. Returns their names."""
        changed = self._settling.changed() if self._settling and not self._is_updated else []
        return [
            name
            for name, new in changed
            if self._output.write("weight", name, new, step=self._step - 1)
        ]

    def _write_late_changes(self) -> None:
        """Those since the first call of a module after the last step, as in an evaluation."""
        if self._settling and not self._is_updated:
            self._rewrite_weights()
            self._state.write_slots_and_buffers(self._step - 1)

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
            self._touches_weights |= self._settling.are_touched()
            self._settling = None
        if self.is_on and self._step > self._last_step:
            self._output.writer.remark(went_on=goes_on)
            self._end(Ending.LIMIT, "")

    def _remark(self, **fields: Any) -> None:
        deterministic = torch.are_deterministic_algorithms_enabled()
        precision = precision_of(self._output_dtypes)
        self._output.writer.remark(deterministic=deterministic, precision=precision, **fields)

    def _end(self, ending: Ending, reason: str) -> None:
        self._remark()
        self._state.list_unseen()
        self._output.end(ending, reason)
        self.kinks.end_pass()
        # The program runs on, and may need the memory of its models.
        self._gradients.unwatch()
        self._settling = self._samples = None
        self._state = State(self._output)
        self._gradients = Gradients(self._output, self._state.models)
