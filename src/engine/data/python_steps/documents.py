"""Encodes texts, conversations and completions, in the form that documents.h describes."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from python_steps.chats import Chat, Span
from python_steps.files import Refusal
from python_steps.records import outline, read_records

FIELDS = ("messages", "tools", "prompt", "completion", "text")


class ByteEncoder:
    def completion(self, prompt: str, completion: str) -> list[int]:
        return [*(~byte for byte in prompt.encode()), *completion.encode()]

    def chat(self, chat: Chat) -> list[int]:
        raise Refusal("messages need a chat template. Give a --model that has a tokenizer with one")


class TokenEncoder:
    def __init__(self, folder: Path) -> None:
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        from transformers import AutoTokenizer

        self._folder = folder
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # the library raises nothing narrower
            raise Refusal(
                f"cannot load the tokenizer in {folder} ({error}): download it again"
            ) from None

    def completion(self, prompt: str, completion: str) -> list[int]:
        text = prompt + completion
        ids = self._encode(text, [(len(prompt), len(text))], add_special=True)
        if (end := self._tokenizer.eos_token_id) is None:
            return ids
        return [*(ids[:-1] if ids[-1:] in ([end], [~end]) else ids), end]

    def chat(self, chat: Chat) -> list[int]:
        if not self._tokenizer.chat_template:
            raise Refusal(
                f"messages need a chat template, and {self._folder} has none. Give an instruct "
                "model, or put a chat_template.jinja there"
            )
        return self._encode(*chat.render(self._tokenizer), add_special=False)

    def _encode(self, text: str, learned: list[Span], add_special: bool) -> list[int]:
        found = self._tokenizer(text, add_special_tokens=add_special, return_offsets_mapping=True)
        return [
            token if any(start < end <= stop for start, stop in learned) else ~token
            for token, (_, end) in zip(found["input_ids"], found["offset_mapping"], strict=True)
        ]


def encode_documents(path: Path, folder: Path | None) -> Iterator[list[int]]:
    """`folder` holds the tokenizer. Without one, the ids are bytes."""
    encoder = TokenEncoder(folder) if folder else ByteEncoder()
    for place, record in read_records(path, FIELDS):
        try:
            ids = _ids_of(record, encoder)
        except Refusal as error:
            raise Refusal(f"{path}, {place}: {error}") from None
        yield [len(ids), *ids] if any(token >= 0 for token in ids[1:]) else [0]


def _ids_of(record: Any, encoder: TokenEncoder | ByteEncoder) -> list[int]:
    if isinstance(record, dict):
        _check_characters([record.get(field) for field in FIELDS])
    match record:
        case {"messages": list(messages)}:
            return encoder.chat(Chat(messages, 0, record.get("tools")))
        case {"prompt": list(prompt), "completion": list(completion)}:
            return encoder.chat(Chat(prompt + completion, len(prompt), record.get("tools")))
        case {"prompt": str(prompt), "completion": str(completion)}:
            return encoder.completion(prompt, completion)
        case {"text": str(text)}:
            return encoder.completion("", text) if text else []
    raise Refusal(
        f"it is {outline(record)}. Give an object with a string `text`, a list `messages`, "
        "or `prompt` and `completion`"
    )


def _check_characters(value: Any) -> None:
    try:
        json.dumps(value, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise Refusal(f"{half!a} is half of a character. Take it out") from None
