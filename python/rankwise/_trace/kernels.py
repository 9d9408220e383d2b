"""Kernels on the dispatcher's BackendSelect key, which every call on a process group passes."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from rankwise import _core, _torch
from rankwise._core import Status
from rankwise._intercept import intercept
from rankwise._trace.arguments import Buckets, read_call
from rankwise._trace.completion import Completion, PendingCall, is_argument_check
from rankwise._trace.groups import trace_new_group
from rankwise._trace.stack import current_stack

Listener = Callable[[_core.ParsedCall, str], None]

_WAITS = ("wait_tensor", "wait_tensors")

# The dispatcher takes one kernel a key, so all users of this process share them.
_lock = threading.RLock()
_users: list[Listener | None] = []
_installed = contextlib.ExitStack()
_buckets = Buckets()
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
    intercept(stack, *_torch.group_making(), trace_new_group)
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
    keys, is_meta, on_device = op.read_keys(keys)
    if is_meta:  # a compiler that traces the program sends nothing
        return op.redispatch(keys, *args, **kwargs)
    completion.poll()
    stack, caller = current_stack()
    may_be_bucket = stack.is_from_autograd and name == "allreduce_"
    bucket = _buckets.find(args[0], args[1]) if may_be_bucket else None
    if (call := bucket) is None:
        arguments = op.defaults | dict(zip(op.argument_names, args, strict=False)) | kwargs
        call = read_call(name, arguments, stack, caller, on_device)
        if may_be_bucket:
            _buckets.add(args[0], args[1], call)
    for listener in filter(None, _users):
        listener(call, stack.frames)
    traced = _core.TracedCall(call, stack.frames)

    if not op.returns_work:
        traced.mark(Status.WAITING)
    try:
        result = op.redispatch(keys, *args, **kwargs)
    except Exception as error:
        is_refused = op.returns_work and is_argument_check(error)
        traced.mark(Status.REFUSED if is_refused else Status.FAILED, error)
        raise
    boxed = result[-1] if isinstance(result, tuple) else result
    work = None if boxed is None else _torch.unboxed_work(boxed)
    if work is None:
        traced.mark(Status.PROMISED if on_device and op.returns_work else Status.DONE)
        return result

    pending = PendingCall(traced, on_device, from_any_rank=name == "recv_any_source_")
    if bucket is not None:
        completion.follow_by_polling(work, pending)
        return result
    completion.follow_work(work, pending)
    if not stack.is_from_torch_distributed:
        completion.follow_outputs(_flattened(args[0]), pending)
        if not stack.is_from_operator and "tag" not in op.argument_names:
            completion.follow_by_polling(work, pending)
    return result


def _wait_for_tensors(
    completion: Completion, name: str, op: _torch.Operator, keys: Any, /, tensors: Any
) -> Any:
    keys, is_meta, _ = op.read_keys(keys)
    wait = functools.partial(op.redispatch, keys, tensors)
    return wait() if is_meta else completion.wait_for_tensors(_flattened(tensors), wait)


def _flattened(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _flattened(item)]
    return [value]
