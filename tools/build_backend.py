"""scikit-build-core, which asks for a torch to build against only where there is none."""

from typing import Any

from find_torch import torch_folder
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:  # type: ignore[no-redef]
    torch = [] if torch_folder() else ["torch>=2.11"]
    return [*build.get_requires_for_build_wheel(config_settings), *torch]
