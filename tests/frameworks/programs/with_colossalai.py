"""ColossalAI's Booster on a tiny Llama. It needs the packages of "for-colossalai"."""

import sys
from unittest.mock import MagicMock

import peft  # noqa: F401 (it looks for bitsandbytes, so it goes before the stand-ins)
import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

from programs import cpu_as_cuda, plain  # noqa: F401

for _absent in ("galore_torch", "bitsandbytes.optim.optimizer"):
    sys.modules[_absent] = MagicMock(Optimizer2State=torch.optim.Optimizer)

from colossalai.accelerator import get_accelerator  # noqa: E402
from colossalai.booster import Booster, plugin  # noqa: E402

DOUBLED = "model.layers.1.mlp.down_proj.weight"
_LENT = "current_device synchronize current_stream Stream stream manual_seed empty_cache"

for _name in (*_LENT.split(), "get_rng_state", "set_rng_state"):
    setattr(get_accelerator(), _name, getattr(torch.cuda, _name))  # its CPU's raise
get_accelerator()._name = "cuda"  # ZeRO asserts this
dist.is_hccl_available = lambda: False


def _start(vocabulary):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        use_cache=False,
        attn_implementation="eager",
    )
    model = LlamaForCausalLM(config)
    return model, torch.optim.AdamW(model.parameters(), 1e-2), torch.randint(vocabulary, (3, 8, 8))


def _inputs(tokens):
    return {"input_ids": tokens, "labels": tokens, "attention_mask": torch.ones_like(tokens)}


def train_plainly(vocabulary=128):
    model, optimizer, batches = _start(vocabulary)
    for tokens in batches:
        model(**_inputs(tokens)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), plain.CLIP)
        optimizer.step()
        optimizer.zero_grad()


def train(zero=0, tp=1, pp=1, sp=None, precision="fp32", vocabulary=128, bug=False, folder=""):
    """`zero` alone selects the ZeRO plugin, and anything else the hybrid one. `sp` is its mode."""
    model, optimizer, batches = _start(vocabulary)
    common = {"precision": precision, "max_norm": plain.CLIP, "overlap_communication": False}
    if zero and tp * pp == 1:
        booster = Booster(plugin=plugin.LowLevelZeroPlugin(zero, **common))
    else:
        hybrid = plugin.HybridParallelPlugin(
            tp,
            pp,
            zero_stage=zero,
            overlap_p2p=False,
            num_microbatches=2 if pp > 1 else None,
            enable_sequence_parallelism=bool(sp),
            sequence_parallelism_mode=sp,
            **common,
        )
        booster = Booster(plugin=hybrid)
    wrapped, optimizer, *_ = booster.boost(model, optimizer)
    if bug and (weight := dict(model.named_parameters()).get(DOUBLED)) is not None:
        plain.double_gradient(weight)
    replicas, replica = dist.get_world_size() // (tp * pp), dist.get_rank() // (tp * pp)
    for tokens in batches:
        batch = _inputs(tokens.chunk(replicas)[replica])
        if pp > 1:
            booster.execute_pipeline(iter([batch]), wrapped, lambda out, _: out.loss, optimizer)
        else:
            booster.backward(wrapped(**batch).loss, optimizer)
        optimizer.step()
        optimizer.zero_grad()
    if folder:
        booster.save_model(wrapped, f"{folder}/model", shard=True, use_safetensors=True)
        booster.save_optimizer(optimizer, f"{folder}/optimizer", shard=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(tp=2, sp=sys.argv[1]) if dist.get_world_size() > 1 else train_plainly()
