"""Checks format, lints, types and the floor plan of src/; any warning fails."""

import argparse
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# A room includes only itself and the rooms of earlier floors.
FLOORS = [
    ["base"],
    ["layout", "numeric"],
    ["formats", "collective_log"],
    ["check"],
    ["diff"],
    ["comm"],
    ["kernels", "testing", "record"],
    ["parallel"],
    ["models"],
    ["train"],
    ["verify"],
    ["cli"],
]
FLOOR_OF = {room: floor for floor, rooms in enumerate(FLOORS) for room in rooms}


def passes(*command: str | Path) -> bool:
    """Runs a tool, and shows its output only when it objects."""
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if result.returncode:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


def project_files() -> list[Path]:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(listing, cwd=ROOT, text=True).split("\0")
    return [ROOT / name for name in names if (ROOT / name).is_file()]


def keeps_to_its_floor(file: Path) -> bool:
    if not file.is_relative_to(ROOT / "src"):
        return True
    room = file.relative_to(ROOT / "src").parts[0]
    included = set(re.findall(r'^#include "(\w+)/', file.read_text(), re.MULTILINE)) - {room}
    above = sorted(other for other in included if FLOOR_OF.get(other, -1) >= FLOOR_OF[room])
    if above:
        print(f"{file}: {room}/ may include only lower floors, not {above}")
    return not above


def tidy(files: list[Path], build: Path) -> bool:
    commands = json.loads((build / "compile_commands.json").read_text())
    compiled = {Path(command["file"]).resolve() for command in commands}

    def check(file: Path) -> bool:
        return passes("clang-tidy", "--quiet", "-p", build, file)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return all(list(pool.map(check, [file for file in files if file in compiled])))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, help="the folder with compile_commands.json")
    parser.add_argument("--format", action="store_true", help="rewrite files instead of checking")
    parser.add_argument("files", nargs="*", type=Path)
    args = parser.parse_args()
    files = [file.resolve() for file in args.files] or project_files()
    cpp = [file for file in files if file.suffix in (".cpp", ".h")]
    python = [file for file in files if file.suffix in (".py", ".pyi")]

    if args.format:
        results = [
            not cpp or passes("clang-format", "-i", *cpp),
            not python or passes("ruff", "format", *python),
            not python or passes("ruff", "check", "--fix", *python),
        ]
    else:
        results = [
            *map(keeps_to_its_floor, cpp),
            not cpp or passes("clang-format", "--dry-run", "--Werror", *cpp),
            not python or passes("ruff", "format", "--check", *python),
            not python or passes("ruff", "check", *python),
            not python or passes("mypy"),
            tidy(cpp, args.build),
        ]
        print(f"lint: {'passed' if all(results) else 'failed'}, {len(cpp) + len(python)} files")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
