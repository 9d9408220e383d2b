"""The ways in which data comes into a program that no torch function shows."""

import contextlib
import numbers
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sized
from typing import Any

import torch
import torch.distributed as dist
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils.data import default_collate

from rankwise import _torch
from rankwise._check.ledger import Ledger
from rankwise._check.operation import EXCHANGES
from rankwise._check.origins import Fetch
from rankwise._check.places import here
from rankwise._check.provenance import Provenance
from rankwise._check.taint import Taint
from rankwise._check.trails import Trails
from rankwise._intercept import intercept
from rankwise._program.tensors import tensors_in


class Intake:
    def __init__(
        self,
        provenance: Provenance,
        ledger: Ledger,
        taint: Taint,
        trails: Trails,
        is_on: Callable[[], bool],
    ) -> None:
        self.in_loader = False
        """Whether the training thread is making a DataLoader's batch."""
        self.epochs = 0
        """How often a DataLoader has run out."""
        self._provenance, self._ledger = provenance, ledger
        self._taint, self._trails, self._is_on = taint, trails, is_on
        self._thread = threading.get_ident()
        self._indices: weakref.WeakKeyDictionary[Any, deque[Any]] = weakref.WeakKeyDictionary()
        """Of the batches that each DataLoader has asked for, and not yet handed over."""
        self._has_drawn = False
        """Since the latest batch's indices were chosen."""

    def attach(self, stack: contextlib.ExitStack) -> None:
        intercept(stack, *_torch.loader_next(), self._load)
        intercept(stack, *_torch.loader_start(), self._start)
        intercept(stack, *_torch.loader_indices(), self._sample)
        intercept(stack, torch, "from_numpy", self._from_numpy)
        intercept(stack, torch, "save", self._save)
        collectives = ("all_reduce", "reduce", "broadcast", "gather", *EXCHANGES)
        for name in () if _torch.modes_see_collectives() else vars(dist).keys() & collectives:
            intercept(stack, dist, name, _through_modes)
        intercept(stack, dist, "all_gather_object", self._gather)
        intercept(stack, torch.utils, "swap_tensors", self._swap)

    def drew(self) -> None:
        self._has_drawn = True

    def outside_provenance(self) -> contextlib.AbstractContextManager[None]:
        is_own_thread = threading.get_ident() == self._thread
        return self._provenance.paused() if is_own_thread else contextlib.nullcontext()

    @contextlib.contextmanager
    def _in_a_loader(self) -> Iterator[None]:
        with self.outside_provenance():
            self.in_loader = threading.get_ident() == self._thread
            try:
                yield
            finally:
                self.in_loader = False

    def _start(self, start: Callable[..., None], /, *args: Any) -> None:
        """It draws a seed for its workers, which steers nothing else."""
        is_busy = not self._is_on() or self.in_loader
        with contextlib.nullcontext() if is_busy else self._in_a_loader():
            start(*args)

    def _sample(self, sample: Callable[[Any], Any], loader: Any, /) -> Any:
        indices = sample(loader)
        self._has_drawn = False
        if self._is_on():
            self._indices.setdefault(loader, deque()).append(indices)
        return indices

    def _load(self, load: Callable[[Any], Any], loader: Any, /) -> Any:
        if not self._is_on() or self.in_loader:
            return load(loader)
        with self._in_a_loader():
            try:
                batch = load(loader)
            except StopIteration:
                self.epochs += 1
                self._trails.loader_ran_out()
                raise
        indices = (self._indices.get(loader) or deque([None])).popleft()
        is_own_collator = _torch.collator_of(loader) not in (None, default_collate)
        with _torch.unobserved():
            return self._ledger.loaded(
                batch,
                _torch.dataset_of(loader),
                Fetch(_integers_in(indices), self._has_drawn, _torch.has_workers(loader)),
                listed_rows=len(indices) if is_own_collator and isinstance(indices, Sized) else 0,
                is_one_example=isinstance(indices, numbers.Integral),
            )

    def _from_numpy(self, convert: Callable[[Any], torch.Tensor], array: Any, /) -> torch.Tensor:
        tensor = convert(array)
        if self._taint.may_be_drawn(array):
            with _torch.unobserved():
                self._taint.mark(tensor)
        elif not self._provenance.is_paused:
            self._ledger.imported(tensor)
        return tensor.detach()

    def _save(self, save: Callable[..., None], /, obj: Any, *args: Any, **kwargs: Any) -> None:
        with _torch.unobserved():
            for _, tensor in tensors_in(obj) if self._taint.digest is not None else ():
                self._taint.exported(tensor)
        save(obj, *args, **kwargs)

    def _gather(self, gather: Callable[..., Any], /, object_list: Any, *a: Any, **k: Any) -> Any:
        result = gather(object_list, *a, **k)
        self._trails.gathered_objects(object_list, here())
        return result

    def _swap(self, swap: Callable[..., None], /, t1: torch.Tensor, t2: torch.Tensor) -> None:
        """torch refuses to swap a tensor to which anything refers, even weakly."""
        self._ledger.forget(t1)
        self._ledger.forget(t2)
        swap(t1, t2)


def _integers_in(indices: object) -> list[int]:
    listed = indices if isinstance(indices, list) else [indices]
    return [int(index) for index in listed if isinstance(index, numbers.Integral)]


def _through_modes(collective: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if has_torch_function(args[:1]):
        return handle_torch_function(collective, args[:1], *args, **kwargs)
    return collective(*args, **kwargs)
