"""Foresees where later prompts will leave a sequence.

Full pages can be reused up to any token. Windows and recurrent state can only be picked up
where they were kept, so they are kept at these lengths.
"""

from tokenmill.engine.cache.index import common

INTERVAL = 512
"""Tokens from one regular snapshot to the next. A power of two."""


def of_prompt(tokens: list[int], end_tokens: frozenset[int], window: int) -> set[int]:
    # The first message is a system prompt. An edit of the last message goes back to the end of
    # the one before, and a template that rewrites the answer to the end of the last.
    ends = [length for length, token in enumerate(tokens, 1) if token in end_tokens]
    # The same prompt again must still compute its last token.
    marks = {*ends[:1], *ends[-2:], len(tokens) - 1}
    # Further back, marks thin out as a ruler's do, so that going back costs in proportion to how
    # far. Each is the last odd multiple of its step: one that a shorter prompt had marked too.
    step = INTERVAL
    while step < len(tokens):
        if step >= 4 * window:
            marks.add((len(tokens) // step - 1 | 1) * step)
        step *= 2
    return marks


def parting(ours: list[int], theirs: list[int], start: int, end: int) -> int | None:
    """The most of `ours` that `theirs` can reuse, if that is past `start` and at most `end`."""
    theirs_ahead = theirs[start : min(end + 1, len(theirs) - 1)]
    length = start + common(ours[start : end + 1], theirs_ahead)
    return length if start < length <= end and ours[:start] == theirs[:start] else None
