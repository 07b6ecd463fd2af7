"""Leaves the oldest turns out of a conversation that has outgrown the context.

The choice depends on the request alone, so the answer does too. Cuts lie on a grid that is measured
from the conversation's start, and the earliest one that fits is taken. So the next requests of that
conversation take the same cut, and find their prompts' start in the cache, until it no longer fits.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any, NamedTuple, Protocol, TypeVar

from tokenmill.chat.templates.media import STAND_IN
from tokenmill.chat.templates.messages import normalize
from tokenmill.errors import ContextLengthError, RequestError
from tokenmill.library.inputs import texts_in
from tokenmill.options import Message
from tokenmill.text import Tokenizer

# Shares of the room, which is the context without the system prompt and the tools.
_ANSWER_SHARE = 1 / 4
_STEP_SHARE = 3 / 8
_LEAST_KEPT_SHARE = 1 / 6
_REFINEMENTS = (1, 2, 4)
"""While too little is kept, the step and the answer's share are divided by each of these."""

# For estimates, which only space the grid. Whether a prompt fits is always counted exactly.
_MESSAGE_TOKENS = 4
_MEDIA_TOKENS = 256
_SAMPLE_CHARACTERS = 256
_CHARACTERS_PER_TOKEN = 6  # Few conversations have more.

_MESSAGE_INDEX = re.compile(r"(?<=\Amessages\[)\d+")


class _Cut(NamedTuple):
    """Of the messages between the system prompt and `end`, only those in `kept` stay."""

    end: int
    task: range = range(0)
    """For a cut within a turn, the messages by which the user began that turn."""
    update: tuple[int, ...] = ()
    """The user's last text message between `task` and `end`, which may have changed the task."""

    @property
    def kept(self) -> list[int]:
        return [*self.task, *self.update]


class _HasLength(Protocol):
    @property
    def length(self) -> int: ...


_Plan = TypeVar("_Plan", bound=_HasLength)


class Truncation:
    """Plans a request for as many of a conversation's latest turns as leave room for an answer."""

    def __init__(self, tokenizer: Tokenizer, context: int) -> None:
        self._tokenizer, self._context = tokenizer, context

    def fit(
        self,
        messages: Sequence[Message],
        plan_for: Callable[[Sequence[Message]], _Plan],
        max_tokens: int | None,
    ) -> tuple[_Plan, tuple[int, ...]]:
        """The plan for the messages that stay, and the indexes of those that are left out.

        If even the last turn is too long, this is the plan for that turn, which the engine refuses.
        """
        context, start = self._context, system_count(messages)
        whole = _Cut(start)
        wanted = max_tokens or context

        def left_out(cut: _Cut) -> tuple[int, ...]:
            return tuple(sorted({*range(start, cut.end)} - {*cut.kept}))

        @lru_cache(3)  # A plan holds its decoded media.
        def planned(cut: _Cut) -> _Plan:
            kept = [*range(start), *cut.kept, *range(cut.end, len(messages))]
            try:
                return plan_for([messages[at] for at in kept])
            except RequestError as error:  # Name a faulty message by its place in the request.
                error.args = (_MESSAGE_INDEX.sub(lambda at: str(kept[int(at[0])]), str(error)),)
                raise

        @cache
        def length(cut: _Cut) -> int:
            try:
                return planned(cut).length
            except ContextLengthError:
                return context

        short = sum(map(len, texts_in(messages))) < _CHARACTERS_PER_TOKEN * context
        if short and length(whole) + min(wanted, context * _ANSWER_SHARE) <= context:
            return planned(whole), ()
        checked = normalize(messages, [])
        if not (cuts := list(_cuts(checked, start))):
            return planned(whole), ()

        fixed = plan_for(opening(messages)).length
        room = max(context - fixed, 1)
        sizes = map(self._estimate, checked[start:])
        offsets = [0] * start + [*accumulate(sizes, initial=0)]
        for divisor in _REFINEMENTS:
            limit = context - min(wanted, room * _ANSWER_SHARE / divisor)
            grid = [whole, *_on_grid(cuts, offsets, room * _STEP_SHARE / divisor)]
            cut = _earliest(grid, length, limit) or cuts[-1]
            enough = cut != cuts[-1] and length(cut) - fixed >= room * _LEAST_KEPT_SHARE
            if enough or cut == whole:
                break
        return planned(cut), left_out(cut)

    def _estimate(self, message: dict[str, Any]) -> int:
        """About how many tokens a message takes. A long one is judged by its two ends."""
        text, media = STAND_IN.subn("", message["content"])
        if "tool_calls" in message:  # Most templates drop the reasoning of other messages.
            calls = [call["function"] for call in message["tool_calls"]]
            text += f"{message.get('reasoning_content', '')}{calls}"
        sample = text
        if len(text) > 2 * _SAMPLE_CHARACTERS:
            sample = text[:_SAMPLE_CHARACTERS] + text[-_SAMPLE_CHARACTERS:]
        tokens = len(self._tokenizer.encode(sample, add_special=False, parse_special=False))
        return _MESSAGE_TOKENS + media * _MEDIA_TOKENS + tokens * len(text) // max(len(sample), 1)


