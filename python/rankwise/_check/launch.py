"""How a rank was started, so that the reference can be rank 0's own program."""

import contextlib
import json
import multiprocessing
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.distributed as dist

from rankwise._check.settings import Settings
from rankwise._intercept import intercept

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


@dataclass(frozen=True)
class Launch:
    environment: Mapping[str, str]
    directory: str

    def write(self, file: str, world: int) -> None:
        has_rank = any(name in self.environment for name in _RANK_VARIABLES)
        fields = {
            "is_launched": has_rank and world > 1 and multiprocessing.parent_process() is None,
            "world": world,
            "command": [sys.executable, *sys.orig_argv[1:]],
            "environment": {k: v for k, v in self.environment.items() if _is_unicode(k + v)},
            "directory": self.directory,
        }
        Path(file).write_text(json.dumps(fields))


def _is_unicode(text: str) -> bool:
    return text == text.encode(errors="replace").decode()


def refuse_peers(stack: contextlib.ExitStack, settings: Settings) -> None:
    """A program that takes its world size from a flag would wait for ranks that never come."""

    def init(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        world = args[3] if len(args) > 3 else kwargs.get("world_size", -1)
        if world is not None and world > 1:
            settings.refuse(
                f"rank 0's own program, run as a world of one, still asks for {world} ranks. "
                'Say which command is the reference, as in --reference "python train.py '
                '--devices 1"'
            )
        original(*args, **kwargs)

    if dist.is_available():
        intercept(stack, dist, "init_process_group", init)
