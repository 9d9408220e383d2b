"""Builds one manylinux wheel that holds every library but the C library and torch."""

import argparse
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

PROVIDED = re.compile(r"ld-linux|lib(c|m|dl|rt|pthread)\.so|lib(torch|c10)")
# The executables bring their own, under the usual names, so that torch in their process shares
# them. Python's process already has the system's.
RUNTIME = ("libstdc++.so.6", "libgcc_s.so.1")
# What manylinux_2_28 promises of those, according to auditwheel's policy for it.
OLDEST_GLIBC = (2, 28)
SYSTEM_RUNTIME = {"GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)}


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def needed_by(binary: Path) -> list[str]:
    return output_of("patchelf", "--print-needed", binary).split()


def newest_version(binary: Path, family: str) -> tuple[int, ...]:
    """Among the symbol versions that `binary` needs, such as GLIBC_2.17."""
    needs = output_of("objdump", "-p", binary).partition("Version References")[2]
    versions = re.findall(rf"\b{family}_([\d.]+)", needs)
    return max((tuple(map(int, version.split("."))) for version in versions), default=())


def private_name(library: str) -> str:
    return library.replace(".so", "-rankwise.so", 1)


def bundle(package: Path) -> None:
    """Copies in what the package's binaries need, and has them look nowhere else."""
    lib, executables = package / "lib", sorted((package / "bin").iterdir())
    pending = [*executables, *sorted(lib.iterdir())]
    listing = "".join(output_of("ldd", binary) for binary in pending)
    found = dict(re.findall(r"(\S+) => (/.+) \(0x", listing))
    (lib / "runtime").mkdir()
    for name in RUNTIME:
        shutil.copy(found[name], lib / "runtime" / name)
        output_of("patchelf", "--remove-rpath", lib / "runtime" / name)
    ours = {binary.name for binary in pending}
    for binary in pending:
        for name in needed_by(binary):
            needs_new_libgcc = newest_version(binary, "GCC") > SYSTEM_RUNTIME["GCC"]
            is_shared = name in RUNTIME and not (name.startswith("libgcc") and needs_new_libgcc)
            if PROVIDED.match(name) or name in ours or is_shared:
                continue
            copy = lib / private_name(name)
            if not copy.exists():
                shutil.copy(found[name], copy)
                output_of("patchelf", "--set-soname", copy.name, copy)
                pending.append(copy)
            output_of("patchelf", "--replace-needed", name, copy.name, binary)
        # RPATH, unlike RUNPATH, comes before LD_LIBRARY_PATH and also serves indirect needs.
        rpath = "$ORIGIN/../lib:$ORIGIN/../lib/runtime" if binary in executables else "$ORIGIN"
        output_of("patchelf", "--force-rpath", "--set-rpath", rpath, binary)


def require_old_runtime(binary: Path) -> None:
    """Of Python's library and what it loads."""
    needed = needed_by(binary)
    families = {"libstdc++.so.6": ("GLIBCXX", "CXXABI"), "libgcc_s.so.1": ("GCC",)}
    for family in (family for name in needed for family in families.get(name, ())):
        if (version := newest_version(binary, family)) > SYSTEM_RUNTIME[family]:
            sys.exit(f"{binary.name} needs {family} {version}, which manylinux does not promise")
    for name in needed:
        if binary.with_name(name).exists():
            require_old_runtime(binary.with_name(name))


def platform_tag(package: Path) -> str:
    binaries = [*package.glob("bin/*"), *package.glob("lib/**/*.so*")]
    glibc = max(OLDEST_GLIBC, *(newest_version(binary, "GLIBC") for binary in binaries))
    return f"manylinux_{glibc[0]}_{glibc[1]}_{platform.machine()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=ROOT / "dist")
    destination = parser.parse_args().folder
    # With the depth and the flags of build/dev, ccache may already hold every object.
    settings = ["build-dir=build/wheel", "cmake.define.CMAKE_COMPILE_WARNING_AS_ERROR=ON"]
    settings += ["cmake.define.RANKWISE_PORTABLE=ON", "cmake.define.RANKWISE_CUDA=OFF"]
    pip = [sys.executable, "-m", "pip", "--quiet", "wheel", "--no-deps", "--no-build-isolation"]
    wheel = [sys.executable, "-m", "wheel"]
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        output_of(*pip, *(f"-C{setting}" for setting in settings), "--wheel-dir", work, ROOT)
        (plain,) = work.glob("*.whl")
        output_of(*wheel, "unpack", plain, "--dest", work / "unpacked")
        (package,) = work.glob("unpacked/*/rankwise")
        bundle(package)
        require_old_runtime(package / "lib/librankwise_python.so")
        output_of(*wheel, "pack", package.parent, "--dest-dir", work)
        name = output_of(*wheel, "tags", "--platform-tag", platform_tag(package), plain).strip()
        destination.mkdir(parents=True, exist_ok=True)
        for earlier in destination.glob("rankwise-*.whl"):
            earlier.unlink()
        print(shutil.move(work / name, destination / name))


if __name__ == "__main__":
    main()
