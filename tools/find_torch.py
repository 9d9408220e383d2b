"""Prints the folder of the torch to build against, or nothing."""

import subprocess
import sys

PROBE = "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"


def torch_folder() -> str:
    """The user's own comes first, though pip hides it from a build behind PYTHONPATH."""
    for flags in (["-E"], []):
        probe = subprocess.run(
            [sys.executable, *flags, "-c", PROBE], capture_output=True, text=True
        )
        if probe.returncode == 0:
            return probe.stdout.strip()
    return ""


if __name__ == "__main__":
    print(torch_folder())
