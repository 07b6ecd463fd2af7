"""What the back end's pages and state slots hold, who uses them, and which are given up first."""

from tokenmill.engine.cache.prefixes import Cache, Match
from tokenmill.engine.cache.table import PageTable, Piece

__all__ = ["Cache", "Match", "PageTable", "Piece"]
