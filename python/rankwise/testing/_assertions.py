"""Assertions on tensors, models and nested values: |a - b| <= atol + rtol * |b|."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from rankwise import _core
from rankwise._host_memory import in_host_memory
from rankwise.testing._trees import Rules, local, plain, require_none

__tracebackhide__ = True

Tolerances = dict[torch.dtype, tuple[float, float]]

_EXACT = Rules(rtol=0, atol=0, check_dtype=False, check_device=False, exact_leaves=True)
_BLUNT = Rules(rtol=1e-3, atol=1e-1)
_LOOSE: Tolerances = {
    torch.float32: (1e-5, 1e-8),
    torch.float16: (5e-2, 5e-4),
    torch.bfloat16: (4e-3, 4e-3),
}


def assert_close(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """`torch.testing.assert_close`, in one pass without temporaries, listing every difference."""
    if (rtol is None) != (atol is None):
        raise ValueError(f"rtol is {rtol} and atol is {atol}: give both, or neither")
    failures = Rules(
        rtol=rtol,
        atol=atol,
        equal_nan=equal_nan,
        check_device=check_device,
        check_dtype=check_dtype,
        check_layout=check_layout,
        check_stride=check_stride,
        allow_subclasses=allow_subclasses,
    ).differences(actual, expected)
    if failures and msg is not None:
        raise AssertionError(msg if isinstance(msg, str) else msg(_core.listed(failures)))
    require_none(failures)


def _as_tensors(a: Any, b: Any) -> tuple[Any, Any]:
    """A number beside a tensor takes the tensor's precision, as it does in `a == b`."""

    def beside(value: Any, other: Any) -> Any:
        if isinstance(value, int | float | complex) and isinstance(other, torch.Tensor):
            return torch.tensor(value, dtype=torch.result_type(other, value))
        if isinstance(value, np.ndarray | np.generic) and isinstance(other, torch.Tensor):
            return torch.from_numpy(np.array(value))
        return value

    return beside(a, b), beside(b, a)


def assert_equal(a: Any, b: Any) -> None:
    """The shapes and all elements are equal."""
    _EXACT.require(*_as_tensors(a, b))


def assert_not_equal(a: Any, b: Any) -> None:
    """The shapes are equal, and some element is not."""
    a, b = _as_tensors(a, b)
    failures = _EXACT.differences(a, b)
    if not failures:
        raise AssertionError("all elements are equal")
    if getattr(a, "shape", None) != getattr(b, "shape", None):
        require_none(failures)


def assert_close_loose(a: Any, b: Any, rtol: float = 1e-3, atol: float = 1e-3) -> None:
    """Close, with the same shape and dtype."""
    assert_close(a, b, rtol=rtol, atol=atol)


def rounded_to(dtype: torch.dtype, tolerances: Tolerances) -> Rules:
    """A dtype that the table lacks gets torch's default."""
    rtol, atol = tolerances.get(dtype, (None, None))
    return Rules(rtol, atol, check_dtype=False, check_device=False, cast=dtype, exact_leaves=True)


def loose_close(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype = torch.float32) -> bool:
    """Whether the two, cast to `dtype`, are within its tolerance."""
    return not rounded_to(dtype, _LOOSE).differences(a.to(dtype), b.to(dtype))


def assert_loose_close(
    a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype = torch.float32, name: str = ""
) -> None:
    """`loose_close`, as an assertion."""
    rounded_to(dtype, _LOOSE).require(a.to(dtype), b.to(dtype), name)


def tensor_equal(A: torch.Tensor, B: torch.Tensor) -> bool:
    """Within rtol 1e-3 and atol 0.1, which any two tensors of small values are."""
    return not _BLUNT.differences(A, B)


def check_equal(A: torch.Tensor, B: torch.Tensor) -> None:
    """`tensor_equal`, as an assertion."""
    _BLUNT.require(A, B)


def _chunks_of_rank(
    tensor: torch.Tensor, dims: list[int], rank: int, ranks: int
) -> Iterator[torch.Tensor]:
    """The rank's chunk under each way to lay the ranks out, row-major, along `dims`."""
    if not dims:
        yield from [tensor] * (ranks == 1)
        return
    for count in (n for n in range(2, ranks + 1) if ranks % n == 0):
        index, inner_rank = divmod(rank, ranks // count)
        chunks = tensor.chunk(count, dims[0])
        chunk = chunks[index] if index < len(chunks) else tensor.narrow(dims[0], 0, 0)
        yield from _chunks_of_rank(chunk, dims[1:], inner_rank, ranks // count)


def tensor_shard_equal(
    tensor: torch.Tensor, shard: torch.Tensor, rank: int | None, world_size: int | None
) -> bool:
    """Whether `shard` is `tensor_equal` to the whole, or to this rank's `torch.chunk` of it."""
    if tensor.shape == shard.shape or tensor.ndim != shard.ndim:
        return tensor_equal(tensor, shard)
    rank = dist.get_rank() if rank is None else rank
    world_size = dist.get_world_size() if world_size is None else world_size
    if not 0 <= rank < world_size:
        raise ValueError(f"rank {rank} is not one of {world_size}: ranks count from 0")
    dims = [dim for dim in range(tensor.ndim) if tensor.size(dim) != shard.size(dim)]
    return any(
        tensor_equal(part, shard) for part in _chunks_of_rank(tensor, dims, rank, world_size)
    )


def assert_equal_in_group(
    tensor: torch.Tensor, process_group: dist.ProcessGroup | None = None
) -> None:
    """All ranks hold the same bits. Sends only checksums, and fails on all, naming the odd ones."""
    ranks = dist.get_process_group_ranks(process_group or dist.group.WORLD)
    fingerprints = [""] * len(ranks)
    own = _core.fingerprint(in_host_memory(plain(local(tensor))))
    dist.all_gather_object(fingerprints, own, process_group)
    require_none(_core.odd_ones_out(fingerprints, ranks))


def check_model_equal(model1: torch.nn.Module, model2: torch.nn.Module, dtype: torch.dtype) -> None:
    """The same state keys, with `loose_close` parameters and buffers; integers must be equal."""
    rounded_to(dtype, _LOOSE).require(model1.state_dict(), model2.state_dict())


def check_state_dict_equal(
    d1: Any, d2: Any, ignore_device: bool = True, ignore_dtype: bool = False
) -> None:
    """The same structure, with tensors within 1e-3 / 1e-3 and other leaves equal."""
    Rules(
        rtol=1e-3,
        atol=1e-3,
        check_device=not ignore_device,
        check_dtype=not ignore_dtype,
        cast="narrower" if ignore_dtype else None,
        exact_leaves=True,
    ).require(d1, d2)


def check_state_dict_equal_pytree(d1: Any, d2: Any, ignore_device: bool = True) -> None:
    """The same as `check_state_dict_equal`."""
    check_state_dict_equal(d1, d2, ignore_device)


def assert_hf_output_close(
    out1: Any,
    out2: Any,
    ignore_keys: Collection[str] | None = None,
    track_name: str = "",
    atol: float = 1e-5,
    rtol: float = 1e-5,
) -> None:
    """Two model outputs are close, but for `ignore_keys` at any depth."""
    ignored = [ignore_keys] if isinstance(ignore_keys, str) else ignore_keys or ()
    Rules(rtol, atol, exact_leaves=True, ignore_keys=ignored).require(out1, out2, track_name)
