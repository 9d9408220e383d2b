"""Cuts a training program into steps."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import get_worker_info

from rankwise import _torch
from rankwise._check import lengths
from rankwise._check.distributions import Distribution
from rankwise._check.draws import Draws
from rankwise._check.feeding import Feeding, is_layer
from rankwise._check.follower import Follower
from rankwise._check.held import Held
from rankwise._check.intake import Intake
from rankwise._check.launch import Launch
from rankwise._check.log import Log
from rankwise._check.lots import Lots
from rankwise._check.models import Models
from rankwise._check.noise import Noise
from rankwise._check.passes import Passes
from rankwise._check.places import here
from rankwise._check.provenance import Provenance
from rankwise._check.scalars import Scalars
from rankwise._check.seek import Seek
from rankwise._check.settings import Settings
from rankwise._check.sources import Sources
from rankwise._check.state import State
from rankwise._check.taint import Taint, storage_of
from rankwise._check.updates import Updates
from rankwise._program.callers import in_construction, in_shape_inference
from rankwise._program.hooks import CAPTURED, Observer
from rankwise._program.models import AsUpdated, Samples, has_parameters
from rankwise._program.randomness import watch_python
from rankwise._program.tensors import tensors_in
from rankwise._rank import rank_and_world


class Run(Observer):
    """One rank of one run.

    A step ends not when its optimizer returns, but when the next begins. Only then have all its
    optimizers stepped, and have the ranks exchanged the weights that each of them updated.
    """

    def __init__(self, settings: Settings, launch: Launch, stack: contextlib.ExitStack) -> None:
        self.has_trained = False
        self.is_compiled = False
        self.when_over: Callable[[], object] = lambda: None
        self._settings, self._launch = settings, launch
        self._log = log = Log(settings)
        self._models = models = Models(stack)
        self._taint, follower = Taint(), Follower(settings)
        self._draws = Draws(self._drew)
        self._provenance = Provenance(self, self._draws, self._taint, follower)
        self._intake = Intake(self._provenance, self._taint, lambda: self.is_on)
        self._sources = Sources(settings, log, self._provenance, self._taint)
        self._state = State(settings, log, models, self._taint, follower)
        self._scalars = Scalars(log, self._taint)
        self._lots = Lots(log)
        self._noise = Noise(settings, log, follower, self._lots)
        self._passes = Passes(settings, log, models, follower, self._noise)
        self._updates = Updates(settings, log, models, follower)
        self._feeding = Feeding(self._provenance, self._sources, self._passes)
        self._seek = Seek(settings, models) if settings.role == "seek" else None
        self._lengths = lengths.attach(stack, settings.lengths)
        self._thread = threading.get_ident()
        self._process: int | None = None
        self._is_over = False
        self._place = (0, 1)
        self._samples: Samples | None = Samples()
        self._at_first_backward = Samples()
        self._in_model = False
        self._has_drawn = False
        """Outside its DataLoaders; with torch, outside its models too."""
        self._stepping: list[tuple[Optimizer, int, bool]] = []
        """Each with the count of collectives, and whether provenance was paused, before it."""
        self._held: list[Held] = []
        self._state_by_id: dict[int, torch.Tensor] = {}
        self._awaits_gathering = False
        self._backwards = 0
        self._begin_step()

    def _begin_step(self) -> None:
        self._stepped: list[Optimizer] = []
        """Kept alive for their state, should the step end with the program."""
        self._has_pass = self._is_updated = self._feeding.is_fed = False
        self._earlier_backwards, self._backwards = self._backwards, 0
        self._collectives = _torch.collectives_issued()
        self._trained_memory: weakref.WeakSet[Any] = weakref.WeakSet()
        self._trained_models: list[nn.Module] = []
        self._as_updated = AsUpdated()

    def attach(self, stack: contextlib.ExitStack) -> None:
        self._draws.attach(stack)
        if self._settings.follows:
            self._lots.attach(stack)
        watch_python(stack, self.drew_plain)
        self._intake.attach(stack)
        stack.enter_context(self._provenance)

    @property
    def is_on(self) -> bool:
        # A child that is forked in mid-run, such as a data loader, inherits the hooks.
        is_own = self._process in (None, os.getpid()) and get_worker_info() is None
        return is_own and not self._is_over

    # Random numbers

    def _drew(self, values: torch.Tensor, state: int, distribution: Distribution) -> None:
        if self.is_on:
            self._taint.drew(values)
            self._has_drawn |= not self._in_model and not self._intake.in_loader
            if threading.get_ident() == self._thread or _torch.in_backward():
                self._passes.drew(values, state, distribution, self._is_for_update(values))

    def _is_for_update(self, drawn: torch.Tensor) -> bool:
        """In an optimizer, or after backward in the shape of a weight, or of all end to end."""
        is_busy = self._feeding.is_fed or self._in_model or self._intake.in_loader
        if is_busy or not self._backwards or not self._log.is_checked or not drawn.numel():
            return False
        if self._stepping and self._provenance.is_paused:
            return True
        shapes = [held.tensor.shape for held in self._held if held.tensor.requires_grad]
        flat = (sum(shape.numel() for shape in shapes),)
        return drawn.is_floating_point() and (drawn.shape in shapes or drawn.shape == flat)

    def drew_plain(self, values: Any) -> None:
        if isinstance(values, np.ndarray) and values.size > 1:
            self._taint.drew_array(values)
            if self.is_on and self._in_model:
                self._passes.drew_array()
        if not self._intake.in_loader and threading.get_ident() == self._thread:
            self._has_drawn = True
            self._scalars.drew(values, self._in_model or self._feeding.is_fed)

    def read_drawn(self, values: Any) -> None:
        self._scalars.drew(values, is_in_pass=False)

    def followed_draw(self, values: torch.Tensor, distribution: str) -> None:
        self._lots.followed(values, distribution)

    def differentiates_twice(self) -> None:
        text = (
            f"the program takes a step of its own at {here().where}, as MAML does, and the ranks' "
            "rows were joined for it. Give the reference the global batch size"
        )
        self._log.fact("doubt", text=text, is_of_data=True)

    def is_state(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._state_by_id

    # Forward

    def call_module(self, call: Callable[..., Any], module: nn.Module, /, *a: Any, **k: Any) -> Any:
        if not self.is_on or self._intake.in_loader:
            return call(module, *a, **k)
        if self._in_model or _torch.in_backward():
            self.is_compiled |= _torch.is_compiled(module)
            return self._passes.call(call, module, a, k)
        if threading.get_ident() != self._thread or _only_dispatches(module):
            return call(module, *a, **k)
        if not has_parameters(module) or in_construction():
            return call(module, *a, **k)
        self.is_compiled |= _torch.is_compiled(module)
        return self._call_model(lambda *a, **k: self._passes.call(call, module, a, k), module, a, k)

    def call_compiled(self, function: Callable[..., Any], /, *a: Any, **k: Any) -> Any:
        """The modules that a compiled function calls are not seen, so it stands for a model."""
        is_busy = (
            self._in_model or self._intake.in_loader or bool(self._stepping) or _torch.in_backward()
        )
        self.is_compiled |= not self._stepping and not self._intake.in_loader
        if is_busy or not self.is_on or not torch.is_grad_enabled():
            with self._intake.outside_provenance():
                return function(*a, **k)
        return self._call_model(function, None, a, k)

    def _call_model(
        self, forward: Callable[..., Any], module: nn.Module | None, args: Any, kwargs: Any
    ) -> Any:
        is_training = torch.is_grad_enabled() and not in_shape_inference()
        with _torch.unobserved(), _torch.untransformed():
            if is_training or module is None or not self._only_evaluates(module):
                self._before_forward(module)
            if is_training and self.is_on:
                self._has_pass = True
                if module is not None and module not in self._trained_models:
                    self._trained_models.append(module)
                model = forward if module is None else module
                args, kwargs = self._feeding.to_model(model, (args, kwargs))
                self._scalars.used(args, kwargs)
                if self._has_drawn:
                    self._passes.doubt_plain_rows((args, kwargs))
                if self._has_drawn and self._settings.follows and module is not None:
                    self._feeding.doubt_attributes(module)
            inputs = [tensor for _, tensor in tensors_in((args, kwargs))]
            if self._samples and module is not None:
                self._samples.take(module)
        draws, collectives = self._draws.count, _torch.collectives_issued()
        try:
            with self._in_a_model(is_training and self.is_on):
                output = forward(*args, **kwargs)
        finally:
            self._after_gathering(has_run=True)
        with _torch.unobserved(), _torch.untransformed():
            has_drawn = self._draws.count != draws
            has_communicated = _torch.collectives_issued() != collectives
            if has_communicated and not self._only_gathers(has_drawn):
                self._log.fact("communicates")
                # `replicate` broadcasts the weights in the first forward pass.
                if self._log.is_checked and self._has_new_weights(module):
                    self._state.begin()
            if self._samples and module is not None:
                self._samples.take(module)
            drawn_from = self._draws.since(draws) if has_drawn and not is_training else None
            if (
                drawn_from is not None
                and module is not None
                and (part := self._models.part(module))
            ):
                self._log.fact("sampled", model=part.model)
            return self._provenance.computed(output, inputs, drawn_from)

    def _only_evaluates(self, module: nn.Module) -> bool:
        """Whether a pass without gradients leaves the step open, as one rank alone may make it.

        The module may have an average's weights for now, or have merged its adapters.
        """
        if self._as_updated.is_merged(module):
            self._log.fact("merged")
        is_trained = any(module in model.modules() for model in self._trained_models)
        keeps_buffers = not module.training or next(module.buffers(), None) is None
        return self._as_updated.is_replaced(module) or (is_trained and keeps_buffers)

    def _only_gathers(self, has_drawn: bool) -> bool:
        """Whether a pass may communicate for its sharded weights alone.

        A mesh's other dimension may split the work, which outputs show only without dropout.
        """
        sharded = [held.tensor for held in self._held if held.is_fsdp]
        meshes = (weight.device_mesh for weight in sharded if _torch.is_dtensor(weight))  # type: ignore[attr-defined]
        return bool(sharded) and not (has_drawn and any(mesh.ndim > 1 for mesh in meshes))

    def differentiate(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs an operation outside the models, on what needs a gradient: as a rule, the loss."""
        with _torch.unobserved(), _torch.untransformed():
            if self._feeding.has_data((args, kwargs)) and not in_shape_inference():
                is_due = self._is_updated or not self._feeding.is_fed
                if is_due and is_layer(func, (args, kwargs)) and not in_construction():
                    self._before_forward(None)
                    self._after_gathering(has_run=False)
                    self._has_pass = True
                    args, kwargs = self._feeding.to_model(func, (args, kwargs))
                else:
                    args, kwargs = self._feeding.to_loss((args, kwargs))
            self._scalars.used(args, kwargs)
            if self._has_drawn and getattr(func, "__name__", "") in ("__getitem__", "__setitem__"):
                self._passes.doubt_plain_rows(args[1])
        with self._passes.running():
            return func(*args, **kwargs)

    @contextlib.contextmanager
    def _in_a_model(self, is_training: bool) -> Iterator[None]:
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                self.note_dtype(torch.get_autocast_dtype(device))
        drawing = self._passes.running() if is_training else contextlib.nullcontext()
        self._in_model = True
        try:
            with self._provenance.paused(), drawing:
                yield
        finally:
            self._in_model = False

    def note_dtype(self, dtype: torch.dtype) -> None:
        self._passes.dtypes.add(dtype)

    def _before_forward(self, module: nn.Module | None) -> None:
        step = self._log.step
        if not self._stepping:
            self._finish_if_updated(is_before_forward=True)
        is_first, self._process = self._process is None, os.getpid()
        is_new = is_first or (module is not None and not self._models.knows(module))
        if is_new:
            self._models.discover(module)
        # A step may have assigned new buffers.
        if is_new or (self._log.step != step and self._log.is_checked):
            self._held = self._models.held()
            self._state_by_id = {id(t): t for h in self._held for t in (h.tensor, h.parameter)}
        if is_first and self._settings.role == "candidate":
            self._state.require_room()
        # After a trial pass, a program may still load or broadcast its weights.
        is_setting_up = self._samples is not None and self._log.is_checked
        if is_setting_up and (is_new or self._state.has_lazy or self._has_new_weights(module)):
            self._state.begin()
            # A trial pass may go through one part of a model, to initialise another.
            assert self._samples is not None
            for root in self._models.roots():
                self._samples.take(root)

    def _has_new_weights(self, module: nn.Module | None) -> bool:
        return module is not None and bool(self._samples and self._samples.differ_from(module))

    # Backward and update

    def before_backward(self, roots: Any) -> None:
        if not self.is_on or in_shape_inference():
            return
        with _torch.unobserved():
            if self._process is None:
                self._before_forward(None)
            elif not self._stepping:
                self._finish_if_updated()
            self.settle_start()
            self._feeding.is_fed = False
            if not self._backwards:
                for model in () if self.has_trained else self._trained_models:
                    self._at_first_backward.take(model)
                trained = (h.tensor for h in self._models.held() if h.tensor.requires_grad)
                self._trained_memory |= (s for s in map(storage_of, trained) if s is not None)
            if self._log.is_checked:
                losses = [root for _, root in tensors_in(roots)]
                rows = self._passes.current.rows if self._passes.current else 0
                self._updates.before_backward(losses, rows, self._backwards)
            self._backwards += 1

    def settle_start(self) -> None:
        if self._process is not None:
            self._samples = self._taint.digest = None
            self._place = rank_and_world() or (0, 1)

    def before_write(self, tensor: torch.Tensor) -> None:
        if not self._backwards or not self.is_on:
            return
        if (storage := storage_of(tensor)) is None or storage not in self._trained_memory:
            return
        if not self._is_updated:
            self._take_gradients(None)
            self._updates.begin_by_hand()
            self._is_updated = self.has_trained = True
        self._updates.before_write(storage)

    def before_clipping(
        self, parameters: list[torch.Tensor], norm: torch.Tensor | None = None, limit: float = 0
    ) -> None:
        if self.is_on and self._log.is_checked and norm is not None:
            with _torch.unobserved():
                self._updates.before_clipping(parameters, norm, limit)

    def after_clipping(self) -> None:
        with _torch.unobserved():
            self._updates.after_clipping()

    def before_optimizer(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        is_outermost, was_paused = not self._stepping, self._provenance.is_paused
        if is_outermost and callable(closure):
            self._finish_if_updated()
        self._stepping.append((optimizer, _torch.collectives_issued(), was_paused))
        self._provenance.is_paused = True
        if not callable(closure):
            self._take_gradients(optimizer)
            return None

        def observed_closure() -> Any:
            self._provenance.is_paused = was_paused
            loss = closure()
            self._provenance.is_paused = True
            self._stepping[-1] = (
                self._stepping[-1][0],
                _torch.collectives_issued(),
                *self._stepping[-1][2:],
            )
            self._take_gradients(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], observed_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": observed_closure}

    def after_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        _, collectives, self._provenance.is_paused = self._stepping.pop()
        # Without a pass it is a dummy step, such as get_state_dict takes to create the state.
        if self.is_on and (self._has_pass or self._backwards):
            self._updates.after_update(optimizer, _torch.collectives_issued() != collectives)
            self._stepped.append(optimizer)
            with _torch.unobserved():
                for model in self._trained_models if self._log.is_checked else ():
                    self._as_updated.take(model)
            self._is_updated = self._is_updated or not self._stepping
            self.has_trained = True

    def before_unscaling(self, loss_scale: float) -> None:
        self._log.fact("loss_scale", scale=loss_scale)

    def list_as_unchecked(self, what: str, why: str) -> None:
        self._log.fact("unchecked", what=what, why=why)

    def after_overflow(self) -> None:
        self._log.fact("overflow")
        self._is_updated = True

    def before_capture(self) -> None:
        if not self._stepping:
            self._finish_if_updated()
        if self.is_on:
            last = self._log.step - 1
            if last < self._settings.first_step:
                self._settings.refuse(CAPTURED)
            self._log.drop_step()
            self.list_as_unchecked(f"the steps after step {last}", CAPTURED)
            self._is_over = self._awaits_gathering = True
            self._after_gathering(has_run=False)

    def _take_gradients(self, optimizer: Optimizer | None) -> None:
        if self.is_on and (self._has_pass or self._backwards):
            self.settle_start()
            if self._log.is_checked:
                self._noise.before_update()
                with _torch.unobserved():
                    self._updates.before_update(optimizer)

    def close(self) -> None:
        if not self.is_on or self._process is None:
            return
        # A rank whose weights have changed all the same gets them from one that steps.
        is_updated_by_others = self._backwards > 1 and any(
            map(self._at_first_backward.differ_from, self._trained_models)
        )
        if self._backwards and not self.has_trained and not is_updated_by_others:
            # A program without an update has taken one step, up to its gradients.
            self._take_gradients(None)
            self._is_updated = True
        if not self._is_updated and 0 < self._earlier_backwards <= self._backwards:
            self._log.abandon_step()
        self._finish_if_updated(goes_on=False)
        self._is_over = True

    def _finish_if_updated(self, goes_on: bool = True, is_before_forward: bool = False) -> None:
        if not self.is_on or not self._is_updated:
            return
        log, settings = self._log, self._settings
        with _torch.unobserved(), torch.inference_mode(False):
            self._sources.finish_step()
            if log.is_checked:
                self._models.discover(None)
                self._updates.drop_unused()
                self._state.finish_step(self._passes.used(), set(self._updates.lines))
                if any(map(self._as_updated.is_replaced, self._trained_models)):
                    log.fact("replaced", is_at_exit=not goes_on)
                log.fact("lengths", by_line=self._lengths)
                is_isolated = _torch.collectives_issued() == self._collectives
                epochs = self._intake.epochs
                log.fact("step", goes_on=goes_on, is_isolated=is_isolated, epochs=epochs)
            self._scalars.finish_step()
            self._lots.finish_step()
            self._passes.finish_step()
            self._noise.finish_step()
            self._updates.finish_step()
            self._models.clipping.finish_step()
            if self._place[0] == 0 and self._seek is not None:
                self._seek.after_step(log.step)
            if self._place[0] == 0 and settings.launch_file and log.step == settings.first_step:
                self._launch.write(settings.launch_file, self._place[1])
            self._is_over = log.is_checked and log.step == settings.last_step
            log.finish_step(*self._place, self.is_compiled)
            if log.is_checked and log.step == settings.first_step:
                self._models.discover(None)
                self._state.begin()
        self._provenance.is_paused |= self._is_over
        self._begin_step()
        self._awaits_gathering = True
        if not is_before_forward or settings.role != "candidate":
            self._after_gathering(has_run=False)

    def _after_gathering(self, has_run: bool) -> None:
        """A program may leave it to the next forward pass to gather the weights that it updated."""
        if not self._awaits_gathering:
            return
        self._awaits_gathering = False
        if has_run and self._log.is_checked:
            with _torch.unobserved():
                self._state.log_gathered(self._log.step - 1)
        if self._is_over:
            self._provenance.is_paused = True
            self._draws.is_on = False
            self._log.close(*self._place)
            self.when_over()


def _only_dispatches(module: nn.Module) -> bool:
    """DDP, and the call by which Lightning has it run a `training_step`."""
    is_redirected = "forward" in vars(module) and hasattr(module, "training_step")
    return is_redirected or isinstance(module, nn.parallel.DistributedDataParallel)
