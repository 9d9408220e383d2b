"""Fine-tunes a language model with the Hugging Face Trainer, on ragged batches and with dropout."""

import argparse

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

SMALL = {"vocab_size": 128, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GATED = SMALL | {"intermediate_size": 64, "num_key_value_heads": 2}
TINY = {"gpt2": SMALL, "llama": GATED, "mixtral": GATED | {"num_local_experts": 4}}


def build(name):
    """One of `TINY`, or a model from the hub."""
    if name not in TINY:
        return transformers.AutoModelForCausalLM.from_pretrained(name)
    config = transformers.AutoConfig.for_model(name, bos_token_id=1, eos_token_id=1, **TINY[name])
    return transformers.AutoModelForCausalLM.from_config(config)


def collate(rows):
    tokens = pad_sequence(rows, batch_first=True)
    labels = pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


def train(model="gpt2", lora=False, batch=4, accumulate=2, out="out", **settings):
    transformers.set_seed(0)
    model = build(model)
    if lora:
        import peft

        adapter = peft.LoraConfig(r=4, lora_dropout=0.05, task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, adapter)
    rows = [torch.randint(2, 128, (int(length),)) for length in torch.randint(6, 24, (256,))]
    arguments = transformers.TrainingArguments(
        out,
        use_cpu=True,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=accumulate,
        **{"max_steps": 4, "save_strategy": "no", "disable_tqdm": True} | settings,
    )
    transformers.Trainer(model, arguments, collate, train_dataset=rows).train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--accumulate", type=int, default=2)
    train(**vars(parser.parse_args()))
