"""Encodes plain text as one stream of ids."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from python_steps.files import Refusal, read_json, read_text

# Text is encoded in pieces, because a tokenizer needs a few hundred bytes for each character.
PIECE, CONTEXT = 1 << 16, 256
WORD_END = re.compile(r"\S(?=\s)")


def load_tokenizer(folder: Path) -> Any:
    import tokenizers

    whole = folder / "tokenizer.json"
    if not whole.exists() and not all((folder / f).exists() for f in ("vocab.json", "merges.txt")):
        raise unreadable(folder, "it has no tokenizer.json, nor vocab.json with merges.txt")
    try:
        if not whole.exists():
            return gpt2_tokenizer(folder)
        tokenizer = tokenizers.Tokenizer.from_str(read_text(whole))
    except Exception as error:  # the library raises nothing narrower
        source = "tokenizer.json" if whole.exists() else "vocab.json with merges.txt"
        raise unreadable(folder, f"{source}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def unreadable(folder: Path, reason: str) -> Refusal:
    return Refusal(
        f"cannot load the tokenizer in {folder} ({reason}): download it again, save it with "
        "transformers to get a tokenizer.json, or give tokens instead of text"
    )


def gpt2_tokenizer(folder: Path) -> Any:
    from tokenizers import Tokenizer, models, pre_tokenizers

    config = read_json(folder / "tokenizer_config.json")
    if not (kind := config.get("tokenizer_class") or "GPT2").startswith("GPT2"):
        raise Refusal(f"they do not say how a {kind} splits words")
    vocabulary = read_json(folder / "vocab.json")
    lines = read_text(folder / "merges.txt").split("\n")
    merges = [tuple(line.split()) for line in lines if line and not line.startswith("#version")]
    added = dict(read_json(folder / "added_tokens.json"))
    added |= {t["content"]: int(id) for id, t in config.get("added_tokens_decoder", {}).items()}
    tokenizer = Tokenizer(models.BPE(vocabulary | added, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(config.get("add_prefix_space"))
    )
    tokenizer.add_special_tokens([*added, *{"<|endoftext|>"} & vocabulary.keys()])
    return tokenizer


def encode(tokenizer: Any, text: str) -> Iterator[list[int]]:
    """The ids of the whole text, piece by piece.

    A piece ends where more text no longer changes the ids before it. It is encoded behind the end
    of the last piece, whose ids are dropped, since some tokenizers mark the start of their input.
    """

    def ids(start: int, end: int) -> list[int]:
        return list(tokenizer.encode(text[max(start, 0) : end], add_special_tokens=False).ids)

    def pieces() -> Iterator[tuple[str, int]]:
        start = overlap = 0
        search = PIECE
        while word := WORD_END.search(text, search):
            cut = word.end()
            before = ids(cut - CONTEXT, cut)
            clean = ids(cut - CONTEXT, cut + CONTEXT)[: len(before)] == before
            if clean:
                yield text[start:cut], overlap
                start, overlap = cut - CONTEXT, len(before)
            search = cut + (PIECE if clean else CONTEXT)
        yield text[start:], overlap

    remaining = pieces()
    while batch := list(itertools.islice(remaining, 16)):
        encodings = tokenizer.encode_batch([piece for piece, _ in batch], add_special_tokens=False)
        for encoding, (_, overlap) in zip(encodings, batch, strict=True):
            yield encoding.ids[overlap:]
