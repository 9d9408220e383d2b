"""The `rankwise` command of an installed package: tells the executable where torch and Python are.

It stands outside the package, whose import of torch would delay every command by a second.
"""

import importlib.util
import os
import runpy
import signal
import sys
from pathlib import Path


def folder_of(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ImportError(f"{package} is not installed for {sys.executable}: pip install it")
    return Path(spec.origin).parent


def main() -> int:
    try:
        package, torch = folder_of("rankwise"), folder_of("torch")
        installed = runpy.run_path(str(torch / "version.py"))["__version__"]
        runpy.run_path(str(package / "_torch_version.py"))["require"](installed)
    except ImportError as error:
        print(f"rankwise: {error}", file=sys.stderr)
        return 2
    # Under conda torch/lib holds only links, through which its libraries would not find their own.
    libraries = [
        str((torch / "lib/libtorch_cpu.so").resolve().parent),
        os.environ.get("LD_LIBRARY_PATH"),
    ]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
    os.environ.setdefault("RANKWISE_PYTHON", sys.executable)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    executable = str(package / "bin" / "rankwise")
    os.execv(executable, [executable, *sys.argv[1:]])
