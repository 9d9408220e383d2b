"""Adds Rankwise's hooks to each Python process that finds this on its path, once it imports torch.

RANKWISE_HOOKS names a module and the settings for its `start`.
"""

import importlib.abc
import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any

# As the launcher left them: the program may change both.
_ENVIRONMENT, _DIRECTORY = dict(os.environ), os.getcwd()


def _add_hooks() -> None:
    name, settings = json.loads(_ENVIRONMENT["RANKWISE_HOOKS"])
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        sys.exit(f"{sys.executable} cannot import rankwise ({error}): install it there too")
    module.start(settings, _ENVIRONMENT, _DIRECTORY)


class _AfterTorch(importlib.abc.MetaPathFinder):
    """Also watches rankwise, whose modules must not be half imported when torch is."""

    is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in ("torch", "rankwise") or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_hook(module: Any) -> None:
                execute(module)
                if name == "torch":
                    sys.meta_path.remove(self)
                    _add_hooks()
                elif importlib.util.find_spec("torch") is not None:
                    importlib.import_module("torch")

            spec.loader.exec_module = execute_and_hook
        return spec


def _run_hidden_sitecustomize() -> None:
    """The installation may have its own, which this one hides."""
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if "RANKWISE_HOOKS" in _ENVIRONMENT:
    sys.meta_path.insert(0, _AfterTorch())
_run_hidden_sitecustomize()
