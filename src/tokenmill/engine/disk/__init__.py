"""The prompt cache on disk, and the records in which any file holds a cache."""

from tokenmill.engine.disk.tier import DiskCache, attach

__all__ = ["DiskCache", "attach"]
