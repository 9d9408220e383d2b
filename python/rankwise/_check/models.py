"""Finds a program's models and optimizers, and all the state that they hold."""

import contextlib
import itertools
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from rankwise import _torch
from rankwise._check.adaptors import by_values
from rankwise._check.adaptors.clipping import Clipping
from rankwise._check.adaptors.registry import Adaptors
from rankwise._check.held import Held, Placement
from rankwise._check.names import inside, modules_of, state_of, unwrapped
from rankwise._check.state_map import FilledMap
from rankwise._intercept import intercept
from rankwise._program.models import (
    extra_state,
    outermost,
    overwritten_buffers,
    sharded_by_unsharded,
)
from rankwise._program.optimizers import all_optimizers, parameters_of
from rankwise._rank import rank_and_world


@dataclass(frozen=True)
class Part:
    module: nn.Module
    name: str
    model: str
    weight: str | None
    """The name of its first own weight."""


class Models:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.adaptors, self.clipping = Adaptors(), Clipping(stack)
        self._built: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer]
        self._optimizers = weakref.WeakValueDictionary()
        self._roots: dict[str, nn.Module] = {}
        self._parts: dict[int, Part] = {}
        self._seen: dict[int, nn.Module] = {}
        self._loose: dict[int, tuple[str, torch.Tensor]] = {}
        self._placed_by_values: dict[int, Placement] = {}
        self._has_built = True

        def build(original: Callable[..., None], new: Any, /, *args: Any, **kwargs: Any) -> None:
            original(new, *args, **kwargs)
            self._register(new)

        for owner, name in itertools.product((nn.Module, Optimizer), ("__init__", "__setstate__")):
            intercept(stack, owner, name, build)

    def optimizers(self) -> list[Optimizer]:
        return list(self._optimizers.values())

    def part(self, module: nn.Module) -> Part | None:
        return self._parts.get(id(module))

    def knows(self, module: nn.Module) -> bool:
        return id(module) in self._seen

    def discover(self, called: nn.Module | None) -> None:
        """Takes in every model that exists. The one that is trained first has no prefix."""
        if called is not None and id(called) not in self._built:
            self._register_older(called)
        if self._has_built:  # the search walks the whole heap
            self._has_built = False
            self.adaptors.find_instances()
        self.clipping.watch()
        modules = list(self._built.values())
        if called is not None:
            self._seen[id(called)] = called
            called = unwrapped(called)
        inner = {id(child) for module in modules for child in _torch.children_of(module).values()}
        roots = [unwrapped(module) for module in modules if id(module) not in inner]
        trained = [id(p) for optimizer in self.optimizers() for p in parameters_of(optimizer)]
        place = {key: i for i, key in reversed(list(enumerate(trained)))}

        def priority(root: nn.Module) -> tuple[int, bool, int]:
            weights = [place.get(id(weight), len(trained)) for weight in root.parameters()]
            is_called = any(part is called for part in root.modules())
            is_trained = min(weights, default=len(trained)) < len(trained)
            return min(weights, default=len(trained)), not is_called, -len(weights) * is_trained

        for root in sorted(roots, key=priority):
            self._adopt(root)
        self._place_by_values()

    def held(self) -> list[Held]:
        """Each once. They are looked up anew, since wrappers and assignments replace them."""
        found = self._of_models()
        for parameter in self._unaccounted(found):
            name = f"parameter#{len(self._loose) + 1}"
            name = self._loose.setdefault(id(parameter), (name, parameter))[0]
            found.append(Held("weight", name, parameter, "parameter"))
        return found

    def _of_models(self) -> list[Held]:
        found: dict[int, Held] = {}
        sharded, state_map = self.shards(), self._state_map()
        for prefix, root in self._roots.items():
            is_fsdp = any(map(_torch.is_fsdp, root.modules()))
            for role, name, visible, flattened in state_of(root, prefix, state_map):
                tensor = sharded.get(id(visible), visible)
                placement = flattened or state_map.placement_of(tensor)
                placement = placement or self._placed_by_values.get(id(tensor))
                held = Held(role, name, tensor, prefix, placement, state_map.shard_of(tensor))
                held = found.setdefault(id(flattened or tensor), held)
                held.is_fsdp = is_fsdp or bool(placement and placement.stored)
                held.clipping = state_map.clipping_of(held.parameter)
                held.aliases += [name] * (name != held.name and held.model == prefix)
        return list(found.values())

    def _state_map(self) -> FilledMap:
        state_map = self.adaptors.fill()
        self.clipping.fill(state_map)
        return state_map

    def _unaccounted(self, found: list[Held]) -> list[torch.Tensor]:
        """What optimizers hold beside those."""
        known = {id(tensor) for held in found for tensor in (held.tensor, held.parameter)}
        parameters = itertools.chain(*map(parameters_of, self.optimizers()))
        return list({id(p): p for p in parameters if id(p) not in known}.values())

    def _place_by_values(self) -> None:
        found = self._of_models()
        loose = [p for p in self._unaccounted(found) if id(p) not in self._loose]
        stepped = {id(p) for optimizer in self.optimizers() for p in parameters_of(optimizer)}
        weights = [
            held.tensor
            for held in found
            if held.tensor.requires_grad and not held.placement and id(held.tensor) not in stepped
        ]
        placed = by_values.placements(weights, loose, (rank_and_world() or (0, 1))[0])
        self._placed_by_values |= {id(weight): placement for weight, placement in placed}

    def roots(self) -> list[nn.Module]:
        return list(self._roots.values())

    def shards(self) -> dict[int, torch.Tensor]:
        """By the ids of the weights that FSDP2 has gathered from them."""
        return dict(itertools.chain(*map(sharded_by_unsharded, self._roots.values())))

    def overwritten_buffers(self) -> set[str]:
        ids = overwritten_buffers(self._built.values())
        return {held.name for held in self._of_models() if id(held.tensor) in ids} if ids else set()

    def extra_state(self) -> dict[str, str]:
        return dict(itertools.chain(*map(extra_state, self._roots.values())))

    def _register(self, new: nn.Module | Optimizer) -> None:
        self._has_built = True
        if isinstance(new, Optimizer):
            self._optimizers[id(new)] = new
        else:
            self._built[id(new)] = new

    def _register_older(self, called: nn.Module) -> None:
        """What was built before the hooks, as in the process that forked the ranks."""
        root = outermost(called)
        weights = {id(weight) for weight in root.parameters()}
        for module in root.modules():
            self._register(module)
        for optimizer in all_optimizers():
            if not weights.isdisjoint(map(id, parameters_of(optimizer))):
                self._register(optimizer)

    def _adopt(self, root: nn.Module) -> None:
        known, state_map = {id(held.tensor) for held in self._of_models()}, self._state_map()
        self._seen.update({id(module): module for module in root.modules()})
        if all(id(named.tensor) in known for named in state_of(root, "", state_map)):
            return
        kind = type(root if (inner := inside(root)) is None else inner).__name__
        kind = kind.removeprefix("FSDP")
        earlier = Counter(prefix.partition("#")[0] for prefix in self._roots)[kind]
        prefix = f"{kind}#{earlier + 2}" if self._roots else ""
        self._roots[prefix] = root
        first_names: dict[int, str] = {}
        for name, module, weights in modules_of(root, prefix, state_map):
            own = [first_names.setdefault(id(w.flattened or w.tensor), w.name) for w in weights]
            if inside(module) is None:
                self._parts.setdefault(id(module), Part(module, name, prefix, (*own, None)[0]))
