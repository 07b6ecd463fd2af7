"""Files on disk: atomic writes, the cache folder, and eviction from it."""

from tokenmill.storage.cache import (
    KINDS,
    cache_folder,
    cache_path,
    cache_root,
    checksum,
    entries,
    is_ours,
    mark_used,
    read,
    read_or_build,
    remove,
    sizes,
    write_whole,
)
from tokenmill.storage.eviction import (
    evict,
    evict_if_due,
    make_room,
    packed_by_source,
    record_sources,
    remove_partial_weights,
    remove_with_note,
)
from tokenmill.storage.writing import hold, is_held, replace

__all__ = [
    "KINDS",
    "cache_folder",
    "cache_path",
    "cache_root",
    "checksum",
    "entries",
    "evict",
    "evict_if_due",
    "hold",
    "is_held",
    "is_ours",
    "make_room",
    "mark_used",
    "packed_by_source",
    "read",
    "read_or_build",
    "record_sources",
    "remove",
    "remove_partial_weights",
    "remove_with_note",
    "replace",
    "sizes",
    "write_whole",
]
