"""Runs the torch-free code under AddressSanitizer and UBSan: its C++ tests, and then a fuzzer.

./dev sanitize makes a short, seeded run of the fuzzer, and ./dev sanitize SECONDS a longer one. Its
corpus starts from files that the real libraries write, and grows in build/fuzz/corpus. An input
that fails is left in build/fuzz; once that is fixed, keep it as a test.
"""

import argparse
import io
import os
import pickle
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
FIXTURES = ROOT / "tests" / "fixtures"
SHORT_RUN = 5000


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
    shutil.copy(FIXTURES / "checkpoint-v1/checkpoint.json", corpus)

    array = io.BytesIO()
    np.save(array, np.arange(6, dtype=">i4").reshape(2, 3).T)
    (corpus / "npy").write_bytes(array.getvalue())
    (corpus / "llmc").write_bytes(struct.pack("<3i1012x2H", 20240520, 1, 2, 7, 8))
    (corpus / "index").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQiq", 1, 8, 1, 0, 23, 0))


def write_folders(corpus: Path) -> None:
    """The fuzzer replaces one file of each, whose own content is a seed."""
    shutil.copytree(FIXTURES / "trace-v2", BUILD / "trace", dirs_exist_ok=True)
    shutil.copy(BUILD / "trace/rank-0.trace", corpus)
    shutil.copytree(FIXTURES / "recording-v2", BUILD / "recording", dirs_exist_ok=True)
    shutil.copy(BUILD / "recording/parallel/rank-0/manifest.jsonl", corpus)
    names = ["gloo:all_reduce", "nccl:send 0->1", "nccl:coalesced", "nccl:_all_gather_base"]
    entries = [
        {"record_id": i, "profiling_name": name, "process_group": ("0", "default_pg")}
        | {"collective_seq_id": i, "is_p2p": "->" in name, "state": "scheduled", "retired": True}
        | {"time_created_ns": i, "input_sizes": [[4]], "input_dtypes": ["Float"]}
        | {"frames": [{"filename": "train.py", "name": "step", "line": i}]}
        for i, name in enumerate(names)
    ]
    dump = {"version": "2.10", "pg_config": {"0": {"ranks": "[0, 1]"}}, "entries": entries}
    (BUILD / "dumps").mkdir(exist_ok=True)
    for file in (corpus / "dump", BUILD / "dumps/1"):
        file.write_bytes(pickle.dumps(dump))


def run_tests() -> None:
    """Those of the ordinary build, with these libraries in place of theirs."""
    ask = [os.environ["CXX"], "-print-runtime-dir"]
    folder = Path(subprocess.check_output(ask, text=True).strip())
    runtime = next(folder.parent.rglob("libclang_rt.asan*.so"))
    ours = f"{BUILD}/lib/librankwise_core.so {BUILD}/lib/libsanitized_kernels.so"
    variables = os.environ | {
        "LD_PRELOAD": f"{runtime} {ours}",
        "ASAN_OPTIONS": "detect_leaks=0",  # LibTorch, their oracle, keeps what it allocates
    }
    sources = [*ROOT.glob("tests/common/*/*_test.cpp"), *ROOT.glob("tests/checker/*/*_test.cpp")]
    for suite in sorted({source.parent.name for source in sources} | {"kernels"}):
        tests = [
            ROOT / f"build/dev/tests/{suite}_tests",
            "--gtest_filter=-Slow*",
            "--gtest_brief=1",
        ]
        subprocess.run(tests, env=variables, check=True)


def main(seconds: str | None = None) -> int:
    configure = [
        "cmake",
        "-S",
        ROOT,
        "-B",
        BUILD,
        "-GNinja",
        "-DRANKWISE_FUZZ=ON",
        "--log-level=WARNING",
    ]
    subprocess.run(configure, check=True)
    subprocess.run(
        ["ninja", "--quiet", "-C", BUILD, "sanitized_kernels", "fuzz_formats"], check=True
    )
    run_tests()
    (BUILD / "corpus").mkdir(exist_ok=True)
    write_seeds(BUILD / "corpus")
    write_folders(BUILD / "corpus")
    length = [f"-max_total_time={seconds}"] if seconds else [f"-runs={SHORT_RUN}", "-seed=1"]
    limits = ["-max_len=32768", "-timeout=60", "-malloc_limit_mb=512"]
    command = [
        "bin/fuzz_formats",
        "corpus",
        *length,
        *limits,
        "-verbosity=0",
        "-print_funcs=0",
        "-print_final_stats=1",
    ]
    return subprocess.run(command, cwd=BUILD, check=False).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
