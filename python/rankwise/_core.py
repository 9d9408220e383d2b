"""Calls the C functions of python/bindings/, in one section for each file there."""

import ctypes
import enum
import functools
import json
import os
import struct
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_char_p, c_int, c_void_p
from pathlib import Path
from typing import Any

StrPath = str | os.PathLike[str]


class Error(RuntimeError):
    """Bad input or a failed run."""

    __module__ = "rankwise"


# abi.h

_LIBRARY = Path(__file__).parent / "lib" / "librankwise_python.so"
if not _LIBRARY.exists():
    raise ImportError(
        f"{Path(__file__).parent} holds only the sources of rankwise: "
        "run your command through `./dev exec`, or install with `pip install .`"
    )
_holding_the_gil, _releasing_the_gil = ctypes.PyDLL(_LIBRARY), ctypes.CDLL(_LIBRARY)


class _Reply(ctypes.Structure):
    _fields_ = (("error", c_char_p), ("text", c_char_p), ("handle", c_void_p))


def _text(raw: bytes) -> str:
    """A message may quote a path or a name that is not UTF-8."""
    return raw.decode(errors="backslashreplace")


def _bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _json(value: object) -> bytes:
    return json.dumps(value).encode()


def unicode(text: str) -> str:
    """Spells out the lone surrogates that stand for bytes of a path, which JSON cannot hold."""
    return _bytes(text).decode()


def _raise_error(reply: Any, *call: Any) -> Any:
    if reply.error is not None:
        raise Error(_text(reply.error))
    return reply


def _function(name: str, *arguments: Any, is_slow: bool = False) -> Callable[..., _Reply]:
    function = (_releasing_the_gil if is_slow else _holding_the_gil)[f"rankwise_{name}"]
    function.argtypes, function.restype, function.errcheck = arguments, _Reply, _raise_error
    return function


class Tensor:
    """Where a tensor's values lie in host memory, for as long as `owner` lives."""

    __slots__ = ("_owner", "packed")

    def __init__(
        self, owner: object, dtype: str, address: int, shape: Sequence[int], strides: Sequence[int]
    ) -> None:
        self._owner = owner
        self.packed = _ADDRESS.pack(address) + _layout(dtype, shape, strides)


_ADDRESS = struct.Struct("P")


@functools.lru_cache(maxsize=1024)
def _layout(dtype: str, shape: Sequence[int], strides: Sequence[int]) -> bytes:
    return struct.pack(f"32s{1 + 2 * len(shape)}q", dtype.encode(), len(shape), *shape, *strides)


# process.cpp

__version__: str = _text(_function("version")().text)
_launched_rank = _function("launched_rank")


def launched_rank() -> tuple[int, int] | None:
    """The rank and world size that a launcher has given this process, in a job of several."""
    place = json.loads(_launched_rank().text)
    return (place[0], place[1]) if place else None


# record.cpp

_recording_open = _function("recording_open", c_char_p, c_int, c_int, c_bool)
_recording_add = _function("recording_add", c_void_p, c_char_p, c_char_p)
_recording_remark = _function("recording_remark", c_void_p, c_char_p)
_recording_flush = _function("recording_flush", c_void_p)
_recording_finish_step = _function("recording_finish_step", c_void_p, c_int)
_recording_end = _function("recording_end", c_void_p, c_int, c_char_p)
_recording_free = _function("recording_free", c_void_p)
_diff_recordings = _function("diff_recordings", *[c_char_p] * 4, is_slow=True)


class Ending(enum.IntEnum):
    FAILED = 1
    FINISHED = 2
    LIMIT = 3


class RecordingError(Error):
    """A recording could not be written, which is no fault of the program."""


class RecordingWriter:
    _handle = None

    def __init__(self, folder: StrPath, rank: int, world: int, filtered: bool) -> None:
        self._handle = _recording_open(os.fsencode(folder), rank, world, filtered).handle

    def __del__(self, free: Callable[..., object] = _recording_free) -> None:
        free(self._handle)

    def add(self, line: dict[str, Any], tensor: Tensor) -> None:
        self._write(_recording_add, _json(line), tensor.packed)

    def remark(self, **line: Any) -> None:
        self._write(_recording_remark, _json(line))

    def flush(self) -> None:
        self._write(_recording_flush)

    def finish_step(self, step: int) -> None:
        self._write(_recording_finish_step, step)

    def end(self, ending: Ending, reason: str) -> None:
        self._write(_recording_end, ending, _bytes(reason))

    def _write(self, function: Callable[..., object], *arguments: object) -> None:
        try:
            function(self._handle, *arguments)
        except Error as error:
            raise RecordingError(*error.args) from None


