"""Lets a draft model serve a model with the same tokenizer, but another padding of its rows."""

from dataclasses import replace

import numpy as np

from tokenmill.backends.batch import Batch, Runner, Scores
from tokenmill.backends.tensor import Floats


class Resized:
    """A runner that seems to have `vocab_size` tokens. Any stand-in will do: it only guesses."""

    def __init__(self, runner: Runner, vocab_size: int) -> None:
        self._runner, self.vocab_size = runner, vocab_size
        self.context, self.pages, self.states = runner.context, runner.pages, runner.states
        self.window, self.window_pages = runner.window, runner.window_pages
        self.max_rows, self.summary = runner.max_rows, runner.summary

    def run(self, batch: Batch) -> list[list[Scores]]:
        size = self._runner.vocab_size
        entries = [
            entry._replace(tokens=[token if token < size else 0 for token in entry.tokens])
            for entry in batch.entries
        ]
        outputs = self._runner.run(replace(batch, entries=entries))
        return [[self._fitted(scores) for scores in rows] for rows in outputs]

    def close(self) -> None:
        self._runner.close()

    def _fitted(self, scores: Scores) -> Scores:
        def row() -> Floats:
            logits = scores.logits()[: self.vocab_size]
            return np.pad(logits, (0, self.vocab_size - len(logits)), constant_values=-np.inf)

        ids = [token if token < self.vocab_size else 0 for token in scores.ids]
        return Scores(ids, scores.top, scores.mass, row)
