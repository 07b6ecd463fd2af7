"""The loop that turns requests into batches, and scores into answers."""

from tokenmill.engine.request import Delta, FinishReason, Request, Sampling, Usage

__all__ = ["Delta", "FinishReason", "Request", "Sampling", "Usage"]
