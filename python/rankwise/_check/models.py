"""Finds a program's models and optimizers, and names their parts alike in every run."""

import contextlib
import gc
import itertools
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from rankwise import _torch
from rankwise._intercept import intercept
from rankwise._program.models import outermost, sharded_by_unsharded
from rankwise._program.optimizers import parameters_of

_WRAPPED = "module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_forward_module"


@dataclass
class Held:
    """A weight or buffer."""

    role: str
    name: str
    tensor: torch.Tensor
    model: str
    aliases: list[str] = field(default_factory=list)
    is_fsdp: bool = False


@dataclass(frozen=True)
class Part:
    module: nn.Module
    name: str
    model: str
    weight: str | None
    """The name of its first own weight."""


class Models:
    def __init__(self) -> None:
        self._built: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer]
        self._optimizers = weakref.WeakValueDictionary()
        self._roots: dict[str, nn.Module] = {}
        self._parts: dict[int, Part] = {}
        self._seen: dict[int, nn.Module] = {}
        self._loose: dict[int, tuple[str, torch.Tensor]] = {}

    def attach(self, stack: contextlib.ExitStack) -> None:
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
        modules = list(self._built.values())
        if called is not None:
            self._seen[id(called)] = called
            called = _unwrapped(called)
        inner = {id(child) for module in modules for child in _torch.children_of(module)}
        roots = [_unwrapped(module) for module in modules if id(module) not in inner]
        trained = [id(p) for optimizer in self.optimizers() for p in parameters_of(optimizer)]
        place = {key: i for i, key in reversed(list(enumerate(trained)))}

        def priority(root: nn.Module) -> tuple[int, bool, int]:
            weights = [place.get(id(weight), len(trained)) for weight in root.parameters()]
            is_called = any(part is called for part in root.modules())
            is_trained = min(weights, default=len(trained)) < len(trained)
            return min(weights, default=len(trained)), not is_called, -len(weights) * is_trained

        for root in sorted(roots, key=priority):
            self._adopt(root)

    def held(self) -> list[Held]:
        """Each once. They are looked up anew, since wrappers and assignments replace them."""
        found: dict[int, Held] = {}
        for prefix, root in self._roots.items():
            sharded = dict(sharded_by_unsharded(root))
            is_fsdp = any(map(_torch.is_fsdp, root.modules()))
            for role, named in (("weight", root.named_parameters), ("buffer", root.named_buffers)):
                for path, visible in named(remove_duplicate=False):
                    tensor, name = sharded.get(id(visible), visible), _name(prefix, path)
                    held = found.setdefault(id(tensor), Held(role, name, tensor, prefix))
                    held.is_fsdp = is_fsdp
                    held.aliases += [name] * (name != held.name and held.model == prefix)
        for parameter in itertools.chain(*map(parameters_of, self.optimizers())):
            if id(parameter) not in found:
                name = f"parameter#{len(self._loose) + 1}"
                name = self._loose.setdefault(id(parameter), (name, parameter))[0]
                found[id(parameter)] = Held("weight", name, parameter, "parameter")
        return list(found.values())

    def overwritten_buffers(self) -> set[int]:
        """The ids of those that DDP will replace with another rank's before they are next used."""
        return {
            id(buffer)
            for module in self._built.values()
            if isinstance(module, nn.parallel.DistributedDataParallel)
            and getattr(module, "broadcast_buffers", False)
            and module.process_group.rank() > 0
            for buffer in module.buffers()
        }

    def _register(self, new: nn.Module | Optimizer) -> None:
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
        for other in gc.get_objects():
            is_optimizer = issubclass(type(other), Optimizer) and hasattr(other, "param_groups")
            if is_optimizer and not weights.isdisjoint(map(id, parameters_of(other))):
                self._register(other)

    def _adopt(self, root: nn.Module) -> None:
        known = {id(held.tensor) for held in self.held() if held.model != "parameter"}
        self._seen.update({id(module): module for module in root.modules()})
        if all(
            id(tensor) in known for tensor in itertools.chain(root.parameters(), root.buffers())
        ):
            return
        kind = type(root).__name__.removeprefix("FSDP")
        earlier = Counter(prefix.partition("#")[0] for prefix in self._roots)[kind]
        prefix = f"{kind}#{earlier + 2}" if self._roots else ""
        self._roots[prefix] = root
        names: dict[int, str] = {}
        for path, module in root.named_modules():
            own = [(f"{path}.{key}", p) for key, p in module.named_parameters(recurse=False)]
            weights = [names.setdefault(id(p), _name(prefix, key)) for key, p in own]
            part = Part(module, _name(prefix, path), prefix, weights[0] if weights else None)
            if _inside(module) is None:
                self._parts.setdefault(id(module), part)


def _name(prefix: str, path: str) -> str:
    parts = [part for part in (prefix, *path.split(".")) if part]
    return ".".join(part for part in parts if not re.fullmatch(_WRAPPED, part))


def _inside(module: nn.Module) -> nn.Module | None:
    """What `module` only wraps, if it does."""
    children = list(module.named_children())
    own: Iterator[Any] = itertools.chain(module.parameters(False), module.buffers(False))
    is_wrapper = len(children) == 1 and re.fullmatch(_WRAPPED, children[0][0])
    return children[0][1] if is_wrapper and next(own, None) is None else None


def _unwrapped(module: nn.Module) -> nn.Module:
    while (inner := _inside(module)) is not None:
        module = inner
    return module