def diff_recordings(
    reference: StrPath,
    candidate: StrPath,
    calibrate: StrPath | None,
    ignore: Sequence[str],
    place: Sequence[str],
) -> tuple[dict[str, Any], str]:
    """The report, as `--json` has it and as text."""
    folders = map(os.fsencode, (reference, candidate, calibrate or ""))
    options = _json({"ignore": globs(ignore), "place": globs(place)})
    fields, text = json.loads(_diff_recordings(*folders, options).text)
    return fields, text


def globs(patterns: Sequence[str]) -> list[str]:
    """One string is one glob, and not a sequence of letters."""
    return [patterns] if isinstance(patterns, str) else list(patterns)


# check.cpp

_Runner = ctypes.CFUNCTYPE(c_bool, c_char_p)
_check = _function("check", c_char_p, _Runner, is_slow=True)
_store_put = _function("store_put", c_char_p, c_char_p, is_slow=True)
_sketch = _function("sketch", c_char_p, is_slow=True)
_follower_open = _function("follower_open", c_char_p, c_int)
_follower_sources = _function("follower_sources", c_void_p)
_follower_source = _function("follower_source", c_void_p, c_char_p, c_int)
_follower_state = _function("follower_state", c_void_p, c_char_p, c_int)
_follower_keeps_own = _function("follower_keeps_own", c_void_p, c_char_p, c_int, c_char_p)
_follower_recorded = _function("follower_recorded", c_void_p, c_char_p, c_char_p, c_int)
_follower_sketch_pieces = _function(
    "follower_sketch_pieces", c_void_p, c_char_p, c_char_p, c_int, c_char_p
)
_follower_is_optimized = _function("follower_is_optimized", c_void_p, c_char_p, c_int)
_follower_gradient = _function("follower_gradient", c_void_p, c_char_p, c_int)
_follower_settings = _function("follower_settings", c_void_p, c_char_p, c_int, c_char_p)
_follower_optimizer_state = _function("follower_optimizer_state", c_void_p, *[c_char_p] * 3)
_follower_begin_pass = _function("follower_begin_pass", c_void_p, c_int, c_char_p, c_char_p)
_follower_draw = _function("follower_draw", c_void_p, c_char_p)

Values = dict[str, Any]
"""The dtype, shape and address of contiguous values, which last until the next such reply."""


def _parsed(reply: _Reply) -> Any:
    return json.loads(reply.text)


def check(
    options: dict[str, Any], run: Callable[[dict[str, Any]], bool]
) -> tuple[dict[str, Any], str]:
    """The report, as `--json` has it and as text. `run` must not raise."""
    fields, text = _parsed(_check(_json(options), _Runner(lambda given: run(json.loads(given)))))
    return fields, text


def store_put(store: StrPath, tensor: Tensor) -> dict[str, Any]:
    """Its digest, dtype and shape. With no `store`, nothing is written."""
    return dict(_parsed(_store_put(os.fsencode(store), tensor.packed)))


def sketch(tensor: Tensor) -> Values:
    return dict(_parsed(_sketch(tensor.packed)))


class Follower:
    """What one rank of the reference takes from the candidate. It lasts as long as the process."""

    def __init__(self, settings: dict[str, Any], rank: int) -> None:
        self._handle = _follower_open(_json(settings), rank).handle

    def sources(self) -> Any:
        return _parsed(_follower_sources(self._handle))

    def source(self, name: str, index: int) -> Any:
        return _parsed(_follower_source(self._handle, _bytes(name), index))

    def state(self, name: str, step: int) -> Any:
        return _parsed(_follower_state(self._handle, _bytes(name), step))

    def keeps_own(self, name: str, step: int, own: Tensor) -> Any:
        return _parsed(_follower_keeps_own(self._handle, _bytes(name), step, own.packed))

    def recorded(self, name: str, role: str, step: int) -> Any:
        return _parsed(_follower_recorded(self._handle, _bytes(name), _bytes(role), step))

    def sketch_pieces(self, name: str, slot: str, step: int, values: Tensor) -> Any:
        arguments = _bytes(name), _bytes(slot), step, values.packed
        sums = _parsed(_follower_sketch_pieces(self._handle, *arguments))
        return [[float("nan") if value is None else value for value in sketch] for sketch in sums]

    def is_optimized(self, name: str, step: int) -> Any:
        return _parsed(_follower_is_optimized(self._handle, _bytes(name), step))

    def gradient(self, name: str, step: int) -> Any:
        return _parsed(_follower_gradient(self._handle, _bytes(name), step))

    def settings(self, name: str, step: int, own: dict[str, Any]) -> Any:
        return _parsed(_follower_settings(self._handle, _bytes(name), step, _json(own)))

    def optimizer_state(self, name: str, slot: str, shape: Sequence[int]) -> Any:
        arguments = _bytes(name), _bytes(slot), _json(shape)
        return _parsed(_follower_optimizer_state(self._handle, *arguments))

    def begin_pass(self, step: int, rows: Tensor | None, keys: list[float]) -> Any:
        packed = rows.packed if rows else None
        return _parsed(_follower_begin_pass(self._handle, step, packed, _json(keys)))

    def draw(self, request: dict[str, Any]) -> Any:
        return _parsed(_follower_draw(self._handle, _json(request)))


