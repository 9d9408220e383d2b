"""The steps of python_step.h, compiled into the library as text. It never imports torch.

Usage: STEP ARGUMENT... The step prints its result, or why there is none.
"""

import array
import contextlib
import itertools
import json
import os
import re
import signal
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

BAD_INPUT, UNSUITABLE = 2, 3

# Text is encoded in pieces, because a tokenizer needs a few hundred bytes for each character.
PIECE, CONTEXT = 1 << 16, 256
WORD_END = re.compile(r"\S(?=\s)")


class Refusal(Exception):
    """A message for the user."""


def download(name: str, tokenizer_files: list[str], with_weights: bool) -> Path:
    """Fills the hub's cache, and returns the snapshot's folder."""
    from huggingface_hub import errors, hf_hub_download

    files: list[Path] = []

    def fetch(file: str) -> bool:
        revision = files[0].parent.name if files else None
        try:
            files.append(Path(hf_hub_download(name, file, revision=revision)).absolute())
        except errors.RepositoryNotFoundError:
            raise
        except Exception as error:
            # Mirrors answer with a bare 404. Without an answer, the file may well exist.
            answer = getattr(error.__cause__ or error, "response", getattr(error, "response", None))
            if answer is None or answer.status_code != 404:
                raise
            return False
        return True

    def fetch_weights(file: str) -> bool:
        if fetch(file):
            return True
        if not fetch(f"{file}.index.json"):
            return False
        for shard in sorted(set(read_json(files[-1])["weight_map"].values())):
            if not fetch(shard):
                raise Refusal(f"the index of {name} names {shard}, which the hub does not have")
        return True

    try:
        if not fetch("config.json"):
            raise Refusal(f"{name} is not a folder, and the hub has no config.json by that name")
        for file in [*tokenizer_files, "generation_config.json"]:
            fetch(file)
        if with_weights and not any(map(fetch_weights, ["model.safetensors", "pytorch_model.bin"])):
            raise Refusal(f"{name} has neither model.safetensors nor pytorch_model.bin on the hub")
    except errors.GatedRepoError:
        raise Refusal(f"{name} is gated: accept its terms on the hub and set HF_TOKEN") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise Refusal(
            f"{name} is neither a folder nor a model on the hub: "
            "check the spelling, or set HF_TOKEN if it is private"
        ) from None
    except (Refusal, ImportError):
        raise
    except Exception as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise Refusal(
            f"{name} is not a folder, and the hub did not deliver it ({reason}): "
            "check the spelling and the network, or give a folder"
        ) from None
    return files[0].parent


def read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data)).lstrip("\ufeff").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise Refusal(f"{path} is not UTF-8 at byte {error.start}: save it as UTF-8") from None


def read_json(path: Path) -> Any:
    return json.loads(read_text(path)) if path.exists() else {}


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


def write_npy(file: BinaryIO, pieces: Iterator[list[int]]) -> None:
    file.seek(128)
    for piece in pieces:
        file.write(array.array("i", piece))
    header = f"{{'descr': '<i4', 'fortran_order': False, 'shape': ({(file.tell() - 128) // 4},), }}"
    file.seek(0)
    file.write(b"\x93NUMPY\x01\x00" + (118).to_bytes(2, "little") + f"{header:117}\n".encode())


@contextlib.contextmanager
def created_atomically(entry: Path) -> Iterator[BinaryIO]:
    partial = entry.with_suffix(f".{uuid.uuid4().hex}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(entry)
    finally:
        partial.unlink(missing_ok=True)


def main(step: str, *arguments: str) -> tuple[int, str]:
    try:
        if step != "tokenize":
            return 0, str(download(arguments[0], list(arguments[1:]), step == "download"))
        entry, folder, text = map(Path, arguments)
        with created_atomically(entry) as file:
            write_npy(file, encode(load_tokenizer(folder), read_text(text)))
    except ImportError as error:
        return UNSUITABLE, str(error)
    except (Refusal, OSError) as error:
        return BAD_INPUT, str(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT, "interrupted"
    return 0, ""


if __name__ == "__main__":
    status, message = main(*sys.argv[1:])
    sys.stdout.buffer.write(os.fsencode(message))
    sys.exit(status)
