"""What one replica has been sent, and which of several should get the next request."""

from collections import OrderedDict
from collections.abc import Sequence

from tokenmill.cluster.prefixes import Mark
from tokenmill.library.replicas import choose

_MOST_MARKS = 1 << 17  # some thousands of conversations
_BYTES_PER_TOKEN = 4
_ANSWER_TOKENS = 256


class History:
    def __init__(self) -> None:
        self.open: set[str] = set()
        """The ids of the requests that it is answering."""
        self._ended_there: OrderedDict[bytes, bool] = OrderedDict()

    def add(self, marks: Sequence[Mark]) -> None:
        known = self._ended_there
        for mark in reversed(marks):
            known[mark.hash] = known.pop(mark.hash, False) or mark is marks[-1]
        while len(known) > _MOST_MARKS:
            known.popitem(last=False)

    def held(self, marks: Sequence[Mark]) -> int:
        """A guess in tokens. Where an earlier request ended, its answer is held too."""
        found = [mark for mark in marks if mark.hash in self._ended_there]
        answered = any(self._ended_there[mark.hash] for mark in found)
        return found[-1].length // _BYTES_PER_TOKEN + answered * _ANSWER_TOKENS if found else 0

    @property
    def load(self) -> float:
        """Of replicas that are equally busy, the one with less in its cache takes a new chat."""
        return len(self.open) + len(self._ended_there) / (_MOST_MARKS + 1)


def best(histories: Sequence[History], marks: Sequence[Mark]) -> int:
    return choose([each.held(marks) for each in histories], [each.load for each in histories])
