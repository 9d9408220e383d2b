"""Fuzzes the file parsers under AddressSanitizer and UBSan: ./dev exec python fuzz/run.py [SECONDS]

The corpus starts from files that the real libraries write, and grows in build/fuzz/corpus. An input
that fails is left in build/fuzz; once that is fixed, keep it as a case in tests/formats.
"""

import io
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "fuzz"


def write_seeds(corpus: Path) -> None:
    w = torch.arange(12.0).view(3, 4)
    tensors = {"a": w, "b": w.bfloat16() * 2, "c": w.T.to(torch.float8_e5m2), "d": torch.tensor(1)}
    save_file({name: t.contiguous() for name, t in tensors.items()}, corpus / "safetensors")
    nested = {
        "model": torch.nn.Linear(2, 2).state_dict(),
        "views": [w[1:, ::2], torch.nn.Parameter(w), torch.tensor([1j])],
        "plain": {(1, 2): [0.5, None, b"\xff", {3}, 2**70, w.shape, w.device]},
    }
    for protocol in (2, 5):
        torch.save(tensors, corpus / f"flat{protocol}", pickle_protocol=protocol)
        for zipped in (True, False):
            path = corpus / f"nested{protocol}{zipped}"
            torch.save(
                nested, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped
            )
    with tempfile.TemporaryDirectory() as folder:
        dcp.save({"a": w, "b": -w, "lr": 0.1}, checkpoint_id=folder, no_dist=True)
        parts = [Path(folder, name).read_bytes() for name in (".metadata", "__0_0.distcp")]
        (corpus / "distributed").write_bytes(b"".join(parts))
    shutil.copy(ROOT / "tests/fixtures/checkpoint-v1/checkpoint.json", corpus)

    array = io.BytesIO()
    np.save(array, np.arange(6, dtype=">i4").reshape(2, 3).T)
    (corpus / "npy").write_bytes(array.getvalue())
    (corpus / "llmc").write_bytes(struct.pack("<3i1012x2H", 20240520, 1, 2, 7, 8))
    (corpus / "megatron").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQiq", 1, 8, 1, 0, 23, 0))


def main(seconds: str = "60") -> int:
    subprocess.run(["cmake", "-S", ROOT, "-B", BUILD, "-GNinja", "-DRANKWISE_FUZZ=ON"], check=True)
    subprocess.run(["cmake", "--build", BUILD, "--target", "fuzz_formats"], check=True)
    (BUILD / "corpus").mkdir(exist_ok=True)
    write_seeds(BUILD / "corpus")
    limits = [f"-max_total_time={seconds}", "-max_len=8192", "-timeout=30", "-malloc_limit_mb=512"]
    command = ["bin/fuzz_formats", "corpus", *limits, "-verbosity=0", "-print_final_stats=1"]
    return subprocess.run(command, cwd=BUILD, check=False).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
