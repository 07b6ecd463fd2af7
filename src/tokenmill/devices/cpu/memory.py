"""Memory for generated code: aligned, in huge pages if possible, and paged in and out on advice."""

import ctypes
import mmap
import sys
from contextlib import suppress
from ctypes import c_size_t, c_void_p

import numpy as np

from tokenmill.graph.tensor import Bytes

HUGE_PAGE = 2**21
_PREFETCH_BYTES = 2**17
"""Linux cuts each request down to the disk's read-ahead, which is this by default."""
_PRIVATE = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY
"""Windows has no fork to share pages with, and would reserve a copy-on-write mapping twice."""


def allocate(size: int, huge: bool = False) -> Bytes:
    """Zeros, which go back to the system with the last view of them."""
    boundary = HUGE_PAGE if huge else mmap.PAGESIZE
    mapping = mmap.mmap(-1, size + boundary, access=_PRIVATE)
    if huge:
        prefer_huge_pages(mapping)
    whole = np.frombuffer(mapping, np.uint8)
    return whole[-whole.ctypes.data % boundary :][:size]


def prefer_huge_pages(mapping: mmap.mmap) -> None:
    with suppress(AttributeError, OSError):  # only Linux has them, and not every Linux
        mapping.madvise(mmap.MADV_HUGEPAGE)


def prefetch(mapped: Bytes) -> None:
    """Asks the system to read a part of a mapped file, and does not wait for it."""
    start = mapped.ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE
    end = mapped.ctypes.data + len(mapped)
    if sys.platform == "win32":
        this_process, span = c_void_p(-1), (c_size_t * 2)(start, end - start)
        _system.PrefetchVirtualMemory(this_process, c_size_t(1), span, 0)
    else:
        for first in range(start, end, _PREFETCH_BYTES):
            size = min(end - first, _PREFETCH_BYTES)
            _system.madvise(c_void_p(first), c_size_t(size), mmap.MADV_WILLNEED)


def release(mapped: Bytes) -> None:
    """Lets the system take back the pages that lie wholly within a part of a mapped file."""
    start = mapped.ctypes.data + -mapped.ctypes.data % mmap.PAGESIZE
    size = max(mapped.ctypes.data + len(mapped) - start, 0) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "win32":  # Unlocking pages that are not locked drops them from the process.
        _system.VirtualUnlock(c_void_p(start), c_size_t(size))
    else:
        _system.madvise(c_void_p(start), c_size_t(size), mmap.MADV_DONTNEED)


# Python's own madvise would hold the GIL while the disk's queue is full, and Windows has none.
if sys.platform == "win32":
    _system = ctypes.windll.kernel32
else:
    _system = ctypes.CDLL(None)
