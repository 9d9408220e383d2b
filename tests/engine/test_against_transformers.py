"""The serial engine, every layout's reference, is itself held to transformers and torch."""

import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
import transformers
from engine_support import (
    BUILD,
    NO_DROPOUT,
    edit_config,
    hub_folder,
    json_lines,
    load,
    logits_and_loss,
    save_tiny,
    save_tokens,
    sequences,
    shakespeare,
)
from safetensors.torch import load_file

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
    "rope_theta": 50.0,
}
YARN = {
    "rope_type": "yarn",
    "factor": 2.0,
    "beta_fast": 2.0,
    "beta_slow": 0.3,
    "original_max_position_embeddings": 16,
    "rope_theta": 50.0,
}
VARIANTS = {
    "gpt2": ("gpt2", {}),
    "gpt2-untied": (
        "gpt2",
        {"tie_word_embeddings": False, "n_inner": 50, "activation_function": "gelu"},
    ),
    "gpt2-scaled": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "scale_attn_weights": False}),
    "llama": ("llama", {"pad_token_id": 3, "head_dim": 12}),
    "llama-tied": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama-linear": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 99.0}},
    ),
    "llama-3": ("llama", {"rope_parameters": LLAMA3}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    "qwen3-yarn": ("qwen3", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    "mixtral": ("mixtral", {}),
    "mixtral-window": ("mixtral", {"sliding_window": 5, "num_experts_per_tok": 3}),
}


def gradients_as_saved(model):
    """Transformers stacks Mixtral's experts in memory, and saves them one by one."""
    named = {}
    for name, parameter in model.named_parameters():
        block = re.sub(r"mlp\.(experts|gate)\..*", "block_sparse_moe.", name)
        if name.endswith("gate_up_proj"):
            for e, fused in enumerate(parameter.grad):
                named[f"{block}experts.{e}.w1.weight"], named[f"{block}experts.{e}.w3.weight"] = (
                    fused.chunk(2)
                )
        elif name.endswith("experts.down_proj"):
            named.update({f"{block}experts.{e}.w2.weight": g for e, g in enumerate(parameter.grad)})
        else:
            named[block + "gate.weight" if block != name else name] = parameter.grad
    return named


def check_logits_and_gradients(folder, tokens, out, dtype, tolerance, length=16, batch=3):
    word = {torch.float32: "fp32", torch.float64: "fp64"}[dtype]
    subprocess.run(
        [BUILD / "tests" / "serial_dump", folder, tokens, str(length), str(batch), word, out],
        check=True,
    )
    ours = load_file(out)
    model = load(folder, dtype)
    logits, loss = logits_and_loss(model, sequences(np.load(tokens), 0, batch, length))
    loss.backward()
    theirs = {"logits": logits.detach(), **gradients_as_saved(model)}
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        assert (ours[name] - expected).norm() <= tolerance * expected.norm(), name


def check_ten_steps(folder, tokens, out, dtype, tolerance, lr, layout="dp=1", length=16, batch=4):
    word = {torch.float32: "fp32", torch.float64: "fp64"}[dtype]
    flags = f"--steps 10 --no-shuffle --seq-len {length} --batch {batch} --ignore-token 5"
    flags += (
        f" --dtype {word} --lr {lr} --beta2 0.95 --weight-decay 0.3 --clip 0.5 --layout {layout}"
    )
    lines = json_lines("train", "--model", folder, "--data", tokens, "--out", out, *flags.split())
    assert [line["step"] for line in lines] == list(range(1, 11))

    model = load(folder, dtype)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.3},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.95))
    for step, line in enumerate(lines):
        optimizer.zero_grad()
        _, loss = logits_and_loss(
            model, sequences(np.load(tokens), step * batch, batch, length), ignore=5
        )
        loss.backward()
        # In float64, because torch's own fp32 norm of a large tensor is off in the fourth digit.
        norm = torch.stack([p.grad.double().norm() for p in model.parameters()]).norm()
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), 0.5, norm)
        optimizer.step()
        assert norm > 0.5, "clipping must bite"
        assert line["loss"] == pytest.approx(loss.item(), rel=tolerance)
        assert line["grad_norm"] == pytest.approx(norm.item(), rel=10 * tolerance)

    unseen = sequences(np.load(tokens), 10 * batch, batch, length)
    exported = logits_and_loss(load(out / "model", dtype), unseen)[1]
    assert exported.item() == pytest.approx(logits_and_loss(model, unseen)[1].item(), rel=tolerance)


