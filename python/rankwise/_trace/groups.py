"""Logs the making of groups. torch names a group by counting, so all ranks must make them all."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from rankwise import _core
from rankwise._core import Status
from rankwise._trace.completion import is_argument_check
from rankwise._trace.stack import current_stack


def trace_new_group(make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = _read(inspect.signature(make).bind(*args, **kwargs).arguments)
    if call is None:
        return make(*args, **kwargs)
    traced = _core.TracedCall(call, current_stack()[0].frames)
    traced.mark(Status.WAITING)
    try:
        group = make(*args, **kwargs)
    except Exception as error:
        traced.mark(Status.REFUSED if is_argument_check(error) else Status.FAILED, error)
        raise
    traced.mark(Status.DONE)
    return group


def _read(arguments: dict[str, Any]) -> _core.ParsedCall | None:
    # With a tag, it is torch that makes a group for its members alone.
    if not dist.is_initialized() or arguments.get("pg_tag") is not None:
        return None
    rank, world = dist.get_rank(), list(range(dist.get_world_size()))
    given = arguments.get("ranks")
    members = world if given is None else sorted(set(map(operator.index, given)))
    parent = ("", "default_pg", world)
    if arguments.get("use_local_synchronization"):
        parent = ("local", "", members)
    if rank not in parent[2] or not set(members) <= set(world):
        return None
    return _core.ParsedCall(
        {
            "name": "new_group",
            "tensors": {},
            "numbers": {"members": members},
            "rank": parent[2].index(rank),
            "on_device": False,
            "group": parent,
        }
    )
