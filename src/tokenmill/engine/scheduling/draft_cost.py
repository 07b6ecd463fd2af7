"""Measures what drafted rows add to a decoding step's time.

`StepTimeModel` is fitted to prompts too, whose rows share each weight that is read. The few rows of
a draft may not: in a mixture of experts, each of them reads experts of its own. So steps with
drafts are compared with a recent plain step, and the model only stands in until they have been.
"""

from collections import defaultdict, deque
from statistics import median_low

from tokenmill.engine.scheduling.step_time import StepTimeModel

_MIN_SAMPLES, _MAX_SAMPLES = 3, 7
_MAX_AGE = 2048
"""After so many steps a length that was found too costly is tried again."""
_MAX_PLAIN_INTERVAL = 128
"""However well drafts do, one step in so many has none, to compare the others with."""


class DraftCost:
    def __init__(self, step_time: StepTimeModel) -> None:
        self._step_time = step_time
        self._steps = 0
        self._plain_load = 0, 0  # the sequences and the depth of the steps in `_plain_seconds`
        self._plain_seconds: deque[float] = deque(maxlen=_MIN_SAMPLES)
        self._since_plain, self._plain_interval = 0, 4
        # By `_bucket`: the share of a plain step that one more row for every sequence costs.
        self._samples: dict[tuple[int, int], deque[float]] = defaultdict(
            lambda: deque(maxlen=_MAX_SAMPLES)
        )
        self._row_costs: dict[tuple[int, int], tuple[float, int]] = {}  # the median, and its step

    @property
    def needs_plain_step(self) -> bool:
        return self._since_plain >= self._plain_interval

    def seconds(self, sequences: int, depth: int, drafted: int = 0) -> float:
        """The time of a step that adds `drafted` rows to those of its decoding sequences."""
        rows, plain = sequences + drafted, self._step_time.seconds(sequences, depth)
        if drafted and (measured := self._row_costs.get(_bucket(sequences, drafted))):
            return plain * (1 + measured[0] * drafted / sequences)
        return self._step_time.seconds(rows, depth * rows // sequences) if drafted else plain

    def observe(self, sequences: int, depth: int, drafted: int, seconds: float) -> None:
        """Record a step that had no prompt. `depth` is without the drafted rows."""
        self._steps += 1
        if self._steps % 256 == 0:
            self._forget_old_costs()
        count, plain_depth = self._plain_load
        alike = sequences == count and abs(depth - plain_depth) <= 512 * count + depth // 4
        if not drafted:
            if not alike:
                self._plain_load = sequences, depth
                self._plain_seconds.clear()
            if self.needs_plain_step:
                self._plain_interval = min(2 * self._plain_interval, _MAX_PLAIN_INTERVAL)
            self._plain_seconds.append(max(seconds, 1e-6))
            self._since_plain = 0
            return
        self._since_plain += 1
        if alike:
            bucket, extra = (
                _bucket(sequences, drafted),
                seconds / median_low(self._plain_seconds) - 1,
            )
            (samples := self._samples[bucket]).append(max(extra, 0.0) * sequences / drafted)
            if len(samples) >= _MIN_SAMPLES:
                self._row_costs[bucket] = median_low(samples), self._steps

    def _forget_old_costs(self) -> None:
        for bucket, (_, step) in list(self._row_costs.items()):
            if self._steps - step > _MAX_AGE:
                del self._row_costs[bucket], self._samples[bucket]


def _bucket(sequences: int, drafted: int) -> tuple[int, int]:
    """Steps within a factor of two in their sequences, and in their drafts' length, count alike."""
    return sequences.bit_length(), (-(-drafted // sequences)).bit_length()
