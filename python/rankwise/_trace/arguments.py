"""Reads an operator's arguments for the core, and remembers what a training loop repeats."""

import functools
import weakref
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rankwise import _core, _torch
from rankwise._trace.stack import Stack


def read_call(
    name: str, arguments: dict[str, Any], stack: Stack, caller: FrameType | None, on_device: bool
) -> _core.ParsedCall:
    outline = {key: _outline(value) for key, value in arguments.items()}
    if stack.moves_objects:
        outline = {key: tuple(map(_as_part_of_objects, items)) for key, items in outline.items()}
    if "reduce_op" in arguments:
        outline["reduce_op"] = (_torch.reduce_op_number(arguments["reduce_op"], caller),)
    if "async_op" not in arguments:
        is_async = not stack.in_blocking_message if "tag" in arguments else _asks_for_async(caller)
        outline["async_op"] = (is_async,)
    group = _describe(_torch.unboxed_group(arguments["process_group"]))
    return _parse(name, tuple(outline.items()), group, on_device)


def _as_part_of_objects(item: Any) -> Any:
    """Their bytes take the length that the ranks have just agreed on, even if by mistake."""
    if isinstance(item, int):
        return item
    return ("pickled objects", ()) if item[0] == torch.uint8 else ("sizes of objects", item[1])


def _asks_for_async(caller: FrameType | None) -> bool:
    return caller is not None and caller.f_locals.get("async_op") is True


def _outline(value: Any) -> tuple[Any, ...]:
    """The numbers in an argument, or the dtype and shape of each of its tensors."""
    if isinstance(value, int):
        return (value,)
    if isinstance(value, list | tuple):
        return tuple([leaf for item in value for leaf in _outline(item)])
    return ((value.dtype, value.shape),) if isinstance(value, torch.Tensor) else ()


class _Group(NamedTuple):
    name: str
    description: str
    members: tuple[int, ...]
    rank: int


_groups: weakref.WeakKeyDictionary[Any, _Group] = weakref.WeakKeyDictionary()


def _describe(group: Any) -> _Group:
    if (known := _groups.get(group)) is not None:
        return known
    try:
        members = tuple(dist.get_process_group_ranks(group))
    except KeyError:  # made without torch.distributed, or not yet registered there
        return _Group(group.group_name, group.group_desc, tuple(range(group.size())), group.rank())
    known = _groups[group] = _Group(group.group_name, group.group_desc, members, group.rank())
    return known


@functools.lru_cache(maxsize=1024)  # a training loop repeats its calls
def _parse(
    name: str, outline: tuple[tuple[str, Any], ...], group: _Group, on_device: bool
) -> _core.ParsedCall:
    """Fills an OperatorCall of src/checker/trace/operators.h, and its group."""
    tensors: dict[str, list[Any]] = {}
    numbers: dict[str, list[int]] = {}
    for key, items in outline:
        for item in items:
            if isinstance(item, int):
                numbers.setdefault(key, []).append(int(item))
            else:
                tensors.setdefault(key, []).append((str(item[0]).removeprefix("torch."), item[1]))
    return _core.ParsedCall(
        {
            "name": name,
            "tensors": tensors,
            "numbers": numbers,
            "rank": group.rank,
            "on_device": on_device,
            "group": (group.name, group.description, group.members),
        }
    )


class Buckets:
    """The tensors that C++ code reduces in one backward pass after another, as DDP's reducer does.

    Reading their calls anew, with caches that backward has emptied, would slow a small step.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, Any, _core.ParsedCall]] = {}

    def find(self, tensors: list[torch.Tensor], group: Any) -> _core.ParsedCall | None:
        known = self._known.get(id(tensors[0]))
        return known[2] if known and known[1] == _use_of(tensors, group) else None

    def add(self, tensors: list[torch.Tensor], group: Any, call: _core.ParsedCall) -> None:
        key = id(tensors[0])
        forget = weakref.ref(tensors[0], lambda _: self._known.pop(key, None))
        self._known[key] = forget, _use_of(tensors, group), call


def _use_of(tensors: list[torch.Tensor], group: Any) -> tuple[Any, ...]:
    return len(tensors), tensors[0].shape, tensors[0].dtype, _describe(_torch.unboxed_group(group))
