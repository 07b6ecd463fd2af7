"""Chooses each token, as a function of the logits, the tokens so far and a keyed draw."""

from tokenmill.engine.sampling.sampler import Recording, Sampler
from tokenmill.engine.sampling.settings import Sampling

__all__ = ["Recording", "Sampler", "Sampling"]
