"""Cuts a training program into steps."""

import contextlib
import itertools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import get_worker_info

from rankwise import _torch
from rankwise._check import lengths
from rankwise._check.follower import Follower
from rankwise._check.forward import Forward
from rankwise._check.held import Held
from rankwise._check.launch import Launch
from rankwise._check.log import Log
from rankwise._check.loop import Step
from rankwise._check.models import Models
from rankwise._check.places import here
from rankwise._check.seek import Seek
from rankwise._check.settings import Settings
from rankwise._check.state import State
from rankwise._check.updates import Updates
from rankwise._program.callers import in_dummy_step, in_shape_inference
from rankwise._program.hooks import CAPTURED, Observer
from rankwise._program.models import Samples
from rankwise._program.optimizers import parameters_of
from rankwise._program.storages import storage_of
from rankwise._program.tensors import tensors_in
from rankwise._rank import rank_and_world

_EVALUATES_AGAIN = (
    "the optimizer calls its closure again, and magnifies the rounding of those passes, which are "
    "not followed. Let it evaluate once a step, as LBFGS does with max_iter=1 and no line search"
)


class Run(Observer):
    """One rank of one run.

    A step ends not when its optimizer returns, but when the next begins. Only then have all its
    optimizers stepped, and have the ranks exchanged the weights that each of them updated. A pass
    without gradients begins none, since a rank may make it alone, and go on to update an average.
    """

    def __init__(self, settings: Settings, launch: Launch, stack: contextlib.ExitStack) -> None:
        self.has_trained = False
        self.when_over: Callable[[], object] = lambda: None
        self.step = Step()
        self.held: list[Held] = []
        self._settings, self._launch = settings, launch
        self._log = log = Log(settings)
        self._models = models = Models(stack)
        follower = Follower(settings)
        self.forward = forward = Forward(self, settings, log, models, follower)
        self._provenance = forward.provenance
        self._state = State(
            settings, log, models, forward.taint, forward.trails, forward.anchors, follower
        )
        self._updates = Updates(settings, log, models, follower)
        self._seek = Seek(settings, models) if settings.role == "seek" else None
        self._lengths = lengths.attach(stack, settings.lengths)
        self._process: int | None = None
        self._is_over = False
        self._place = (0, 1)
        self._samples: Samples | None = Samples()
        self._at_first_backward = Samples()
        self._stepping: list[tuple[Optimizer, int, bool]] = []
        """Each with the count of collectives, and whether provenance was paused, before it."""
        self._state_by_id: dict[int, torch.Tensor] = {}
        self._awaits_gathering = False

    @property
    def is_on(self) -> bool:
        # A child that is forked in mid-run, such as a data loader, inherits the hooks.
        is_own = self._process in (None, os.getpid()) and get_worker_info() is None
        return is_own and not self._is_over

    @property
    def is_stepping(self) -> bool:
        return bool(self._stepping)

    def is_state(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._state_by_id

    # Forward

    def call_module(self, call: Callable[..., Any], module: nn.Module, /, *a: Any, **k: Any) -> Any:
        return self.forward.call_module(call, module, *a, **k)

    def before_forward(self, module: nn.Module | None) -> None:
        step = self._log.step
        if not self._stepping:
            self._finish_if_updated(is_before_forward=True)
        if self.step.collectives_at_pass is None:
            self.step.collectives_at_pass = _torch.collectives_issued()
        self._meet(module, is_new_step=self._log.step != step)

    def before_evaluation(self, module: nn.Module) -> None:
        step, log = self.step, self._log
        if step.as_updated.is_merged(module):
            log.fact("merged")
        if not step.has_work:
            log.fact("evaluates_first")
        self._meet(module, is_new_step=False)
        if not step.is_updated or self._stepping or step.as_updated.is_replaced(module):
            return
        # It may be the next step's teacher.
        with torch.inference_mode(False):
            if log.is_checked and module.training:
                self._state.finish_running_buffers(module, self.forward.passes.used())
            elif log.step == self._settings.first_step - 1 > 0:
                self._state.follow_ahead(module)

    def _meet(self, module: nn.Module | None, is_new_step: bool) -> None:
        is_first, self._process = self._process is None, os.getpid()
        is_new = is_first or (module is not None and not self._models.knows(module))
        if is_new:
            self._models.discover(module)
            if self._log.step == 1 < self._settings.first_step and not self.step.is_updated:
                self._state.before_late_window()
        # A step may have assigned new buffers.
        if is_new or (is_new_step and self._log.is_checked):
            self.held = self._models.held()
            self._state_by_id = {id(t): t for h in self.held for t in (h.tensor, h.parameter)}
        if is_first and self._settings.role == "candidate":
            self._state.require_room()
        # After a trial pass, a program may still load or broadcast its weights.
        is_setting_up = self._samples is not None and self._log.is_checked
        if is_setting_up and (is_new or self._state.has_lazy or self._has_new_weights(module)):
            self._state.begin()
            # A trial pass may go through one part of a model, to initialise another.
            for root in self._models.roots():
                self.sample_weights(root)

    def sample_weights(self, module: nn.Module | None) -> None:
        if self._samples and module is not None:
            self._samples.take(module)

    def begin_again_if_replaced(self, module: nn.Module | None) -> None:
        if self._log.is_checked and self._has_new_weights(module):
            self._state.begin()

    def _has_new_weights(self, module: nn.Module | None) -> bool:
        return module is not None and bool(self._samples and self._samples.differ_from(module))

    # Backward and update

    def before_backward(self, roots: Any) -> None:
        if not self.is_on or in_shape_inference():
            return
        with _torch.unobserved():
            if self._process is None:
                self.before_forward(None)
            elif not self._stepping:
                self._finish_if_updated()
            self.settle_start()
            self.forward.feeding.is_fed = False
            if not self.step.backwards:
                for model in () if self.has_trained else self.step.trained_models:
                    self._at_first_backward.take(model)
                trained = (h.tensor for h in self._models.held() if h.tensor.requires_grad)
                self.step.trained_memory |= (s for s in map(storage_of, trained) if s is not None)
            if self._log.is_checked:
                losses = [root for _, root in tensors_in(roots)]
                current = self.forward.passes.current
                rows = current.rows if current else 0
                self.forward.before_backward(losses, rows)
                self._updates.before_backward(losses, rows, self.step.backwards)
            self.step.backwards += 1

    def settle_start(self) -> None:
        if self._process is not None:
            self._samples = None
            self.forward.settle_start()
            self._place = rank_and_world() or (0, 1)

    def before_write(self, tensor: torch.Tensor, is_clamp: bool = False) -> None:
        if not self.step.backwards or not self.is_on:
            return
        if (storage := storage_of(tensor)) is None or storage not in self.step.trained_memory:
            return
        if not self.step.is_updated:
            if is_clamp:  # it may come after each microbatch
                return
            held = (p for it in self._models.optimizers() for p in parameters_of(it))
            if storage in map(storage_of, held):
                self.step.written_at = here().where
            self._take_gradients(None)
            self._updates.begin_by_hand()
            self.step.is_updated = self.has_trained = True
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
        if in_dummy_step():
            return None
        if is_outermost and self.is_on and (self.step.written_at or not self.step.backwards):
            with _torch.unobserved():
                self._state.log_restored()
        if not callable(closure):
            self._take_gradients(optimizer)
            return None

        calls = itertools.count(1)

        def observed_closure() -> Any:
            if next(calls) == 2:
                self._log.fact("noisy_updates", text=_EVALUATES_AGAIN)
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
        if self.is_on and self.step.has_work and not in_dummy_step():
            self._updates.after_update(optimizer, _torch.collectives_issued() != collectives)
            before = self.step.collectives_at_pass or self.step.collectives_before
            if not self.step.stepped and _torch.collectives_issued() == before:
                self._log.fact("solitary")
            self.step.stepped.append(optimizer)
            with _torch.unobserved():
                for model in self.step.trained_models if self._log.is_checked else ():
                    self.step.as_updated.take(model)
            self.step.is_updated = self.step.is_updated or not self._stepping
            self.has_trained = True

    def before_unscaling(self, loss_scale: float) -> None:
        self._log.fact("loss_scale", scale=loss_scale)

    def list_as_unchecked(self, what: str, why: str) -> None:
        self._log.fact("unchecked", what=what, why=why)

    def after_overflow(self) -> None:
        self._log.fact("overflow")
        self.step.is_updated = True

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
            self.after_gathering(has_run=False)

    def _take_gradients(self, optimizer: Optimizer | None) -> None:
        if self.is_on and self.step.has_work:
            self.settle_start()
            if self._log.is_checked:
                self.forward.noise.before_update()
                with _torch.unobserved():
                    self._updates.before_update(optimizer)

    def close(self) -> None:
        if not self.is_on or self._process is None:
            return
        # A rank whose weights have changed all the same gets them from one that steps.
        is_updated_by_others = self.step.backwards > 1 and any(
            map(self._at_first_backward.differ_from, self.step.trained_models)
        )
        if self.step.backwards and not self.has_trained and not is_updated_by_others:
            # A program without an update has taken one step, up to its gradients.
            self._take_gradients(None)
            self.step.is_updated = True
        if not self.step.is_updated and 0 < self.step.earlier_backwards <= self.step.backwards:
            self._log.abandon_step()
        self._finish_if_updated(goes_on=False)
        self._is_over = True

    def _finish_if_updated(self, goes_on: bool = True, is_before_forward: bool = False) -> None:
        if not self.is_on or not self.step.is_updated:
            return
        log, settings = self._log, self._settings
        with _torch.unobserved(), torch.inference_mode(False):
            used = self.forward.passes.used(self._updates.first_use)
            self.forward.finish_step()
            if log.is_checked:
                self._models.discover(None)
                self._updates.drop_unused()
                self._updates.list_free_leaves()
                if any(map(self.step.as_updated.is_replaced, self.step.trained_models)):
                    log.fact("replaced", is_at_exit=not goes_on)
                if any(map(self.step.as_updated.is_changed, self.step.trained_models)):
                    log.fact("touched", is_at_exit=not goes_on)
                # Only now, since the reference takes the run's weights here.
                self._state.finish_step(used, set(self._updates.lines))
                if self.step.written_at and not self.step.stepped:
                    log.fact("written_early", where=self.step.written_at)
                log.fact("lengths", by_line=self._lengths)
                is_isolated = _torch.collectives_issued() == self.step.collectives_before
                epochs = self.forward.intake.epochs
                log.fact(
                    "step",
                    goes_on=goes_on,
                    is_isolated=is_isolated,
                    epochs=epochs,
                    draws_beside_passes=self.forward.draws_beside_passes,
                )
            self._updates.finish_step()
            self._models.clipping.finish_step()
            if self._place[0] == 0 and self._seek is not None:
                self._seek.after_step(log.step)
            if self._place[0] == 0 and settings.launch_file and log.step == settings.first_step:
                self._launch.write(settings.launch_file, self._place[1])
            self._is_over = log.is_checked and log.step == settings.last_step
            log.finish_step(*self._place, self.forward.is_compiled)
            if log.is_checked and log.step == settings.first_step:
                self._models.discover(None)
                self._state.begin()
        self._provenance.is_paused |= self._is_over
        self.step = Step(earlier_backwards=self.step.backwards)
        self._awaits_gathering = True
        if not is_before_forward or settings.role != "candidate":
            self.after_gathering(has_run=False)

    def after_gathering(self, has_run: bool) -> None:
        """A program may leave it to the next forward pass to gather the weights that it updated."""
        if not self._awaits_gathering:
            return
        self._awaits_gathering = False
        if has_run and self._log.is_checked:
            with _torch.unobserved():
                self._state.log_gathered(self._log.step - 1)
        if self._is_over:
            self.forward.stop()
            self._log.close(*self._place)
            self.when_over()
