"""Kernels on the dispatcher's BackendSelect key, which every call on a process group passes."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rankwise import _core, _torch
from rankwise._core import Status
from rankwise._trace.completion import Completion, PendingCall, is_argument_check
from rankwise._trace.stack import Stack

Listener = Callable[[_core.ParsedCall, str], None]

_WAITS = ("wait_tensor", "wait_tensors")

# The dispatcher takes one kernel a key, so all users of this process share them.
_lock = threading.RLock()
_users: list[Listener | None] = []
_installed = contextlib.ExitStack()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@contextlib.contextmanager
def intercepting(listener: Listener | None = None) -> Iterator[None]:
    """Announces every call to the open logs, and to `listener` with its frames."""
    with _lock:
        if not _users:
            with contextlib.ExitStack() as stack:
                _install(stack)
                _installed.push(stack.pop_all())
        _users.append(listener)
    try:
        yield
    finally:
        with _lock:
            _users.remove(listener)
            if not _users:
                _installed.close()


def _install(stack: contextlib.ExitStack) -> None:
    completion = Completion()
    stack.callback(completion.poll)
    for name, method in completion.work_methods().items():
        stack.callback(setattr, dist.Work, name, vars(dist.Work)[name])
        setattr(dist.Work, name, _never_compiled(method))
    for namespace, names, kernel in (
        ("c10d", _core.traced_operators(), _start_call),
        (_torch.FUNCTIONAL_NAMESPACE, _WAITS, _wait_for_tensors),
    ):
        library = _torch.library(namespace, stack)
        for name in names:
            if (overloads := getattr(getattr(torch.ops, namespace), name, None)) is not None:
                operator = _torch.Operator(overloads.default)
                bound = functools.partial(_never_compiled(kernel), completion, name, operator)
                library.impl(name, bound, "BackendSelect", with_keyset=True)


def _never_compiled(function: Callable[..., Any]) -> Any:
    """Inside a compiled function, torch would take ours for the user's code."""
    return torch.compiler.disable(function)  # type: ignore[no-untyped-call]


def _start_call(
    completion: Completion, name: str, op: _torch.Operator, keys: Any, /, *args: Any, **kwargs: Any
) -> Any:
    keys = keys & op.keys_below
    if keys.has(op.meta_key):  # a compiler that traces the program sends nothing
        return op.redispatch(keys, *args, **kwargs)
    completion.poll()
    stack = Stack()
    arguments = op.defaults | dict(zip(op.argument_names, args, strict=False)) | kwargs
    on_device = not keys.has(op.cpu_key)
    call = _read_call(name, arguments, stack, on_device)
    for listener in filter(None, _users):
        listener(call, stack.frames)
    traced = _core.TracedCall(call, stack.frames)

    if not op.returns_work:
        traced.mark(Status.WAITING)
    try:
        result = op.redispatch(keys, *args, **kwargs)
    except Exception as error:
        is_refused = op.returns_work and is_argument_check(error)
        traced.mark(Status.REFUSED if is_refused else Status.FAILED)
        raise
    boxed = result[-1] if isinstance(result, tuple) else result
    work = None if boxed is None else _torch.unboxed_work(boxed)
    if work is None:
        if not (on_device and op.returns_work):
            traced.mark(Status.DONE)
        return result

    is_message = "tag" in arguments
    pending = PendingCall(traced, on_device, from_any_rank=name == "recv_any_source_")
    completion.follow_work(work, pending)
    if not stack.is_from_torch_distributed:
        completion.follow_outputs(_flattened(args[0]), pending)
        if not stack.is_from_operator and not is_message:
            completion.follow_by_polling(work, pending)
    return result


def _wait_for_tensors(
    completion: Completion, name: str, op: _torch.Operator, keys: Any, /, tensors: Any
) -> Any:
    keys = keys & op.keys_below
    wait = functools.partial(op.redispatch, keys, tensors)
    return (
        wait() if keys.has(op.meta_key) else completion.wait_for_tensors(_flattened(tensors), wait)
    )


def _read_call(
    name: str, arguments: dict[str, Any], stack: Stack, on_device: bool
) -> _core.ParsedCall:
    outline = {key: _outline(value) for key, value in arguments.items()}
    if "reduce_op" in arguments:
        outline["reduce_op"] = (_torch.reduce_op_number(arguments["reduce_op"], stack.caller),)
    if "async_op" not in arguments:
        is_async = not stack.in_blocking_message if "tag" in arguments else stack.asks_for_async()
        outline["async_op"] = (is_async,)
    group = _describe(_torch.unboxed_group(arguments["process_group"]))
    return _parse(name, tuple(outline.items()), group, on_device)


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


def _flattened(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _flattened(item)]
    return [value]
