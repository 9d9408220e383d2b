"""Encodes texts, conversations and completions, in the form that documents.h describes."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from python_steps.files import Refusal
from python_steps.records import read_records

Span = tuple[int, int]
Messages = list[dict[str, Any]]


def encode_documents(path: Path, folder: Path | None) -> Iterator[list[int]]:
    """`folder` holds the tokenizer. Without one, the ids are bytes."""
    encoder = TokenEncoder(folder) if folder else ByteEncoder()
    for place, record in read_records(path):
        try:
            ids = _ids_of(record, encoder)
        except Refusal as error:
            raise Refusal(f"{path}, {place}: {error}") from None
        yield [len(ids), *ids]


def _ids_of(record: Any, encoder: "TokenEncoder | ByteEncoder") -> list[int]:
    try:
        json.dumps(record, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise Refusal(f"{half!a} is half of a character. Take it out") from None
    match record:
        case {"messages": list(messages)}:
            return encoder.conversation(_checked(messages, 0), 0, record.get("tools"))
        case {"prompt": list(prompt), "completion": list(completion)}:
            messages = _checked(prompt + completion, len(prompt))
            return encoder.conversation(messages, len(prompt), record.get("tools"))
        case {"prompt": str(prompt), "completion": str(completion)}:
            return encoder.completion(prompt, completion)
        case {"text": str(text)}:
            return encoder.completion("", text) if text else []
    raise Refusal(
        f"it is {_outline(record)}. Give an object with a string `text`, a list `messages`, "
        "or `prompt` and `completion`"
    )


def _outline(value: Any) -> str:
    if not isinstance(value, dict):
        return "null" if value is None else type(value).__name__
    fields = (f"{key}: {_outline(item)}" for key, item in value.items())
    return "{" + ", ".join(fields)[:200] + "}"


def _checked(messages: list[Any], first: int) -> Messages:
    for number, message in enumerate(messages, 1):
        match message:
            case {"role": str(), "content": str()} | {"role": str(), "tool_calls": list()}:
                continue
        raise Refusal(
            f"message {number} is {_outline(message)}. Give the strings `role` and `content`"
        )
    if not _answers_in(messages, first):
        raise Refusal("no message with the role `assistant` answers another. Give one to learn")
    # Parquet gives each message the fields of all.
    return [{key: value for key, value in m.items() if value is not None} for m in messages]


def _answers_in(messages: Messages, first: int) -> list[int]:
    return [i for i in range(max(first, 1), len(messages)) if messages[i]["role"] == "assistant"]


class ByteEncoder:
    def completion(self, prompt: str, completion: str) -> list[int]:
        return [*(~byte for byte in prompt.encode()), *completion.encode()]

    def conversation(self, messages: Messages, first: int, tools: Any) -> list[int]:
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
        ids, end = (
            self._encode(text, [(len(prompt), len(text))], True),
            self._tokenizer.eos_token_id,
        )
        if end is None:
            return ids
        return [*(ids[:-1] if ids[-1:] in ([end], [~end]) else ids), end]

    def conversation(self, messages: Messages, first: int, tools: Any) -> list[int]:
        """The assistant's messages from number `first` on are learned, to the end of their turn."""
        text, spans = self._render(messages, tools), []
        for index in _answers_in(messages, first):
            before = self._render(messages[:index], tools, add_generation_prompt=True)
            turn = self._render(messages[: index + 1], tools)
            # A template may put an empty thought before the last answer, and before no other.
            answer = turn[max(turn.rfind(messages[index].get("content", "").strip()), 0) :]
            start = len(os.path.commonprefix([before, text]))
            if text.startswith(turn):
                spans.append((start, len(turn)))
            elif text.startswith(before) and answer and answer in text[start:]:
                spans.append((start, text.index(answer, start) + len(answer)))
            else:
                raise Refusal(
                    f"the chat template rewrites message {index + 1} once others follow it. "
                    "Give each answer a line of its own, as `prompt` and `completion`"
                )
        return self._encode(text, spans, False)

    def _render(self, messages: Messages, tools: Any, **options: bool) -> str:
        if not self._tokenizer.chat_template:
            raise Refusal(
                f"messages need a chat template, and {self._folder} has none. Give an instruct "
                "model, or put a chat_template.jinja there"
            )
        try:
            render = self._tokenizer.apply_chat_template
            return str(render(messages, tools=tools, tokenize=False, **options))
        except ImportError:
            raise
        except Exception as error:  # a template may raise anything
            raise Refusal(f"the chat template refuses these messages: {error}") from None

    def _encode(self, text: str, learned: list[Span], add_special: bool) -> list[int]:
        found = self._tokenizer(text, add_special_tokens=add_special, return_offsets_mapping=True)
        return [
            token if any(start < end <= stop for start, stop in learned) else ~token
            for token, (_, end) in zip(found["input_ids"], found["offset_mapping"], strict=True)
        ]
