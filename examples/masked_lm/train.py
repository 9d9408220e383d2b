"""Trains a tiny BERT with the Hugging Face Trainer. docs/tutorial.md finds what is wrong."""

import argparse
import random
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models
from torch.nn import functional

SPECIAL = {"pad_token": "[PAD]", "mask_token": "[MASK]", "unk_token": "[UNK]"}
WORDS = [*SPECIAL.values(), *(f"word{i}" for i in range(61))]


def loss_per_token(output: Any, labels: torch.Tensor, num_items_in_batch: int) -> torch.Tensor:
    total = functional.cross_entropy(output.logits.flatten(0, 1), labels.flatten(), reduction="sum")
    return total / num_items_in_batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--own-loss", action="store_true", help="in place of the model's")
    options = parser.parse_args()

    transformers.set_seed(0)
    vocabulary = models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(vocabulary), **SPECIAL
    )
    words = range(len(SPECIAL), len(WORDS))
    rows = [{"input_ids": random.choices(words, k=random.randrange(8, 24))} for _ in range(48)]
    config = transformers.BertConfig(
        vocab_size=len(WORDS),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=True,
        per_device_train_batch_size=3,
        gradient_accumulation_steps=2,
        max_steps=3,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    transformers.Trainer(
        transformers.BertForMaskedLM(config),
        arguments,
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.3),
        train_dataset=rows,
        compute_loss_func=loss_per_token if options.own_loss else None,
    ).train()


if __name__ == "__main__":
    main()
