"""Runs a script as `python SCRIPT` would, and records or traces it."""

import argparse
import builtins
import contextlib
import importlib.util
import os
import runpy
import sys
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path

from rankwise._core import Error, RecordingError
from rankwise._record import DEFAULT_STEPS
from rankwise._record.program import Options, enter_as_parent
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
    add("-m", action="store_true", dest="is_module", help="SCRIPT is a module, as for python -m")
    add("script", metavar="SCRIPT")
    add("arguments", metavar="ARGS", nargs=argparse.REMAINDER, help="the script's own")
    return parser


def _enter_tools(stack: contextlib.ExitStack, options: argparse.Namespace) -> None:
    if options.trace is not None:
        stack.enter_context(trace_program(options.trace))
    enter_as_parent(
        stack,
        Options(
            options.record and os.path.join(os.getcwd(), options.record),
            options.record_steps,
            options.only,
            options.skip,
            not options.no_activations,
            options.float64,
            not options.no_dropout,
        ),
    )


def _run_module_as_main(name: str, arguments: list[str]) -> None:
    sys.argv = [name, *arguments]
    runpy.run_module(name, run_name="__main__", alter_sys=True)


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
    if options.is_module and importlib.util.find_spec(options.script.partition(".")[0]) is None:
        parser.error(f"there is no module {options.script!r}")
    try:
        source = b"" if options.is_module else Path(options.script).read_bytes()
    except OSError as error:
        parser.error(f"cannot read the script {options.script!r}: {error.strerror}")
    stack = contextlib.ExitStack()
    try:
        _enter_tools(stack, options)
    except Error as error:
        print(f"rankwise.run: {error}", file=sys.stderr)
        return 2
    try:
        with stack:
            if options.is_module:
                _run_module_as_main(options.script, arguments)
            else:
                _run_as_main(options.script, source, arguments)
    except RecordingError as error:
        print(f"rankwise.run: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(_main())