# testing.cpp

_TOLERANCE = struct.Struct("dd??")
_mismatch = _function("mismatch", c_char_p, c_char_p, c_char_p, is_slow=True)
_pair_leaves = _function("pair_leaves", c_char_p, c_char_p, c_int, c_int)
_fingerprint = _function("fingerprint", c_char_p, is_slow=True)
_odd_ones_out = _function("odd_ones_out", c_char_p, c_char_p)
_listed = _function("listed", c_char_p)

Node = tuple[str, bool, list[tuple[str, str, int]]] | None
"""A container's kind, whether it is a sequence, and each child's key, step and node."""


def mismatch(
    actual: Tensor, expected: Tensor, rtol: float | None, atol: float | None, equal_nan: bool
) -> str | None:
    if (rtol is None) != (atol is None):
        raise Error(f"rtol is {rtol} and atol is {atol}: give both, or neither")
    tolerance = _TOLERANCE.pack(rtol or 0, atol or 0, rtol is not None, equal_nan)
    text = _mismatch(actual.packed, expected.packed, tolerance).text
    return None if text is None else _text(text)


def pair_leaves(
    nodes: list[Node], path: str, actual: int, expected: int
) -> list[tuple[str, int, int, str | None]]:
    """Paths, each with the two nodes to compare there, or with how the structures differ."""
    pairs: list[Any] = json.loads(_pair_leaves(_json(nodes), _bytes(path), actual, expected).text)
    return pairs


def fingerprint(tensor: Tensor) -> str:
    return _text(_fingerprint(tensor.packed).text)


def odd_ones_out(fingerprints: list[str], ranks: list[int]) -> list[str]:
    return list(json.loads(_odd_ones_out(_json(fingerprints), _json(ranks)).text))


def listed(failures: list[str]) -> str:
    return _text(_listed(_json([unicode(failure) for failure in failures])).text)


# trace.cpp

_traced_operators = _function("traced_operators")
_trace_open = _function("trace_open", c_char_p, c_int, c_int)
_trace_close = _function("trace_close", c_void_p, c_bool)
_call_parse = _function("call_parse", c_char_p)
_parsed_call_free = _function("parsed_call_free", c_void_p)
_call_announce = _function("call_announce", c_void_p, c_char_p)
_call_mark = _function("call_mark", c_void_p, c_int, c_char_p)
_call_set_source = _function("call_set_source", c_void_p, c_int)
_call_free = _function("call_free", c_void_p)
_call_describe = _function("call_describe", c_void_p, c_char_p)


class Status(enum.IntEnum):
    STARTED = 0
    PROMISED = 1
    WAITING = 2
    DONE = 3
    FAILED = 4
    REFUSED = 5


def traced_operators() -> list[str]:
    return list(json.loads(_traced_operators().text))


class TraceSession:
    """Without a rank, the log is opened by the first call. A `world` of 0 is unknown."""

    def __init__(self, folder: StrPath, rank: int | None, world: int) -> None:
        self._handle = _trace_open(os.fsencode(folder), -1 if rank is None else rank, world).handle

    def close(self, raised: bool) -> None:
        handle, self._handle = self._handle, None
        if handle is not None:
            _trace_close(handle, raised)


class ParsedCall:
    """An operator's arguments and group, for any number of calls."""

    handle = None

    def __init__(self, call: dict[str, Any]) -> None:
        self.handle = _call_parse(_json(call)).handle

    def __del__(self, free: Callable[..., object] = _parsed_call_free) -> None:
        free(self.handle)

    def describe(self, frames: str) -> tuple[str, str, list[str]]:
        """Its operation, a summary and its frames, safe to print."""
        op, summary, lines = json.loads(_call_describe(self.handle, _bytes(frames)).text)
        return op, summary, lines


class TracedCall:
    """A call's entries in the open logs."""

    _handle = None

    def __init__(self, call: ParsedCall, frames: str) -> None:
        self._handle = _call_announce(call.handle, _bytes(frames)).handle

    def __del__(self, free: Callable[..., object] = _call_free) -> None:
        free(self._handle)

    def mark(self, status: Status, error: Exception | None = None) -> None:
        _call_mark(self._handle, status, b"" if error is None else _bytes(str(error).strip()))

    def set_source(self, local_rank: int) -> None:
        _call_set_source(self._handle, local_rank)
