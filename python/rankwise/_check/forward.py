"""Runs a program's models and losses: feeds them, and sorts what they draw."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from rankwise import _torch
from rankwise._check.anchors import Anchors
from rankwise._check.distributions import Distribution
from rankwise._check.draws import Draws
from rankwise._check.feeding import Feeding, is_layer
from rankwise._check.follower import Follower
from rankwise._check.intake import Intake
from rankwise._check.ledger import Ledger
from rankwise._check.log import Log
from rankwise._check.loop import Loop
from rankwise._check.loss_terms import LossTerms
from rankwise._check.lots import Lots
from rankwise._check.models import Models
from rankwise._check.noise import Noise
from rankwise._check.passes import Passes
from rankwise._check.places import here
from rankwise._check.provenance import Provenance
from rankwise._check.scalars import Scalars
from rankwise._check.settings import Settings
from rankwise._check.sources import Sources
from rankwise._check.strays import Strays
from rankwise._check.taint import Taint
from rankwise._check.trails import Trails
from rankwise._program.callers import in_construction, in_shape_inference
from rankwise._program.models import has_parameters
from rankwise._program.randomness import watch_python
from rankwise._program.tensors import tensors_in


class Forward:
    def __init__(
        self, loop: Loop, settings: Settings, log: Log, models: Models, follower: Follower
    ) -> None:
        self.is_compiled = False
        self.draws_beside_passes = self._has_begun = False
        """Whether torch has drawn outside a training pass, since the first began."""
        self._loop, self._log, self._models, self._follows = loop, log, models, settings.follows
        self.taint, self.trails = taint, trails = Taint(), Trails()
        self.anchors = Anchors(settings.follows)
        self._draws = Draws(self._drew)
        self._ledger = Ledger(loop, self, trails, follower)
        self.provenance = Provenance(
            loop, self, self._draws, taint, trails, self._ledger, self.anchors
        )
        self.intake = Intake(self.provenance, self._ledger, taint, trails, lambda: loop.is_on)
        self._strays = Strays(log, self._ledger, self.trails)
        self._sources = Sources(settings, log, self._ledger, taint, self._strays)
        self._scalars = Scalars(log, trails)
        self._loss_terms = LossTerms(settings, log)
        self._lots = Lots(log, lambda length: self.passes.ordered(length))
        self.noise = Noise(settings, log, follower, self._lots)
        self.passes = Passes(settings, log, models, follower, self.noise)
        self.feeding = Feeding(self._ledger, self._sources, self.passes)
        self._thread = threading.get_ident()
        self._in_model = False
        self._has_drawn = False
        """Outside its DataLoaders; with torch, outside its models too."""

    def attach(self, stack: contextlib.ExitStack) -> None:
        self._draws.attach(stack)
        if self._follows:
            self._lots.attach(stack)
        watch_python(stack, self.drew_plain)
        self.intake.attach(stack)
        stack.enter_context(self.provenance)

    def settle_start(self) -> None:
        self.taint.digest = None
        self.trails.is_setting_up = self.anchors.is_watching = False

    def before_backward(self, losses: list[torch.Tensor], rows: int) -> None:
        self._loss_terms.before_backward(losses, rows)
        if not self._follows:
            self._strays.before_backward(rows)

    def finish_step(self) -> None:
        numbers = self._scalars, self._loss_terms, self._lots
        for part in (self._sources, *numbers, self.passes, self.noise):
            part.finish_step()
        self.feeding.is_fed = False

    def stop(self) -> None:
        self.provenance.is_paused = True
        self._draws.is_on = False

    # Random numbers

    def _drew(self, values: torch.Tensor, state: int, distribution: Distribution) -> None:
        if self._loop.is_on:
            self.taint.drew(values)
            self.intake.drew()
            is_in_pass = self._in_model and self.passes.is_drawing
            is_in_pass &= threading.get_ident() == self._thread
            self.draws_beside_passes |= self._has_begun and not is_in_pass
            self._has_drawn |= not self._in_model and not self.intake.in_loader
            if not (self.intake.in_loader or self.passes.is_drawing or _torch.in_backward()):
                self._ledger.exports.drew_in_torch()
            if threading.get_ident() == self._thread or _torch.in_backward():
                is_late = self._is_after_backward() and values.numel() > 0
                is_for_update = is_late and self._is_for_update(values)
                self.passes.drew(values, state, distribution, is_for_update)
                if (
                    is_late
                    and values.is_floating_point()
                    and not (is_for_update or _torch.in_backward())
                ):
                    self.noise.drew_after_backward(values)

    def _is_after_backward(self) -> bool:
        is_busy = self.feeding.is_fed or self._in_model or self.intake.in_loader
        return self._loop.step.backwards > 0 and self._log.is_checked and not is_busy

    def _is_for_update(self, drawn: torch.Tensor) -> bool:
        """In an optimizer, or in the shape of a weight, or of all end to end, and no batch."""
        if self._loop.is_stepping and self.provenance.is_paused:
            return True
        shapes = [held.tensor.shape for held in self._loop.held if held.tensor.requires_grad]
        flat = (sum(shape.numel() for shape in shapes),)
        fits = drawn.is_floating_point() and (drawn.shape in shapes or drawn.shape == flat)
        return fits and not self._sources.has_drawn_at(here())

    def drew_plain(self, values: Any) -> None:
        self.intake.drew()
        self.taint.drew_plain(values)
        if isinstance(values, np.ndarray) and values.size > 1:
            self.taint.drew_array(values)
            if self._loop.is_on and self._in_model:
                self.passes.drew_array()
        if not self.intake.in_loader and threading.get_ident() == self._thread:
            self._has_drawn = True
            self._ledger.exports.drew()
            self._scalars.drew(values, self._in_model or self.feeding.is_fed)

    def read_drawn(self, values: Any) -> None:
        self._ledger.exports.drew()
        self._scalars.drew(values, is_in_pass=False)

    def drew_data(self, site: str, distribution: str) -> None:
        if self._follows:
            self._log.fact("drawn", site=site, distribution=distribution)

    def followed_draw(self, values: torch.Tensor, distribution: str) -> None:
        self._lots.followed(values, distribution)

    # Models and losses

    def call_module(self, call: Callable[..., Any], module: nn.Module, /, *a: Any, **k: Any) -> Any:
        if not self._loop.is_on or self.intake.in_loader:
            return call(module, *a, **k)
        if self._in_model or _torch.in_backward():
            self.is_compiled |= _torch.is_compiled(module)
            return self.passes.call(call, module, a, k)
        if threading.get_ident() != self._thread or _only_dispatches(module):
            return call(module, *a, **k)
        if not has_parameters(module) or in_construction() or _has_no_values((a, k)):
            return call(module, *a, **k)
        self.is_compiled |= _torch.is_compiled(module)
        return self._call_model(lambda *a, **k: self.passes.call(call, module, a, k), module, a, k)

    def call_compiled(self, function: Callable[..., Any], /, *a: Any, **k: Any) -> Any:
        """The modules that a compiled function calls are not seen, so it stands for a model."""
        is_busy = (
            self._in_model
            or self.intake.in_loader
            or self._loop.is_stepping
            or _torch.in_backward()
        )
        self.is_compiled |= not self._loop.is_stepping and not self.intake.in_loader
        if is_busy or not self._loop.is_on or not torch.is_grad_enabled():
            with self.intake.outside_provenance():
                return function(*a, **k)
        return self._call_model(function, None, a, k)

    def _call_model(
        self, forward: Callable[..., Any], module: nn.Module | None, args: Any, kwargs: Any
    ) -> Any:
        is_training = torch.is_grad_enabled() and not in_shape_inference()
        with _torch.unobserved(), _torch.untransformed():
            if is_training or module is None:
                self._loop.before_forward(module)
            else:
                self._loop.before_evaluation(module)
            if is_training and self._loop.is_on:
                self._loop.step.has_pass = self._has_begun = True
                if module is not None and module not in self._loop.step.trained_models:
                    self._loop.step.trained_models.append(module)
                model = forward if module is None else module
                args, kwargs = self.feeding.to_model(model, (args, kwargs))
                self._scalars.used(args, kwargs)
                if self._has_drawn:
                    self.passes.doubt_plain_rows((args, kwargs))
                if self._has_drawn and self._follows and module is not None:
                    self.feeding.doubt_attributes(module)
            inputs = [tensor for _, tensor in tensors_in((args, kwargs))]
            self._loop.sample_weights(module)
        draws, collectives = self._draws.count, _torch.collectives_issued()
        try:
            with self._in_a_model(is_training and self._loop.is_on):
                output = forward(*args, **kwargs)
        finally:
            self._loop.after_gathering(has_run=True)
        with _torch.unobserved(), _torch.untransformed():
            has_drawn = self._draws.count != draws
            has_communicated = _torch.collectives_issued() != collectives
            if has_communicated and not self._only_gathers(has_drawn):
                self._log.fact("communicates")
                # `replicate` broadcasts the weights in the first forward pass.
                self._loop.begin_again_if_replaced(module)
            self._loop.sample_weights(module)
            drawn_from = self._draws.since(draws) if has_drawn and not is_training else None
            if (
                drawn_from is not None
                and module is not None
                and (part := self._models.part(module))
            ):
                self._log.fact("sampled", model=part.model)
            return self._ledger.computed(output, inputs, drawn_from)

    def _only_gathers(self, has_drawn: bool) -> bool:
        """Whether a pass may communicate for its sharded weights alone.

        A mesh's other dimension may split the work, which outputs show only without dropout.
        """
        sharded = [held.tensor for held in self._loop.held if held.is_fsdp]
        meshes = (weight.device_mesh for weight in sharded if _torch.is_dtensor(weight))  # type: ignore[attr-defined]
        return bool(sharded) and not (has_drawn and any(mesh.ndim > 1 for mesh in meshes))

    def differentiate(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs an operation outside the models, on what needs a gradient: as a rule, the loss."""
        with _torch.unobserved(), _torch.untransformed():
            if self.feeding.has_data((args, kwargs)) and not in_shape_inference():
                is_due = self._loop.step.is_updated or not self.feeding.is_fed
                if is_due and is_layer(func, (args, kwargs)) and not in_construction():
                    self._loop.before_forward(None)
                    self._loop.after_gathering(has_run=False)
                    self._loop.step.has_pass = self._has_begun = True
                    args, kwargs = self.feeding.to_model(func, (args, kwargs))
                else:
                    args, kwargs = self.feeding.to_loss((args, kwargs))
            self._scalars.used(args, kwargs)
            if self._has_drawn and getattr(func, "__name__", "") in ("__getitem__", "__setitem__"):
                self.passes.doubt_plain_rows(args[1])
        with self.passes.running():
            result = func(*args, **kwargs)
        with _torch.unobserved():
            self._loss_terms.computed(result, args)
        return result

    def differentiates_twice(self) -> None:
        text = (
            f"the program takes a step of its own at {here().where}, as MAML does, and the ranks' "
            "rows were joined for it. Give the reference the global batch size"
        )
        self._log.fact("doubt", text=text, is_of_data=True)

    @contextlib.contextmanager
    def _in_a_model(self, is_training: bool) -> Iterator[None]:
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                self.note_dtype(torch.get_autocast_dtype(device))
        drawing = self.passes.running() if is_training else contextlib.nullcontext()
        self._in_model = True
        try:
            with self.provenance.paused(), drawing:
                yield
        finally:
            self._in_model = False

    def note_dtype(self, dtype: torch.dtype) -> None:
        self.passes.dtypes.add(dtype)


def _has_no_values(arguments: Any) -> bool:
    """As in a pass that only counts operations."""
    with _torch.unobserved():
        return any(tensor.is_meta for _, tensor in tensors_in(arguments))


def _only_dispatches(module: nn.Module) -> bool:
    """DDP, and the call by which Lightning has it run a `training_step`."""
    is_redirected = "forward" in vars(module) and hasattr(module, "training_step")
    return is_redirected or isinstance(module, nn.parallel.DistributedDataParallel)
