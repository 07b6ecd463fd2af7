"""Runs a model on the CPU: records its program once, then feeds it batches."""

from collections import Counter
from time import perf_counter

import numpy as np

from tokenmill.backends import host
from tokenmill.backends.batch import MAX_TOP_K, Batch, Scores, check
from tokenmill.backends.cpu import isa
from tokenmill.backends.cpu.cache import Caches
from tokenmill.backends.cpu.kernels.scores import RESULT_WORDS
from tokenmill.backends.cpu.program import Program
from tokenmill.backends.cpu.record.recorder import Recorder
from tokenmill.backends.cpu.step import MAX_ROWS, Step
from tokenmill.backends.cpu.weights import Weights
from tokenmill.backends.ops import Attention, Network
from tokenmill.backends.options import Options
from tokenmill.backends.sizing import Footprint, size_cache


class CpuRunner:
    max_rows = MAX_ROWS

    def __init__(self, network: Network, options: Options) -> None:
        self.isa = isa.choose()
        self.threads = options.threads or host.usable_cores()
        self.vocab_size = network.vocab_size
        self.profile: Counter[str] | None = None
        """If set, each step adds its clock ticks for each kind of op."""
        self.kernel_seconds = 0.0
        self.weights = Weights(network, options, self.isa.strip)
        self.caches = Caches(network.caches, options.cache_type)
        kinds = self.caches.pages, self.caches.window_pages, self.caches.states
        size = size_cache(
            options, network, Footprint(self.weights.bytes, *(s.bytes for s in kinds))
        )
        self.context, self.pages, self.window, self.window_pages, self.states = size
        for slots, count in zip(kinds, (self.pages, self.window_pages, self.states), strict=True):
            slots.allocate(count)
        self.summary = (
            f"{self.isa.name}, {self.threads} threads, {self.weights.bytes / 1e6:.0f} MB of "
            f"weights, context {self.context}, {options.cache_type} cache"
        )

        self._step, self._program = Step(self.context, self.vocab_size), Program(self.isa)
        self._ids = np.zeros((MAX_ROWS, RESULT_WORDS), np.int32)
        self._values = self._ids.view(np.float32)[:, MAX_TOP_K:]
        ops = Recorder(self._program, self._step, self.weights, self.caches)
        self._logits = ops.finish(network.forward(ops), self._ids)
        self._angles, self.work = list(ops.angles.values()), ops.work
        kv_heads = [layer.kv_heads for layer in network.caches if isinstance(layer, Attention)]
        self._busy_blocks = -(-8 * self.threads // min(kv_heads, default=1))
        self.weights.load()
        self._program.link()

    def run(self, batch: Batch) -> list[list[Scores]]:
        check(batch, self)
        self.caches.pages.copy(batch.copies)
        self.caches.window_pages.copy(batch.window_copies)
        for entry in batch.entries:
            for angles in self._angles:
                angles.reach(entry.start + len(entry.tokens))
        self._step.write(batch.entries, self._busy_blocks)
        if self.window:
            self._step.write_windows(batch.entries)
        if self.states:
            self._step.write_states(batch.entries)
        started = perf_counter()
        if self.profile is None:
            self._program.run(self.threads)
        else:
            self.profile += self._program.profile(self.threads)
        self.kernel_seconds += perf_counter() - started

        results, row = [], 0
        for entry in batch.entries:
            count, top_k = entry.want.rows, min(entry.want.top_k, self.vocab_size)
            results.append([self._scores(r, top_k) for r in range(row, row + count)])
            row += count
        return results

    def close(self) -> None:
        """Gives back the memory. With no pages left, any later batch is refused."""
        if self.pages:
            self.pages = 0
            del self._program, self._logits, self._angles, self.weights, self.caches

    def _scores(self, row: int, top_k: int) -> Scores:
        values = self._values[row]
        return Scores(
            self._ids[row, :top_k].tolist(),
            values[:top_k].tolist(),
            values.item(MAX_TOP_K),
            lambda: self._logits[row].copy(),
        )
