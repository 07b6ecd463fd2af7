"""How many sequences run at once, and how many of them may be of one request."""

from collections import Counter

from tokenmill.engine.sequence import Sequence


class Seats:
    def __init__(self, rows: int, parallel: int) -> None:
        """Each sequence needs one of a step's `rows`. Guidance's second does not count further."""
        self._rows, self._parallel = rows, min(rows, parallel)
        # A quarter is kept from any one request, so that another need not wait for its end.
        self._share = max(self._parallel * 3 // 4, 1)

    def next_in(self, waiting: list[Sequence], seated: list[Sequence]) -> list[Sequence]:
        """The first of those that wait for which there are seats."""
        taken = Counter(sequence.group for sequence in seated if not sequence.negative)
        rows, seats = self._rows - len(seated), self._parallel - taken.total()
        chosen: list[Sequence] = []
        for sequence in waiting:
            if len(chosen) >= rows:
                break
            if sequence.negative:
                chosen.append(sequence)
            elif seats > 0 and taken[sequence.group] < self._share:
                chosen.append(sequence)
                taken[sequence.group] += 1
                seats -= 1
        return chosen

    def crowding(self, waiting: list[Sequence], seated: list[Sequence]) -> int | None:
        """The request whose choices are most of all that run, while another has none running."""
        taken = Counter(sequence.group for sequence in seated if not sequence.negative)
        for group, count in taken.most_common(1):
            most = count > max(taken.total() // 2, 1)
            if most and any(sequence.group not in taken for sequence in waiting):
                return group
        return None
