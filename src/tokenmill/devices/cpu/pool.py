"""The thread pool, of which each replica has one. Workers run programs in native code, and sleep
in Python when there is none."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable

import numpy as np

from tokenmill.devices.cpu import jit, memory, numa
from tokenmill.devices.cpu.isa import SETS
from tokenmill.devices.cpu.kernels import walk
from tokenmill.runtime import host
from tokenmill.runtime.host import Core
from tokenmill.runtime.options import RunnerOptions

SCRATCH_BYTES = 2**20
_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


class _NativeThread:
    """What one thread needs to call the native loop of `walk.py`: its number and scratch memory."""

    def __init__(self, shared: np.ndarray, thread: int) -> None:
        if sys.platform == "win32":
            yield_cpu = ctypes.windll.kernel32.SwitchToThread
        else:
            yield_cpu = ctypes.CDLL(None).sched_yield
        address = ctypes.cast(yield_cpu, ctypes.c_void_p).value or 0
        self._walk = _KERNEL(jit.load(walk.walk, SETS["plain"]))
        self._arguments = (ctypes.c_int64 * 5)(shared.ctypes.data, 0, 0, thread, address)
        self._shared = shared  # a worker may still read it when Python, exiting, frees the pool
        self._scratch = memory.allocate(SCRATCH_BYTES)
        self._scratch_address = self._scratch.ctypes.data

    def walk(self, program: int = 0, stays: bool = True) -> None:
        self._arguments[1], self._arguments[2] = program, stays
        self._walk(self._arguments, 0, 0, self._scratch_address)


class Pool:
    """Runs one program at a time, so that the threads of several models never compete."""

    def __init__(self, cores: tuple[Core, ...] = ()) -> None:
        self.cores = cores
        """The core of each thread, if they are pinned."""
        self.lock = threading.Lock()
        self._shared = memory.allocate(8 * walk.SHARED_WORDS).view(np.int64)
        self._words = self._shared.data  # Quicker than NumPy when the CPU's caches are cold.
        self._leader: _NativeThread | None = None
        self._wakeups: list[threading.Event] = []

    def run(self, table: int, threads: int, meanwhile: Callable[[], None] | None = None) -> None:
        """Run the table at this address on the calling thread and `threads - 1` workers.

        The calling thread first does `meanwhile`, and the workers steal its tasks until it joins.
        """
        with self.lock:
            self._leader = self._leader or _NativeThread(self._shared, 0)
            while len(self._wakeups) < threads - 1:
                self._start_worker()
            self._words[walk.THREADS], self._words[walk.RUNNING] = threads, 1
            for wakeup in self._wakeups[: threads - 1]:
                if not wakeup.is_set():
                    wakeup.set()
            try:
                if meanwhile:
                    self._leader.walk(table, stays=False)
                    table = 0
                    meanwhile()
            finally:
                if self.cores:
                    with numa.pinned(self.cores[0]):
                        self._leader.walk(table)
                else:
                    self._leader.walk(table)

    def _start_worker(self) -> None:
        wakeup, number = threading.Event(), len(self._wakeups) + 1
        native = _NativeThread(self._shared, number)

        def work() -> None:
            if self.cores:
                os.sched_setaffinity(0, self.cores[number].cpus)
            while wakeup.wait():
                # Cleared first: a worker that is on its way to sleep must hear of the next program.
                wakeup.clear()
                native.walk()

        threading.Thread(target=work, name=f"tokenmill-worker-{number}", daemon=True).start()
        self._wakeups.append(wakeup)


POOL = Pool()
_pools: dict[tuple[int, tuple[Core, ...]], Pool] = {(0, ()): POOL}


def pool_for(options: RunnerOptions) -> tuple[Pool, int]:
    """The pool that a model runs on, and with how many threads.

    Each replica has its own pool. All models share the pool of their n-th replica.
    """
    cores = numa.thread_cores(options)
    own = numa.share(len(cores) or options.threads or host.usable_cores(), options.replica)
    key = options.replica[0], tuple(cores[own])
    return _pools.setdefault(key, Pool(key[1])), own.stop - own.start


def _forget_threads() -> None:
    for pool in _pools.values():
        Pool.__init__(pool, pool.cores)


if sys.platform != "win32":  # a forked child has none of the threads
    os.register_at_fork(after_in_child=_forget_threads)
