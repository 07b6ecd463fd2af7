"""The samplers that rule tokens out. Each takes logits, and gives the places that stay."""

from math import log

import numpy as np

from tokenmill.engine.sampling.rows import Ids, Logits, best, softmax

top_k = best


def top_p(logits: Logits, share: float, min_keep: int = 0) -> Ids:
    chances = softmax(logits)
    # All the lighter tokens together weigh less than is left out, so they need no sorting.
    heavy = chances[chances >= min((1 - share) / len(chances), chances.max())]
    count = int(np.sort(heavy)[::-1].cumsum().searchsorted(share)) + 1
    return best(logits, max(count, min_keep))


def min_p(logits: Logits, share: float, min_keep: int = 0) -> Ids:
    places = np.flatnonzero(logits - logits.max() >= log(share))
    return places if len(places) >= min_keep else best(logits, min_keep)


def typical(logits: Logits, share: float, min_keep: int = 0) -> Ids:
    chances = softmax(logits)
    # A token's surprise is as far from the entropy as its logit is from the mean logit.
    distances = np.abs(logits - (chances * logits).sum())
    count = int(chances[distances.argsort()].cumsum().searchsorted(share, side="right")) + 1
    return best(-distances, max(count, min_keep))


def top_n_sigma(logits: Logits, sigmas: float) -> Ids:
    return np.flatnonzero(logits >= logits.max() - sigmas * float(logits.std()))


def xtc(logits: Logits, threshold: float, min_keep: int = 0) -> Ids:
    """Leaves out all but the last of the tokens whose chance reaches the threshold."""
    dropped = int(np.count_nonzero(softmax(logits) >= threshold)) - 1
    places = np.arange(len(logits))
    if dropped < 1 or len(logits) - dropped < min_keep:
        return places
    return np.delete(places, best(logits, dropped))