def system_count(messages: Sequence[Message]) -> int:
    """How many system messages a conversation starts with. They are its system prompt."""
    for at, message in enumerate(messages):
        if not isinstance(message, Mapping) or message.get("role") not in ("system", "developer"):
            return at
    return len(messages)


def opening(messages: Sequence[Message]) -> list[Message]:
    """The shortest conversation with the same system prompt."""
    return [*messages[: system_count(messages)], {"role": "user", "content": "\u00a7"}]


def _cuts(messages: list[dict[str, Any]], start: int) -> Iterator[_Cut]:
    """Each place where the kept messages may start: before a turn, or before a later tool call.

    A turn ends with an answer that calls no tool. A user's message that follows a call or a result
    is part of the same turn, since agents put reminders and their tools' images there.
    """
    parted = _parting_a_call(messages)
    turn, answered = start, None  # where this turn starts, and its first message by the assistant
    update: tuple[int, ...] = ()
    previous = start  # the last message that is not a system message
    for at in range(start, len(messages)):
        if (role := messages[at]["role"]) == "system":
            continue
        before = messages[previous]
        ends_turn = before["role"] == "assistant" and "tool_calls" not in before
        if role == "user" and ends_turn and not parted[previous + 1]:
            turn, answered, update = previous + 1, None, ()
            yield _Cut(turn)
        elif role == "user" and answered is not None:
            if not STAND_IN.search(messages[at]["content"]):  # An image here is usually a tool's.
                update = (at,)
        elif role == "assistant" and answered is None:
            answered = at
        # A last message by the assistant is continued, so it needs the results before it.
        elif role == "assistant" and before["role"] != "assistant" and at < len(messages) - 1:
            assert answered is not None
            if not parted[at]:
                yield _Cut(at, range(turn, answered), update)
        previous = at


def _parting_a_call(messages: list[dict[str, Any]]) -> list[bool]:
    """For each message, whether a cut just before it would keep a result but not its call."""
    calls: dict[str | None, int] = {}  # Each id's message. None stands for the latest call.
    needs = []
    for at, message in enumerate(messages):
        for call in message.get("tool_calls", ()):
            calls[call.get("id")] = calls[None] = at
        is_result = message["role"] == "tool"
        needs.append(calls.get(message.get("tool_call_id"), at) if is_result else at)
    earliest = reversed([*accumulate(reversed(needs), min)])
    return [needed < at for at, needed in enumerate(earliest)]


def _on_grid(cuts: list[_Cut], offsets: list[int], step: float) -> Iterator[_Cut]:
    """The first cut after each multiple of `step` tokens. Only a turn longer than that is split."""
    reached = 0.0
    for cut in cuts:
        if cut.task and offsets[cut.end] - offsets[cut.task.start] < step:
            continue
        if offsets[cut.end] // step > reached:
            reached = offsets[cut.end] // step
            yield cut


def _earliest(cuts: list[_Cut], length: Callable[[_Cut], int], limit: float) -> _Cut | None:
    """The earliest cut within the limit. It is sought from the end, where prompts are short."""
    count, span = len(cuts), 1
    while span < count and length(cuts[-span]) <= limit:
        span *= 2
    low, high = max(count - span, 0), count - span // 2
    found = bisect_left(cuts, True, low, high, key=lambda cut: length(cut) <= limit)
    return cuts[found] if found < count else None
