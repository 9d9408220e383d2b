"""Runs the executable, and makes the files and references that it is held to."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

BUILD = Path(shutil.which("rankwise")).parents[1]
SHAKESPEARE = Path(__file__).parents[3] / "shared" / "data" / "tinyshakespeare.txt"
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
GPT2 = {"n_layer": 2, "n_embd": 24, "n_head": 6, "n_positions": 32, **NO_DROPOUT}
LLAMA = {
    "num_hidden_layers": 2,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
}
SIZES = {"gpt2": GPT2, "llama": LLAMA, "mixtral": {**LLAMA, "num_local_experts": 4}}
SIZES |= {"mistral": LLAMA, "qwen2": LLAMA, "qwen3": {**LLAMA, "head_dim": 12}}
VOCABULARY = 37


def rankwise(*words, status=0, **options):
    result = subprocess.run(
        ["rankwise", *map(str, words)], capture_output=True, text=True, timeout=900, **options
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def json_lines(*words, **options):
    return [json.loads(line) for line in rankwise(*words, "--json", **options).stdout.splitlines()]


def refusal(*words, **options):
    result = rankwise(*words, status=2, **options)
    assert not result.stdout
    return result.stderr


def peak_megabytes(*words):
    """The command's output and its peak resident memory."""
    with subprocess.Popen(
        ["rankwise", *map(str, words)], stdout=subprocess.PIPE, text=True
    ) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, output
    return output, usage.ru_maxrss / 1024


def save_tiny(folder, kind="gpt2", save_options=None, **changes):
    """Saves a random model whose biases and norms are far from their neutral values."""
    common = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **{**SIZES[kind], **common, **changes})
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    model.save_pretrained(folder, **(save_options or {}))
    return folder


def save_tokens(path, vocabulary=VOCABULARY, count=2000):
    np.save(path, np.random.default_rng(0).integers(vocabulary, size=count))
    return path


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in drop}
    (folder / "config.json").write_text(json.dumps({**kept, **changes}))


def load(folder, dtype=torch.float32):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"]
    return model


def sequences(tokens, first, count, length):
    return torch.stack(
        [
            torch.as_tensor(tokens[i * length : (i + 1) * length + 1]).long()
            for i in range(first, first + count)
        ]
    )


def logits_and_loss(model, ids, ignore=-100):
    logits = model(ids[:, :-1]).logits.flatten(0, 1)
    return logits, torch.nn.functional.cross_entropy(
        logits, ids[:, 1:].flatten(), ignore_index=ignore
    )


def hub_folder(name):
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(
                name,
                allow_patterns=["*.json", "model.safetensors", "merges.txt"],
                ignore_patterns=["*/*"],
            )
        )
    except Exception as error:
        pytest.skip(f"the hub does not serve {name}: {error}")


def shakespeare():
    if not SHAKESPEARE.exists():
        pytest.skip(f"{SHAKESPEARE} is absent")
    return SHAKESPEARE
