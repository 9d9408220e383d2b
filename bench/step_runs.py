"""Runs the executable of step.cpp."""

import json
import os
import subprocess
from typing import Any

ROUNDS = int(os.environ.get("ROUNDS", "3"))


def gpt2_config(sizes: dict[str, int]) -> dict[str, Any]:
    """The baseline's model, for sizes as in its MODELS."""
    config = {"model_type": "gpt2", "tie_word_embeddings": False, "vocab_size": sizes["vocab"]}
    config |= {"n_layer": sizes["layers"], "n_embd": sizes["width"], "n_head": sizes["heads"]}
    return config | {
        "n_positions": sizes["seq"],
        "attn_pdrop": 0,
        "embd_pdrop": 0,
        "resid_pdrop": 0,
    }


def step_command(config: dict[str, Any], *arguments: str | int, overlaps: bool = True) -> list[str]:
    """`arguments` are the layout, the batch, the sequence length and the steps."""
    return ["bench_step", json.dumps(config), *map(str, arguments), str(int(overlaps))]


def run_step(config: dict[str, Any], *arguments: str | int) -> dict[str, float]:
    return dict(json.loads(subprocess.check_output(step_command(config, *arguments))))
