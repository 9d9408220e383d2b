import importlib.util
import random
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

ROOT = Path(__file__).parents[2]
spec = importlib.util.spec_from_file_location("hub", ROOT / "src/formats/hub.py")
hub = importlib.util.module_from_spec(spec)
spec.loader.exec_module(hub)

WORDS = ["the", "thé", "a", "cat's", "日本", "12345", " ", " ", " ", "  ", "\n", "\n\n", "\t", "."]
TEXT = "".join(random.Random(0).choices(WORDS, k=20_000))


def trained(style):
    tokenizer = Tokenizer(models.BPE())
    if style == "gpt2":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:  # marks its start, and merges across words
        tokenizer.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, initial_alphabet=alphabet, special_tokens=["<|endoftext|>"]
    )
    tokenizer.train_from_iterator([TEXT[:5000]], trainer)
    return tokenizer


def ids_of(folder, text):
    (folder / "text").write_bytes(text)
    assert hub.main("tokenize", str(folder / "ids.npy"), str(folder), str(folder / "text"))[0] == 0
    return np.load(folder / "ids.npy").tolist()


@pytest.mark.parametrize("style", ["gpt2", "llama"])
def test_text_in_pieces_gets_the_ids_of_the_whole(style, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "PIECE", 300)
    tokenizer = trained(style)
    expected = tokenizer.encode(TEXT).ids
    tokenizer.enable_truncation(16)
    tokenizer.enable_padding(length=1000)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert ids_of(tmp_path, TEXT.encode()) == expected
    assert ids_of(tmp_path, TEXT.replace("\n", "\r\n").encode("utf-16")) == expected
    assert ids_of(tmp_path, b"") == []


@pytest.mark.slow
def test_vocabulary_and_merges_give_the_ids_of_transformers(tmp_path):
    from transformers import GPT2Tokenizer

    trained("gpt2").model.save(str(tmp_path))
    text = f"{TEXT}<|endoftext|>{TEXT}"
    assert ids_of(tmp_path, text.encode()) == GPT2Tokenizer.from_pretrained(tmp_path).encode(text)
