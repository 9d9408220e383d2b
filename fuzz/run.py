"""Fuzzes the file parsers under AddressSanitizer and UBSan: ./dev exec python fuzz/run.py [SECONDS]

The corpus starts from files that the real libraries write, and grows in build/fuzz/corpus. An input
that fails is left in build/fuzz; once that is fixed, keep it as a case in tests/formats.
"""

import argparse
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
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "fuzz"


def framework_seeds(w: torch.Tensor) -> dict[str, object]:
    """A DeepSpeed seed has the keys of a model's file and of an optimizer's, and serves as both."""
    half = w.flatten()[:6].clone()
    adam = {"state": {0: {"exp_avg": half, "step": 1}}, "param_groups": [{"params": [0]}]}
    model = {"module": {"w": w}, "param_shapes": [{"w": w.shape}], "shared_params": {"v": "w"}}
    frozen = {"frozen_param_shapes": {"f": w.shape}, "frozen_param_fragments": {"f": half}}
    zero2 = {"single_partition_of_fp32_groups": [half], "base_optimizer_state": adam}
    zero3 = {"fp32_flat_groups": [half], "optimizer_state_dict": adam}
    whole = {"fp32_groups": [[w + 0]], "optimizer_state_dict": adam}
    torch.save([w], stream := io.BytesIO())
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    sharded = distribute_tensor(w, init_device_mesh("cpu", (1,)), [Shard(0)])
    torch.distributed.destroy_process_group()
    return {
        "zero0": model | {"param_shapes": None, "optimizer": whole},
        "zero2": model | {"optimizer_state_dict": zero2 | {"partition_count": [2]}},
        "zero3": model | frozen | {"optimizer_state_dict": zero3 | {"partition_count": 2}},
        "megatron": {
            "decoder.layers.self_attention.linear_qkv.weight": w,
            "decoder.layers.mlp.experts.experts.fc._extra_state/shard_0.1_2.4": [None],
            "optimizer.bucket_idx_0.param": w[1].clone(),
            "optimizer.bucket_idx_0.exp_avg": w[2].clone(),
        },
        "objects": argparse.Namespace(a=w.numpy().T, b=np.float32(1), c=Path("a"), d=stream),
        "module": torch.nn.Sequential(torch.nn.BatchNorm1d(1)),
        "dtensor": sharded,
    }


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
    for name, seed in framework_seeds(w).items():
        torch.save(seed, corpus / name)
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
