"""Which rank this process is."""

import torch.distributed as dist

from rankwise import _core


def rank_and_world() -> tuple[int, int] | None:
    """From the process group, or else from the launcher. None for a process that stands alone."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return _core.launched_rank()
