"""Finds a program's models from the modules that it calls, and names their parts."""

import itertools

import torch
from torch import nn

from rankwise._program.graph import Graph, bypassed
from rankwise._program.models import has_parameters, outermost, sharded_by_unsharded


class Models:
    """Every model that has been called, and every parameter that an optimizer holds besides."""

    def __init__(self) -> None:
        self.roots: dict[str, nn.Module] = {}
        self._module_names: dict[int, tuple[nn.Module, str]] = {}
        self._loose: dict[str, torch.Tensor] = {}

    def name_of(self, module: nn.Module) -> str | None:
        known = self._module_names.get(id(module))
        return known[1] if known else None

    def adopt(self, module: nn.Module) -> bool:
        """Takes in the model that `module` is part of. Returns whether that is a new one."""
        if self.name_of(module) is not None or not has_parameters(module):
            return False
        root = outermost(module)
        known = [prefix for prefix, other in self.roots.items() if other is root]
        number = f"{type(root).__name__}#{len(self.roots) + 1}" if self.roots else ""
        prefix = known[0] if known else number
        self.roots[prefix] = root
        for name, part in root.named_modules(prefix=prefix):
            self._module_names.setdefault(id(part), (part, name))
        return True

    def adopt_parameters(self, parameters: list[torch.Tensor]) -> None:
        known = {id(parameter) for parameter, _ in self.parameters()}
        for parameter in parameters:
            if id(parameter) not in known:
                self._loose[f"parameter#{len(self._loose) + 1}"] = parameter

    def shards(self) -> dict[int, torch.Tensor]:
        return dict(itertools.chain(*map(sharded_by_unsharded, self.roots.values())))

    def bypassed_by(self, graph: Graph) -> list[str]:
        modules = (module for module, _ in self._module_names.values())
        found = bypassed(modules, graph.first_use)
        return [names[0] for it, names in self.parameters() if id(it) in found] if found else []

    def parameters(self) -> list[tuple[torch.Tensor, list[str]]]:
        """Each once, with its names. They are looked up anew, since wrappers replace them."""
        found: dict[int, tuple[torch.Tensor, list[str]]] = {}
        sharded = self.shards()
        for prefix, root in self.roots.items():
            for name, visible in root.named_parameters(prefix, remove_duplicate=False):
                parameter = sharded.get(id(visible), visible)
                found.setdefault(id(parameter), (parameter, []))[1].append(name)
        # One that was stepped before its model was called keeps the name that it began with.
        found |= {id(loose): (loose, [name]) for name, loose in self._loose.items()}
        return list(found.values())