@pytest.fixture
def tokens(tmp_path):
    return save_tokens(tmp_path / "tokens.npy")


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_and_every_gradient(variant, tokens, tmp_path):
    kind, changes = VARIANTS[variant]
    folder = save_tiny(tmp_path / "model", kind, **changes)
    check_logits_and_gradients(folder, tokens, tmp_path / "dump", torch.float32, 1e-5)
    # Transformers computes Llama's norms, RoPE and softmax in fp32 whatever the dtype.
    check_logits_and_gradients(
        folder, tokens, tmp_path / "dump", torch.float64, 1e-12 if kind == "gpt2" else 3e-6
    )


@pytest.mark.parametrize(
    ("kind", "dtype", "tolerance", "layout"),
    [
        ("gpt2", torch.float64, 1e-10, "dp=1"),
        ("gpt2", torch.float32, 1e-5, "dp=1"),
        ("llama", torch.float32, 1e-5, "dp=1"),
        ("mixtral", torch.float32, 1e-5, "dp=1"),
        ("mistral", torch.float32, 1e-5, "cp=2,zero=2"),
        ("qwen2", torch.float32, 1e-5, "pp=2,schedule=zero_bubble"),
        ("qwen3", torch.float32, 1e-5, "dp=2,zero=3,recompute=1"),
        ("gpt2", torch.float32, 1e-5, "dp=2,tp=2,sp=1 --same-bits"),
        ("qwen3", torch.float32, 1e-5, "pp=2,tp=2,microbatches=4 --same-bits"),
        ("gpt2", torch.float64, 1e-10, "dp=2,pp=2,tp=4,mode=2d,zero=1"),
        ("mixtral", torch.float32, 1e-5, "dp=2,ep=2,tp=8,mode=3d"),
    ],
)
def test_ten_steps_and_the_exported_folder(kind, dtype, tolerance, layout, tokens, tmp_path):
    folder = save_tiny(tmp_path / "model", kind)
    check_ten_steps(folder, tokens, tmp_path / "run", dtype, tolerance, 0.003, layout)


def test_older_spellings_of_rope(tokens, tmp_path):
    folder = save_tiny(tmp_path / "model", "llama")
    for scaling in (None, {"type": "linear", "factor": 2.0}, LLAMA3):
        edit_config(folder, drop=["rope_parameters"], rope_theta=77.0, rope_scaling=scaling)
        check_logits_and_gradients(folder, tokens, tmp_path / "dump", torch.float32, 1e-5)


@pytest.mark.parametrize("options", [{"save_original_format": False}, {"max_shard_size": "40KB"}])
def test_other_ways_to_save_mixtral(options, tokens, tmp_path):
    folder = save_tiny(tmp_path / "model", "mixtral", options)
    check_logits_and_gradients(folder, tokens, tmp_path / "dump", torch.float32, 1e-5)


@pytest.mark.slow
def test_distilgpt2(tmp_path):
    folder = shutil.copytree(hub_folder("distilbert/distilgpt2"), tmp_path / "model")
    edit_config(folder, **NO_DROPOUT)
    tokens = tmp_path / "tokens.npy"
    np.save(
        tokens,
        transformers.AutoTokenizer.from_pretrained(folder).encode(shakespeare().read_text()[:3000]),
    )
    check_logits_and_gradients(folder, tokens, tmp_path / "dump", torch.float64, 1e-11)
    # In fp32 this model's gradients are good to 5e-5, and two runs of Adam then drift apart.
    check_ten_steps(folder, tokens, tmp_path / "run", torch.float64, 1e-9, 1e-4, length=12, batch=2)
