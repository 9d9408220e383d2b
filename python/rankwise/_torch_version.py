"""Refuses a torch other than the one that the compiled code was built against.

The `rankwise` command loads this file by itself, so it imports neither torch nor the package.
"""

from pathlib import Path


def remedy(problem: str) -> str:
    return (
        f"this rankwise was built against torch {built_against()}, {problem}. "
        f"Install torch=={built_against()}, or build rankwise against the torch that you have: "
        "pip install --no-build-isolation --no-deps --force-reinstall SOURCE_FOLDER"
    )


def built_against() -> str:
    try:
        return Path(__file__).with_name("torch_version.txt").read_text()
    except FileNotFoundError:
        raise ImportError(
            f"{Path(__file__).parent} holds only the sources of rankwise: "
            "run your command through `./dev exec`, or install with `pip install .`"
        ) from None


def require(installed: str) -> None:
    """Builds of one release, such as 2.14.1+cpu and 2.14.1+cu130, share their C++ interface."""
    if installed.partition("+")[0] != built_against():
        raise ImportError(remedy(f"but torch {installed} is installed"))
