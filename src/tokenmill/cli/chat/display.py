"""What the chat shows beside its answers: speeds, what was left out, and an earlier chat's end."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tokenmill.cli.terminal import AnswerPrinter, print_note, print_text

if TYPE_CHECKING:
    from tokenmill.library import Answer

_SHOWN_MESSAGES = 4
_SHOWN_CHARACTERS = 2000  # of each: a message may be a whole piped file


def speeds(answer: "Answer", context: int) -> str:
    usage, timings = answer.usage, answer.timings
    prompt = f"prompt: {usage.prompt_tokens} tokens, {usage.cached_tokens} cached"
    written = f"answer: {usage.completion_tokens} tokens"
    if timings:
        prompt += _rate(usage.prompt_tokens - usage.cached_tokens, timings.prompt)
        # The first token's time counts as the prompt's.
        written += _rate(usage.completion_tokens - 1, timings.generation)
    return f"[{prompt} | {written} | context: {usage.total_tokens} of {context}]"


def left_out(answer: "Answer", context: int) -> str:
    messages = _count(len(answer.left_out), "old message")
    return f"[The chat has outgrown {context} tokens, so the model no longer sees {messages}.]"


def show_end(messages: Sequence[Mapping[str, Any]], markdown: bool) -> None:
    said = [message for message in messages if message["role"] in ("user", "assistant")]
    if (hidden := len(said) - _SHOWN_MESSAGES) > 0:
        print_note(f"[{_count(hidden, 'earlier message')}]\n")
    for message in said[-_SHOWN_MESSAGES:]:
        if len(text := _text_of(message)) > _SHOWN_CHARACTERS:
            # Markdown that is cut could begin inside a block of code.
            print_text(f"{'> ' * (message['role'] == 'user')}...{text[-_SHOWN_CHARACTERS:]}\n")
        elif message["role"] == "user":
            print_text(f"> {text}\n")
        else:
            with AnswerPrinter(markdown) as printer:
                printer.show("", text)
        if message["role"] == "assistant":
            print_note("")


def excerpt(message: Mapping[str, Any]) -> str:
    return textwrap.shorten(_text_of(message)[:200], 60, placeholder="...")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _text_of(message: Mapping[str, Any]) -> str:
    if isinstance(content := message["content"], str):
        return content
    return " ".join(part.get("text", f"[{part['type']}]") for part in content)


def _rate(tokens: int, seconds: float) -> str:
    return f", {seconds:.2f} s, {tokens / seconds:.1f} tokens/s" if min(tokens, seconds) > 0 else ""
