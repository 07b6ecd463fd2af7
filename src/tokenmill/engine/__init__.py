"""The loop that turns requests into batches, and scores into answers."""

from tokenmill.engine.loop import Engine, Stats, Ticket
from tokenmill.engine.request import Delta, FinishReason, Logprob, ReasoningBudget, Request, Usage
from tokenmill.engine.sampling import Sampling

__all__ = [
    "Delta",
    "Engine",
    "FinishReason",
    "Logprob",
    "ReasoningBudget",
    "Request",
    "Sampling",
    "Stats",
    "Ticket",
    "Usage",
]
