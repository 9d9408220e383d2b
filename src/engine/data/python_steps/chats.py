"""Renders a conversation in a model's chat template, and finds the answers in it."""

from os.path import commonprefix
from typing import Any

from python_steps.files import Refusal
from python_steps.records import outline

Span = tuple[int, int]
Message = dict[str, Any]

# Stands in for an answer, to show where the template puts it.
_MARK = "\ue000answer\ue001"


class Chat:
    def __init__(self, messages: list[Any], first: int, tools: Any) -> None:
        """The assistant's messages from number `first` on are learned."""
        self._messages = [_checked(message, number) for number, message in enumerate(messages, 1)]
        self._tools = tools
        self._answers = [
            index
            for index, message in enumerate(self._messages)
            if index >= max(first, 1) and message["role"] == "assistant"
        ]
        if not self._answers:
            raise Refusal("no message with the role `assistant` answers another. Give one to learn")

    def render(self, tokenizer: Any) -> tuple[str, list[Span]]:
        """The text, and each answer in it, to the end of its turn."""
        text = self._text(tokenizer, self._messages)
        learned = [index for index in self._answers if self._messages[index].get("weight") != 0]
        return text, [self._span(tokenizer, text, index) for index in learned]

    def _span(self, tokenizer: Any, text: str, index: int) -> Span:
        earlier, (answer, *later) = self._messages[:index], self._messages[index:]
        prompt = self._text(tokenizer, earlier, add_generation_prompt=True)
        turn = self._text(tokenizer, [*earlier, answer])
        if text.startswith(prompt) and text.startswith(turn):
            return len(prompt), len(turn)

        # Some templates treat the last turn otherwise: it gets a thought, or the system message.
        marked = [*earlier, {"role": "assistant", "content": _MARK}]
        head, mark, tail = self._text(tokenizer, marked + later).partition(_MARK)
        ending = commonprefix([tail, self._text(tokenizer, marked).partition(_MARK)[2]])
        start = len(prompt) if text.startswith(prompt) else len(commonprefix([head, text]))
        is_after_prompt = text.startswith(prompt) or start >= len(head.rstrip())
        if not (mark and is_after_prompt and text.endswith(tail[len(ending) :])):
            raise Refusal(
                f"the chat template hides where message {index + 1} is. "
                "Give the rendered strings, as `prompt` and `completion`"
            )
        return start, len(text) - len(tail) + len(ending)

    def _text(self, tokenizer: Any, messages: list[Message], **options: bool) -> str:
        try:
            render = tokenizer.apply_chat_template
            return str(render(messages, tools=self._tools, tokenize=False, **options))
        except ImportError:
            raise
        except Exception as error:  # a template may raise anything
            raise Refusal(f"the chat template refuses these messages: {error}") from None


def _checked(message: Any, number: int) -> Message:
    match message:
        case {"role": str(), "content": list(parts)} if all(map(_is_text, parts)):
            return dict(message, content="".join(part["text"] for part in parts))
        case {"role": str(), "content": str()}:
            return dict(message)
        case {"role": str(), "tool_calls": list()} if message.get("content") is None:
            return dict(message, content="")
    raise Refusal(f"message {number} is {outline(message)}. Give the strings `role` and `content`")


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
