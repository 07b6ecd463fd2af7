"""Tokenizers with a compiler each, and ways to drive a matcher with no model."""

import json
from functools import cache

import numpy as np

from tests import tiny
from tokenmill.checkpoints import open_checkpoint
from tokenmill.engine.grammar import Compiler
from tokenmill.text import Tokenizer
from tokenmill.text.vocabulary import compile_vocabulary

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Bench:
    def __init__(self, tokenizer, ends=(2,), padding=0):
        self.tokenizer, self.ends = tokenizer, ends
        self.size = tokenizer.vocab_size + padding
        self.matcher = Compiler(tokenizer, self.size, ends).matcher

    def encode(self, text):
        return self.tokenizer.encode(text, add_special=False, parse_special=True)

    def spell(self, tokens):
        return b"".join(map(self.tokenizer.spelling, tokens)).decode(errors="replace")

    def allowed(self, matcher):
        if (mask := matcher.mask()) is None:
            return np.arange(self.size)
        return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))

    def after(self, grammar, text, preserved=()):
        """The matcher after `text`, or None. Where it forces tokens, they split the text."""
        matcher, rest = self.matcher(grammar, preserved), text.encode()
        tokens = self.encode(text)
        while rest:
            token = (matcher.forced() or tokens)[0]
            piece = self.tokenizer.spelling(token)
            mask = matcher.mask()
            allowed = mask is None or bool(mask[token // 32] >> token % 32 & 1)
            assert allowed == matcher.allows(token)
            if not allowed or not rest.startswith(piece):
                return None
            matcher.accept(token)
            rest = rest[len(piece) :]
            tokens = tokens[1:] if token == tokens[0] else self.encode(rest.decode())
        return matcher

    def accepts(self, grammar, text, preserved=()):
        matcher = self.after(grammar, text, preserved)
        return matcher is not None and matcher.allows(self.ends[0])

    def sample(self, grammar, rng, limit=300):
        """Temperature 1 on random logits that lean to closing marks. None if it does not end."""
        matcher, tokens = self.matcher(grammar), []
        for _ in range(limit):
            allowed = self.allowed(matcher)
            weights = np.cumsum(self._weights()[allowed])
            token = int(allowed[np.searchsorted(weights, rng.random() * weights[-1])])
            assert matcher.allows(token)
            if token in self.ends:
                return self.spell(tokens)
            matcher.accept(token)
            tokens.append(token)
        return None

    @cache  # noqa: B019
    def _weights(self):
        logits = np.random.default_rng(0).normal(size=self.size)
        for token in range(self.size):
            piece = self.tokenizer.token_bytes(token)
            logits[token] += 4 * (b'"' in piece) + 3 * (piece in (b"]", b"}", b",", b"@", b"."))
            logits[token] += 5 * (token in self.ends) - 3 * piece.isspace()
        return np.exp(logits)


@cache
def smol():
    return Bench(open_checkpoint(SMOL).tokenizer, padding=37)


@cache
def small(special=(), added=()):
    """Every byte and a few words, with `special` control tokens and `added` plain ones."""
    trained = tiny.byte_level_tokenizer()
    trained.add_special_tokens(list(special))
    trained.add_tokens(list(added))
    return Bench(Tokenizer(compile_vocabulary(json.loads(trained.to_str()))))
