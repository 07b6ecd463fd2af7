"""The loop that turns requests into batches, and scores into answers."""

from tokenmill.engine.loop import Engine, Stats, Ticket
from tokenmill.engine.request import Delta, FinishReason, Request, Sampling, Usage

__all__ = ["Delta", "Engine", "FinishReason", "Request", "Sampling", "Stats", "Ticket", "Usage"]
