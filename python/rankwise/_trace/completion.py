"""Notes when a rank waits for a call, and how that ends.

Python waits on a Work, and functional collectives on a tensor: both are intercepted. A wait in C++,
as in DDP's reducer, cannot be seen, so such calls are polled when the next one starts. No callback
runs on the transport's threads, which would then need the GIL, even while Python shuts down.
"""

import collections
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from rankwise import _torch
from rankwise._core import Status, TracedCall

# Gloo's own errors start with a place in its source. Python gets them as plain RuntimeErrors too.
_FROM_TRANSPORT = re.compile(r"^\[[^]]+:\d+\]|timed out|timeout", re.IGNORECASE | re.MULTILINE)


def is_argument_check(error: Exception) -> bool:
    """Whether a backend raised this for a call's arguments, and not for its transport."""
    return not isinstance(error, dist.DistError) and not _FROM_TRANSPORT.search(str(error))


@dataclass
class PendingCall:
    traced: TracedCall
    on_device: bool
    """There a wait only orders streams, and asking for the end would break a graph's capture."""
    from_any_rank: bool
    has_ended: bool = False
    outputs: list[int] = field(default_factory=list)
    """The addresses under which it is known to `wait_tensor`."""


class Completion:
    def __init__(self) -> None:
        self._by_work: weakref.WeakKeyDictionary[Any, PendingCall] = weakref.WeakKeyDictionary()
        self._by_output: dict[int, PendingCall] = {}
        self._polled: collections.deque[tuple[Any, PendingCall]] = collections.deque()
        self._polling = threading.Lock()
        # While its Python object lives, torch gives the caller that same one.
        self._latest = threading.local()
        self._wait, self._is_completed = dist.Work.wait, dist.Work.is_completed
        self._get_future = dist.Work.get_future

    def follow_work(self, work: Any, call: PendingCall) -> None:
        self._latest.work = work
        self._by_work[work] = call

    def follow_outputs(self, outputs: Iterable[torch.Tensor], call: PendingCall) -> None:
        call.outputs = list(_addresses(outputs))
        self._by_output.update(dict.fromkeys(call.outputs, call))

    def follow_by_polling(self, work: Any, call: PendingCall) -> None:
        call.traced.mark(Status.PROMISED)
        if not call.on_device:
            self._polled.append((work, call))

    def poll(self) -> None:
        """Calls end nearly in order, so this stops at the first that has not."""
        if not self._polled or not self._polling.acquire(blocking=False):
            return
        try:
            while self._polled:
                work, call = self._polled[0]
                if not call.has_ended and not self._note_if_completed(work, call):
                    break
                self._polled.popleft()
        finally:
            self._polling.release()

    def wait_for_tensors(self, tensors: Iterable[torch.Tensor], wait: Callable[[], Any]) -> Any:
        found = [self._by_output.get(address) for address in _addresses(tensors)]
        result = self._wait_for(calls := [call for call in found if call], wait)
        for call in calls:
            self._end(call, Status.PROMISED if call.on_device else Status.DONE)
        return result

    def work_methods(self) -> dict[str, Callable[..., Any]]:
        """What to put in place of the methods of Work."""

        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            if (call := self._by_work.get(work)) is None:
                return self._wait(work, *args, **kwargs)
            self._latest.work = None
            completed = self._wait_for([call], self._wait, work, *args, **kwargs)
            if completed and call.from_any_rank:
                call.traced.set_source(_torch.source_rank(work))
            status = Status.DONE if completed else Status.STARTED
            self._end(call, Status.PROMISED if call.on_device else status)
            return completed

        def is_completed(work: Any) -> bool:
            if (call := self._by_work.get(work)) is None:
                return self._is_completed(work)
            # A rank that polls is waiting too, though it may do other things between polls.
            call.traced.mark(Status.PROMISED)
            return self._note_if_completed(work, call)

        def get_future(work: Any) -> Any:
            future = self._get_future(work)
            if (call := self._by_work.get(work)) is not None:
                self.follow_by_polling(work, call)
            return future

        return {"wait": wait, "is_completed": is_completed, "get_future": get_future}

    def _note_if_completed(self, work: Any, call: PendingCall) -> bool:
        if not self._is_completed(work):
            return False
        try:
            if not call.on_device:
                self._wait(work)  # only a wait tells an error, which the program meets in its own
        except Exception as error:
            self._end_with(call, error)
        else:
            self._end(call, Status.DONE)
        return True

    def _wait_for(
        self, calls: list[PendingCall], wait: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        for call in calls:
            call.traced.mark(Status.WAITING)
        try:
            return wait(*args, **kwargs)
        except Exception as error:
            for call in calls:
                self._end_with(call, error)
            raise

    def _end_with(self, call: PendingCall, error: Exception) -> None:
        # Gloo turns down a dtype or a reduce op only once the call has its number. That ends the
        # call and leaves the group whole, so a program may catch the error and go on.
        self._end(call, Status.DONE if is_argument_check(error) else Status.FAILED, error)

    def _end(self, call: PendingCall, status: Status, error: Exception | None = None) -> None:
        call.traced.mark(status, error)
        call.has_ended = True
        for address in call.outputs:
            if self._by_output.get(address) is call:
                self._by_output.pop(address, None)


def _addresses(tensors: Iterable[torch.Tensor]) -> Iterator[int]:
    for tensor in tensors:
        if tensor.layout == torch.strided and tensor.numel() > 0:
            yield tensor.untyped_storage().data_ptr()
