"""Reads a chat's answer, and calls the callbacks that watch it and may end it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tokenmill.engine import Delta
from tokenmill.library.generation.planning import Plan
from tokenmill.library.generation.results import Answer, make_answer, merge
from tokenmill.library.generation.streams import Stream
from tokenmill.text import TextStream, Tokenizer


@dataclass(frozen=True, slots=True)
class Token:
    """One token of an answer, as `on_token` gets it. It prints as its text."""

    step: int
    """How many tokens of this answer came before it."""
    id: int | None
    """None if the answer ends without another token to show, as on an end token."""
    text: str
    """The whole characters that it adds to the answer's text."""
    last: bool
    reasoning: str = ""
    """The whole characters that it adds to the reasoning."""

    def __str__(self) -> str:
        return self.text


class TurnReader:
    """Reads one turn's answer on the caller's thread. The engine may be far ahead of it."""

    def __init__(
        self,
        on_token: Callable[[Token], object] | None,
        on_progress: Callable[[int, int], object] | None,
    ) -> None:
        self.on_token, self.on_progress = on_token, on_progress
        self.stopped = False
        self._stream: Stream | None = None

    def stop(self) -> None:
        """End the answer. This takes no lock, so that a signal handler may call it."""
        self.stopped = True
        if stream := self._stream:
            stream.close()

    def read(self, stream: Stream, plan: Plan, tokenizer: Tokenizer) -> Answer:
        with stream as self._stream:
            if self.stopped:  # `stop` was called before there was a stream to close.
                stream.close()
            if not (self.on_token or self.on_progress):
                stream._wait(whole=True)
            raw = self._report_progress(stream._unparsed())
            if self.on_token:
                request = plan.request
                decoder = TextStream(
                    tokenizer, starts_text=request.starts_text, preserved=request.preserved_tokens
                )
                deltas = self._report_tokens(stream, _by_token(raw, decoder), self.on_token)
            else:
                deltas = (stream._parse(_without_cut_character(delta)) for delta in raw)
            return make_answer([merge(list(deltas))], plan.schema, plan.left_out)

    def _report_progress(self, deltas: Iterator[Delta]) -> Iterator[Delta]:
        for delta in deltas:
            if delta.progress and self.on_progress:
                self.on_progress(delta.progress.processed, delta.progress.total)
            yield delta

    def _report_tokens(
        self, stream: Stream, pieces: Iterator[Delta], on_token: Callable[[Token], object]
    ) -> Iterator[Delta]:
        for step, piece in enumerate(pieces):
            if self.stopped and not piece.finish_reason:
                piece = _cancel(stream, pieces)  # Drop the tokens that `on_token` has not seen.
            delta, last = stream._parse(piece), piece.finish_reason is not None
            id = delta.token_ids[0] if delta.token_ids else None
            token = Token(step, id, delta.text, last, delta.reasoning)
            if on_token(token) is False and not last:
                delta = stream._parse(_cancel(stream, pieces))
                yield replace(delta, text="", reasoning="", tool_calls=[])
                return
            yield delta


def _cancel(stream: Stream, pieces: Iterator[Delta]) -> Delta:
    """Cancel the answer and drop the rest of it. Returns a last delta that has its usage."""
    stream.close()
    *_, end = pieces
    return Delta(0, [], "", "cancelled", end.usage, timings=end.timings)


def _by_token(deltas: Iterator[Delta], decoder: TextStream) -> Iterator[Delta]:
    """Split the deltas into one for each token.

    A delta does not say which of its characters belong to which token, so `decoder` counts them.
    The last token stays in the delta that ends the answer.
    """
    pending, prompt = "", None
    for delta in deltas:
        pending += delta.text
        prompt = delta.prompt_logprobs or prompt
        ids, logprobs = delta.token_ids, delta.logprobs
        count = max(len(ids) - (delta.finish_reason is not None), 0)
        for at, token in enumerate(ids[:count]):
            text = pending[: len(decoder.push(token)[1])]
            pending = pending[len(text) :]
            own = logprobs and logprobs[at : at + 1]
            yield Delta(0, [token], text, logprobs=own, prompt_logprobs=prompt)
        if delta.finish_reason is not None:
            rest: dict[str, Any] = {"logprobs": logprobs and logprobs[count:], "text": pending}
            last = replace(delta, token_ids=ids[count:], prompt_logprobs=prompt, **rest)
            yield _without_cut_character(last)


def _without_cut_character(delta: Delta) -> Delta:
    """Drop the character that an answer was cut off in. If the chat goes on, it is written anew."""
    if delta.finish_reason not in (None, "stop"):
        delta.text = delta.text.removesuffix("\ufffd")
    return delta
