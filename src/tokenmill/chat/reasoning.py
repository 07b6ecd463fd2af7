"""The tags that models put around their reasoning."""

from collections.abc import Callable
from typing import Literal, NamedTuple

Phase = Literal["before", "inside", "after"]
"""Where a prompt ends, relative to the reasoning of its answer."""

WRAP_UP = "\n\nThat is enough thinking. I will answer now.\n"
"""Forced before the closing tag when the reasoning budget is spent, and hidden from the caller.
After a bare tag in mid-sentence, models go on reasoning in the content.
"""


class Tags(NamedTuple):
    open: str
    close: str
    gap: str = ""
    """What a model writes after the closing tag."""
    mention: str = ""
    """The part of `open` that a template spells out, if it writes that tag in pieces."""
    closes_all: bool = False
    """Whether `close` ends every message, so that it says nothing at the end of a prompt."""

    def phase(self, prompt: str) -> Phase:
        end = prompt[-200:].rstrip()
        if end.endswith(self.open):
            return "inside"
        return "after" if end.endswith(self.close) and not self.closes_all else "before"


_KNOWN = (
    Tags("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant"),  # gpt-oss
    Tags(" to=self<|message|>", "<|eom|>", "<|start|>assistant"),  # Muse-Glimmer
    Tags("<|channel>thought", "<channel|>"),  # Gemma 4
    Tags(  # Inkling
        "<|message_model|><|content_thinking|>",
        "<|end_message|>",
        mention="<|content_thinking|>",
        closes_all=True,
    ),
    Tags("[THINK]", "[/THINK]"),  # Mistral
    Tags("<seed:think>", "</seed:think>"),
    Tags("<think>", "</think>", "\n\n"),
)


def find_tags(source: str, is_token: Callable[[str], bool]) -> Tags | None:
    """The tags that the template mentions, or else `<think>` if the model has a token for it."""
    mentioned = next((tags for tags in _KNOWN if (tags.mention or tags.open) in source), None)
    return mentioned or (_KNOWN[-1] if is_token(_KNOWN[-1].open) else None)
