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
OLDEST_GLIBC = (2, 28)
# What manylinux_2_28 promises of the system's C++ runtime, according to auditwheel's policy.
SYSTEM_RUNTIME = {
    "libstdc++.so.6": {"GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11)},
    "libgcc_s.so.1": {"GCC": (7, 0, 0)},
}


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


def system_suffices(binary: Path, library: str) -> bool:
    promised = SYSTEM_RUNTIME.get(library)
    return promised is not None and all(
        newest_version(binary, family) <= version for family, version in promised.items()
    )


def bundle(package: Path) -> None:
    """Copies in what the package's binaries need, and has them look nowhere else."""
    lib, executables = package / "lib", sorted((package / "bin").iterdir())
    pending = [*executables, *sorted(lib.iterdir())]
    listing = "".join(output_of("ldd", binary) for binary in pending)
    found = dict(re.findall(r"(\S+) => (/.+) \(0x", listing))
    ours = {binary.name for binary in pending}
    for binary in pending:
        # An executable loads our runtime first, before torch can bring in an older one.
        names = [
            name
            for name in needed_by(binary)
            if not PROVIDED.match(name)
            and name not in ours
            and (binary in executables or not system_suffices(binary, name))
        ]
        for name in names:
            copy = lib / private_name(name)
            if not copy.exists():
                output_of("strip", "--strip-unneeded", found[name], "-o", copy)
                # The runtime keeps its soname, so that torch in the engine's process shares it.
                if name not in SYSTEM_RUNTIME:
                    output_of("patchelf", "--set-soname", copy.name, copy)
                pending.append(copy)
            output_of("patchelf", "--replace-needed", name, copy.name, binary)
        # RPATH, unlike RUNPATH, comes before LD_LIBRARY_PATH and also serves indirect needs.
        rpath = "$ORIGIN/../lib" if binary in executables else "$ORIGIN"
        output_of("patchelf", "--force-rpath", "--set-rpath", rpath, binary)


def require_system_runtime(binary: Path) -> None:
    """In Python's process, our libstdc++ would replace the system's for all later imports."""
    for name in needed_by(binary):
        if name == private_name("libstdc++.so.6"):
            sys.exit(f"{binary.name} needs {name}, since the one of manylinux is too old for it")
        if binary.with_name(name).exists():
            require_system_runtime(binary.with_name(name))


def platform_tag(package: Path) -> str:
    binaries = [*package.glob("bin/*"), *package.glob("lib/*")]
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
        require_system_runtime(package / "lib/librankwise_python.so")
        output_of(*wheel, "pack", package.parent, "--dest-dir", work)
        name = output_of(*wheel, "tags", "--platform-tag", platform_tag(package), plain).strip()
        destination.mkdir(parents=True, exist_ok=True)
        for earlier in destination.glob("rankwise-*.whl"):
            earlier.unlink()
        print(shutil.move(work / name, destination / name))


if __name__ == "__main__":
    main()
