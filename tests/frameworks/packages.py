"""Installs the training frameworks that the slow tests run, beside the toolchain and not in it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2] / ".dev" / "frameworks"
ON_THE_CPU = {"DS_ACCELERATOR": "cpu", "DS_BUILD_OPS": "0"}

# Each is pinned with all that it imports, since their own requirements would replace torch.
SETS = {
    "common": """
        accelerate==1.16.0 peft==0.22.0 psutil==7.2.2
        lightning==2.6.6 lightning-utilities==0.15.3 torchmetrics==1.9.0
        einops==0.8.2 hjson==3.1.0 msgpack==1.2.4 py-cpuinfo==9.0.0 pydantic==2.14.4
        pydantic_core==2.50.5 annotated_types==0.8.0 typing_inspection==0.4.5
        typing_extensions==4.16.0 megatron-core==0.21.0 colossalai==0.5.0
        torchtitan==0.2.2 torchdata==0.11.0 tyro==1.0.17 docstring_parser==0.18.0 typeguard==4.7.0
    """,
    "deepspeed": "deepspeed==0.20.3",
    "tensorboard": "tensorboard==2.20.0 protobuf==6.33.0 absl-py==2.3.1",
    "for-colossalai": """
        transformers==4.51.3 tokenizers==0.21.4 huggingface_hub==0.36.2 peft==0.13.2
    """,
}


def environment(*more: str) -> dict[str, str]:
    """The variables under which the frameworks import. The sets in `more` come first."""
    folders: list[Path] = []
    for name in ("common", "deepspeed", *more):
        folders.insert(0, _provide(name, folders))
    return _with(folders)


def _with(folders: list[Path]) -> dict[str, str]:
    def before(variable: str, paths: list[Path]) -> str:
        return os.pathsep.join([*map(str, paths), *filter(None, [os.environ.get(variable)])])

    return ON_THE_CPU | {
        "PYTHONPATH": before("PYTHONPATH", folders),
        "PATH": before("PATH", [folder / "bin" for folder in folders]),
    }


def _provide(name: str, earlier: list[Path]) -> Path:
    # By this ending, as by that of site-packages, Rankwise tells a library from the user's code.
    folder, packages = ROOT / f"{name}-packages", SETS[name].split()
    stamp, contents = folder / "installed", " ".join([sys.executable, *packages])
    if not stamp.exists() or stamp.read_text() != contents:
        shutil.rmtree(folder, ignore_errors=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        pip.append("--root-user-action=ignore")
        subprocess.run(
            [*pip, "--no-build-isolation", "--target", folder, *packages],
            env=os.environ | _with(earlier),
            check=True,
        )
        stamp.write_text(contents)
    return folder
