"""Turns the scores of one request's rows into tokens, text and an ending."""

from collections.abc import Callable

from tokenmill.backends.batch import Entry, Scores
from tokenmill.engine.request import Delta, FinishReason
from tokenmill.engine.sequence import Sequence
from tokenmill.errors import TokenmillError
from tokenmill.text import TextStream

Sink = Callable[[Delta | TokenmillError], None]


class Answer:
    def __init__(
        self, sequence: Sequence, text: TextStream, end_tokens: frozenset[int], sink: Sink
    ) -> None:
        self.sequence, self.sink = sequence, sink
        self._text, self._end_tokens = text, end_tokens

    def extend(self, entry: Entry, rows: list[Scores]) -> Delta:
        """Sample an entry's rows in order, up to the first that did not follow from its draft."""
        sequence, delta = self.sequence, Delta(0, [], "")
        if entry.start + len(entry.tokens) == sequence.limit:  # No tokens were asked for.
            return self.finish("length", delta)
        for row, scores in enumerate(rows, 1):
            token = sequence.sampler.choose(scores, sequence.generated)
            sequence.tokens.append(token)
            drafted = row < len(rows) and token == entry.tokens[row]
            sequence.accepted += drafted
            if token in self._end_tokens:
                return self.finish("stop", delta)
            ids, text = self._text.push(token)
            delta.token_ids += ids
            delta.text += text
            if self._text.stopped_by is not None:
                return self.finish("stop", delta)
            if len(sequence.tokens) == sequence.limit:
                return self.finish("length", delta)
            if not drafted:
                break
        return delta

    def finish(self, reason: FinishReason, delta: Delta) -> Delta:
        """Make `delta` the last, with all that was held back for a character or a stop string."""
        ids, text = self._text.finish()
        if reason == "length" and self._text.stopped_by is not None:
            reason = "stop"
        return Delta(0, delta.token_ids + ids, delta.text + text, reason, self.sequence.usage())
