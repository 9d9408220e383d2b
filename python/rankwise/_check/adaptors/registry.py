"""Finds the objects that adaptors are registered for, and imports nothing to do so."""

import contextlib
import gc
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from rankwise._check.state_map import FilledMap, StateMap

Adaptor = TypeVar("Adaptor", bound=Callable[[Any, StateMap], None])

_registered: list[tuple[type | str, Callable[[Any, StateMap], None]]] = []


def adaptor(kind: type | str) -> Callable[[Adaptor], Adaptor]:
    """Has `function(instance, state_map)` say where each instance of a class keeps the weights.

    `kind` is the class or its dotted name. The function is called several times in each step.
    """

    def register(function: Adaptor) -> Adaptor:
        _registered.append((kind, function))
        return function

    return register


class Adaptors:
    def __init__(self) -> None:
        self.failures: dict[str, str] = {}
        """By the name of the class."""
        self.have_worked: set[str] = set()
        self._found: list[tuple[Any, Callable[[Any, StateMap], None]]] = []

    def find_instances(self) -> None:
        loaded = [(cls, function) for kind, function in _registered if (cls := _loaded(kind))]
        classes = [subclass for cls, _ in loaded for subclass in _family(cls)]
        objects = gc.get_referrers(*classes) if classes else []
        self._found = [
            (instance, function)
            for cls, function in loaded
            for instance in objects
            if cls in type(instance).__mro__
        ]

    def fill(self) -> FilledMap:
        state_map = FilledMap()
        for instance, function in self._found:
            try:
                function(instance, state_map)
                self.have_worked.add(type(instance).__name__)
            except Exception as error:  # as for a version of the framework that it does not know
                self.failures[type(instance).__name__] = f"{type(error).__name__}: {error}"
        return state_map


def _loaded(kind: type | str) -> type | None:
    if isinstance(kind, type):
        return kind
    module, _, name = kind.rpartition(".")
    with contextlib.suppress(KeyError):
        return found if isinstance(found := vars(sys.modules[module])[name], type) else None
    return None


def _family(cls: type) -> list[type]:
    subclasses: list[type] = type.__subclasses__(cls)
    return [cls, *(member for subclass in subclasses for member in _family(subclass))]
