"""Chooses a token from a row's scores.

The order is llama.cpp's: top-k, top-p and min-p filter the untempered distribution, and the
temperature applies last. The choice is a function of the logits and of a keyed draw, and of
nothing else, so a token can be sampled again, early or in any batch with the same result.
"""

import os
from math import exp, inf, log

import numpy as np
from numpy.typing import NDArray

from tokenmill.backends.batch import MAX_TOP_K, Scores, Want
from tokenmill.engine.sampling.settings import Sampling

_CHOOSE_TOKEN = 0  # The purpose of a draw. A sampler that needs more draws gives each its own.
_MASK = 2**64 - 1
# Back ends divide by the temperature in 32-bit floats, and nothing changes beyond these.
_COLDEST, _HOTTEST = 1e-6, 1e6
_HUGE = 1e30


class Sampler:
    """The sampling of one answer. Choosing changes nothing, so a wrong draft needs no undoing."""

    def __init__(self, sampling: Sampling, vocab_size: int, choice: int = 0) -> None:
        seed = int.from_bytes(os.urandom(8)) if sampling.seed is None else sampling.seed
        self._key = _mix(_mix(_mix(0, seed), choice), _CHOOSE_TOKEN)
        self._temperature = min(sampling.temperature, _HOTTEST)
        self._top_k = min(sampling.top_k or vocab_size, vocab_size)
        self._top_p = sampling.top_p
        self._log_min_p = log(sampling.min_p) if sampling.min_p else -inf
        self._greedy = self._temperature < _COLDEST or self._top_k == 1
        self._unfiltered = self._top_k == vocab_size and self._top_p == 1 and not sampling.min_p
        self._needs_mass = self._top_k > MAX_TOP_K and (self._unfiltered or self._top_p < 1)
        self._draws: dict[int, float] = {}
        if self._greedy:
            self.want = Want(1, 1)
        elif self._needs_mass and self._top_k == vocab_size:  # A back end sums all or nothing.
            self.want = Want(1, MAX_TOP_K, self._temperature if self._unfiltered else 1.0)
        else:
            self.want = Want(1, min(self._top_k, MAX_TOP_K))

    def choose(self, scores: Scores, generated: int) -> int:
        """The token that follows `generated` tokens of the answer.

        A step has just flushed the CPU's caches, so what costs here is each piece of library code
        that is touched, not the arithmetic: plain loops are the fastest.
        """
        if self._greedy:
            return scores.ids[0]
        if generated not in self._draws:
            ahead = range(generated, generated + 64)
            self._draws = {count: (_mix(self._key, count) >> 11) / 2**53 for count in ahead}
        draw, top = self._draws[generated], scores.top
        best, mass = top[0], 0.0
        for logit in top:
            if not logit - best <= 0.0:  # NaN, or an infinite best
                return self._choose_from_row(scores, draw)
            mass += exp(logit - best)
        if self._needs_mass:
            mass = scores.mass
            if not mass > 0.0:  # NaN, or not on offer
                return self._choose_from_row(scores, draw)

        # Walk down the best tokens until a filter stops.
        nucleus = self._top_p * mass if self._top_p < 1.0 else inf
        sums, held, tempered = [], 0.0, 0.0
        for logit in top:
            if logit - best < self._log_min_p:
                break
            tempered += exp((logit - best) / self._temperature)
            sums.append(tempered)
            held += exp(logit - best)
            if held >= nucleus:
                break
        else:
            if self._top_k > MAX_TOP_K:  # Some that are not among the best pass too.
                if not self._unfiltered:
                    return self._choose_from_row(scores, draw)
                if draw * mass > tempered:
                    beyond = (draw * mass - tempered) / (mass - tempered)
                    return self._choose_from_tail(scores, beyond)
                tempered = mass
        place, point = 0, draw * tempered
        while sums[place] < point:
            place += 1
        return scores.ids[place]

    def _choose_from_tail(self, scores: Scores, draw: float) -> int:
        """With no filter, the best tokens come first in a draw's range and the rest after."""
        logits = _relative_logits(scores)
        logits[scores.ids] = -inf
        if logits.max() < -_HUGE / 2:  # No other token is possible: the mass was rounded up.
            return scores.ids[0]
        return self._pick(logits - logits.max(), draw)

    def _choose_from_row(self, scores: Scores, draw: float) -> int:
        """The same filters over the whole row, sorting only what could pass top-p."""
        logits = _relative_logits(scores)
        ids = _best(logits, self._top_k)
        if self._top_p < 1:
            weights = np.exp(logits[ids])
            mass = weights.sum()
            # All the lighter tokens together weigh less than top-p leaves out.
            heavy = weights[weights >= min((1 - self._top_p) * mass / len(ids), 1.0)]
            kept = np.searchsorted(np.sort(heavy)[::-1].cumsum(), self._top_p * mass) + 1
            ids = ids[_best(logits[ids], int(kept))]
        ids = ids[logits[ids] >= self._log_min_p]
        return int(ids[self._pick(logits[ids], draw)])

    def _pick(self, logits: NDArray[np.float64], draw: float) -> int:
        sums = np.exp(logits / self._temperature).cumsum()
        return int(np.searchsorted(sums, min(draw, 1 - 2**-50) * sums[-1], side="right"))


def _relative_logits(scores: Scores) -> NDArray[np.float64]:
    """The whole row less its best. Infinities become finite, and NaN the lowest of all."""
    logits = np.minimum(np.fmax(scores.logits(), -_HUGE), _HUGE).astype(np.float64)
    logits -= logits.max()
    return logits


def _best(logits: NDArray[np.float64], count: int) -> NDArray[np.intp]:
    """Where the `count` best are, in order of place. Of equals, the first are taken."""
    if count >= len(logits):
        return np.arange(len(logits))
    least = np.partition(logits, -count)[-count]
    taken = logits > least
    taken[np.flatnonzero(logits == least)[: count - np.count_nonzero(taken)]] = True
    return np.flatnonzero(taken)


def _mix(key: int, count: int) -> int:
    """Output number `count` of the SplitMix64 generator that starts from `key`."""
    bits = (key + (count + 1) * 0x9E3779B97F4A7C15) & _MASK
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & _MASK
    return bits ^ bits >> 31
