"""Runs a script as `python SCRIPT` would, and records or traces it."""

import argparse
import builtins
import contextlib
import os
import sys
import types
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path

from rankwise._core import Error
from rankwise._intercept import intercept
from rankwise._record import DEFAULT_STEPS, record
from rankwise._record.recorder import Recorder
from rankwise._record.variants import in_float64, without_dropout
from rankwise._trace import trace_program


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m rankwise.run", description=__doc__, allow_abbrev=False
    )
    add = parser.add_argument
    add("--record", metavar="DIR", help="record the run there, for `rankwise diff`")
    add("--trace", metavar="DIR", help="log every collective there, for `rankwise explain`")
    add("--float64", action="store_true", help="widen the model, once built, and its inputs")
    add("--no-dropout", action="store_true", help="turn dropout off")
    add("--record-steps", type=int, default=DEFAULT_STEPS, metavar="N", help="default: %(default)s")
    add("--only", action="append", default=[], metavar="GLOB", help="record only these names")
    add("--skip", action="append", default=[], metavar="GLOB", help="do not record these names")
    add("--no-activations", action="store_true", help="do not record modules' outputs")
    add("script", metavar="SCRIPT")
    add("arguments", metavar="ARGS", nargs=argparse.REMAINDER, help="the script's own")
    return parser


def _enter_tools(stack: contextlib.ExitStack, options: argparse.Namespace) -> None:
    if options.trace is not None:
        stack.enter_context(trace_program(options.trace))
    if options.record is not None:
        recording = record(
            options.record,
            steps=options.record_steps,
            only=options.only,
            skip=options.skip,
            activations=not options.no_activations,
        )
        stack.enter_context(recording)
        intercept(stack, os, "_exit", _close_and_exit)
    # These come last, so that the recording sees what they have changed.
    if options.float64:
        stack.enter_context(in_float64())
    if options.no_dropout:
        stack.enter_context(without_dropout())


def _close_and_exit(exit_now: Callable[[int], None], status: int) -> None:
    """Scripts leave by os._exit to avoid waiting for their process group."""
    if Recorder.current is not None:
        Recorder.current.close(f"it exited with status {status}" if status else None)
    exit_now(status)


def _run_as_main(script: str, source: bytes, arguments: list[str]) -> None:
    # Unlike runpy, this leaves the script as __main__ for its threads and exit handlers.
    path = os.path.abspath(script)
    module = types.ModuleType("__main__")
    vars(module).update(
        __file__=path,
        __cached__=None,
        __builtins__=builtins,
        __loader__=SourceFileLoader("__main__", path),
    )
    sys.argv = [script, *arguments]
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):  # -P came in 3.11
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    sys.modules["__main__"] = module
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))


def _main() -> int:
    parser = _parser()
    options = parser.parse_args()
    # argparse drops a "--" that follows the script, which is the script's to interpret.
    arguments = sys.argv[len(sys.argv) - len(options.arguments) :]
    if sys.argv[-len(arguments) - 1] == "--" != options.script:
        arguments.insert(0, "--")
    try:
        source = Path(options.script).read_bytes()
    except OSError as error:
        parser.error(f"cannot read the script {options.script!r}: {error.strerror}")
    stack = contextlib.ExitStack()
    try:
        _enter_tools(stack, options)
    except Error as error:
        print(f"rankwise.run: {error}", file=sys.stderr)
        return 2
    with stack:
        _run_as_main(options.script, source, arguments)
    return 0


if __name__ == "__main__":
    sys.exit(_main())
