"""The `rankwise` command of an installed package: tells the executable where torch and Python are.

It imports no torch, and looks for one only for the engine's commands.
"""

import os
import signal
import sys

_PACKAGE = os.path.dirname(__file__)
_ENGINE_COMMANDS = ("verify", "train", "plan")
_REBUILD = f"{sys.executable} -m pip install --force-reinstall --no-deps ."


class _EngineUnavailable(Exception):
    pass


def _torch_libraries() -> str:
    """The folder of LibTorch, if it is the one that the engine was compiled against."""
    # Imported here, since `diff` would wait for them.
    import importlib.util
    import json
    import runpy
    from pathlib import Path

    stamp = Path(_PACKAGE, "engine.json")
    if not stamp.exists():
        raise _EngineUnavailable(
            "this Rankwise was built without its engine, which needs torch 2.11 or later. "
            f"Install such a torch, and then run this in Rankwise's source folder:\n    {_REBUILD}"
        )
    built = json.loads(stamp.read_text())
    found = "no torch"
    if (spec := importlib.util.find_spec("torch")) and spec.origin:
        torch = Path(spec.origin).parent
        version = runpy.run_path(str(torch / "version.py"))["__version__"]
        # Under conda torch/lib holds only links, through which its libraries would not find theirs.
        libraries = (torch / "lib/libtorch_cpu.so").resolve().parent
        lacks_cuda = built["cuda"] and not (libraries / "libtorch_cuda.so").exists()
        # Builds of one release, such as 2.14.1+cpu and 2.14.1+cu130, share their C++ interface.
        if version.partition("+")[0] == built["torch"] and not lacks_cuda:
            return str(libraries)
        found = f"torch {version}" + " without CUDA" * lacks_cuda
    raise _EngineUnavailable(
        f"the engine was built against torch {built['torch']}, and {sys.executable} has {found}. "
        f"Install torch=={built['torch']}, or rebuild the engine for your torch (2.11 or later) "
        f"with this command in Rankwise's source folder:\n    {_REBUILD}"
    )


def main() -> int:
    if sys.argv[1:] and sys.argv[1] in _ENGINE_COMMANDS:
        try:
            folders = [_torch_libraries(), os.environ.get("LD_LIBRARY_PATH")]
        except _EngineUnavailable as reason:
            print(f"rankwise {sys.argv[1]}: {reason}", file=sys.stderr)
            print("All but verify, train and plan works as it is.", file=sys.stderr)
            return 2
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
        os.environ.setdefault("RANKWISE_PYTHON", sys.executable)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it
    executable = os.path.join(_PACKAGE, "bin", "rankwise")
    os.execv(executable, [executable, *sys.argv[1:]])
