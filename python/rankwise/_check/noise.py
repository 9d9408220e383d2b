"""Logs the run's random numbers and what they are drawn from. The reference takes the values."""

import math
from typing import Any

import torch

from rankwise._check.distributions import Distribution
from rankwise._check.follower import Follower
from rankwise._check.log import Log
from rankwise._check.lots import Lots
from rankwise._check.places import here
from rankwise._check.settings import Settings
from rankwise._host_memory import fingerprint
from rankwise._program.storages import sampled_digest


class Noise:
    def __init__(self, settings: Settings, log: Log, follower: Follower, lots: Lots) -> None:
        self._log, self._follower, self._lots = log, follower, lots
        self._is_candidate, self._is_probe = settings.role == "candidate", settings.role == "probe"
        self._followed = self._of_update = 0
        self._doubt = ""
        """About the latest draw for an update that could not be followed."""
        self._late: dict[str, list[int]] = {}
        """By line, the digests of the other draws since the last backward."""

    def keep(
        self, role: str, names: list[str], values: torch.Tensor, distribution: Distribution
    ) -> None:
        if self._is_candidate:
            stored = [self._log.store(values.bool() if distribution.is_mask else values)]
            described = self._describe(distribution, values.shape)
            for name in names:
                self._log.add(role, name, tensors=stored, distribution=described)
        elif self._is_probe:
            self._log.add(role, names[0], tensors=[fingerprint(values)])

    def follow(
        self, values: torch.Tensor, distribution: Distribution, module: str, **place: Any
    ) -> tuple[torch.Tensor | None, dict[str, Any]]:
        """Overwrites `values` with the candidate's. Returns those, and how they were joined."""
        drawn = {"shape": values.shape, "distribution": self._describe(distribution, values.shape)}
        request = {"after_weight": "", "index_in_pass": 0, "is_of_update": False} | place | drawn
        theirs, how = self._follower.draw(request)
        if theirs is not None:
            self._followed += 1
            fields = request | {"parts": how["parts"], "module": module, "where": here().where}
            self._log.add("draw", str(self._followed), None, **fields)
            if how["is_repeated"]:
                why = "ranks drew the same for different rows or features. Seed them apart"
                self._log.fact("unchecked", what="whether random numbers are independent", why=why)
            values.copy_(theirs)
            self._lots.followed(values, distribution.name)
        return theirs, how

    def drew_for_update(self, values: torch.Tensor, distribution: Distribution) -> None:
        """As DP-SGD does for its gradients, and Langevin dynamics for its weights."""
        index, self._of_update = self._of_update, self._of_update + 1
        self.keep("update_draw", [str(index)], values, distribution)
        if not self._follower.is_on:
            return
        if self.follow(values, distribution, "", index=index, is_of_update=True)[0] is None:
            self._doubt = (
                f"the noise drawn at {here().where} is followed only where the ranks draw it "
                "whole and alike. Turn it off for the check"
            )

    def drew_after_backward(self, values: torch.Tensor) -> None:
        """In no weight's shape, as for a projection of the gradients. It is not followed."""
        self._late.setdefault(here().where, []).append(sampled_digest(values))

    def begin_pass(self) -> None:
        """What was drawn since the last backward was data, or will be drawn again."""
        self._doubt, self._late = "", {}

    def before_update(self) -> None:
        if self._doubt:
            self._log.fact("noisy_gradients", text=self._doubt)
        for where, draws in self._late.items():
            self._log.fact("stray_draw", where=where, draws=draws, may_be_data=True)
        self._doubt, self._late = "", {}

    def finish_step(self) -> None:
        if self._doubt:
            self._log.fact("noisy_updates", text=self._doubt)
        self._followed = self._of_update = 0
        self._doubt = ""

    def _describe(self, distribution: Distribution, shape: torch.Size) -> dict[str, Any]:
        def describe(value: float | torch.Tensor) -> Any:
            if isinstance(value, float) and math.isfinite(value):
                return value
            return self._log.store(torch.as_tensor(value).expand(shape))

        arguments = {key: describe(value) for key, value in distribution.arguments.items()}
        return {"name": distribution.name, "arguments": arguments}
