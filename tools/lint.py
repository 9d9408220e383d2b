"""Checks format, lints, types and the layering of src/; any warning fails."""

import argparse
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# A folder of src/ includes only itself and the folders of earlier layers.
LAYERS = [
    ["common/base"],
    ["common/numeric", "common/launcher"],
    ["common/files", "common/sharding"],
    ["common/weights"],
    ["common/checkpoint", "common/frameworks"],
    ["checker/align", "checker/judge", "checker/recording", "checker/trace", "checker/assertions"],
    ["checker/report", "checker/diff", "checker/explain"],
    ["checker/check"],
    ["engine/layout", "engine/data", "engine/tensors"],
    ["engine/comm", "engine/kernels", "engine/record"],
    ["engine/parallel", "engine/testing"],
    ["engine/models"],
    ["engine/train"],
    ["engine/verify"],
    ["cli"],
]
LAYER_OF = {folder: layer for layer, folders in enumerate(LAYERS) for folder in folders}
TORCH = ("ATen/", "c10/", "torch/")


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


def folder_of(path: str) -> str:
    return "/".join(Path(path).parent.parts[:2])


def layering_faults(path: str, text: str) -> list[str]:
    """What the file at `path` in src/ includes, and may not."""
    folder = folder_of(path)
    if folder not in LAYER_OF:
        return [f"{folder}/ has no layer: add it to LAYERS in tools/lint.py"]
    faults = []
    for header in re.findall(r'^#include ["<](.+)[">]', text, re.MULTILINE):
        other = folder_of(header)
        if other != folder and LAYER_OF.get(other, -1) >= LAYER_OF[folder]:
            faults.append(f"{folder}/ may include only lower layers, not {header}")
        if header.startswith(TORCH) and folder.startswith(("common/", "checker/")):
            faults.append(f"{folder}/ must build without torch, so it may not include {header}")
    return faults


def typedef_faults(text: str) -> list[str]:
    """clang-tidy's check for this takes a quarter of its time."""
    return ["write a typedef with `using`"] if re.search(r"^\s*typedef\b", text, re.M) else []


def keeps_our_rules(file: Path) -> bool:
    faults = typedef_faults(text := file.read_text())
    if file.is_relative_to(ROOT / "src"):
        faults += layering_faults(str(file.relative_to(ROOT / "src")), text)
    for fault in faults:
        print(f"{file}: {fault}")
    return not faults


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
            *map(keeps_our_rules, cpp),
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
