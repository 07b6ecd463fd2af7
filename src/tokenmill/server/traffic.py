"""Reports each request that has ended: a line in the log, and counts for /metrics."""

import logging
import threading
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote

from tokenmill.library import Usage

log = logging.getLogger("tokenmill.requests")

_TOKEN_KINDS = {"prompt": "prompt_tokens", "cached": "cached_tokens", "output": "completion_tokens"}


class Outcome(NamedTuple):
    method: str
    path: str
    status: int
    seconds: float
    model: str
    """Empty if the request got none."""
    key: str
    """The key's name. Empty if the request had no valid key, or needed none."""
    usages: Sequence[Usage]


class Traffic:
    """It is thread-safe. No client can add a label: models and keys are the operator's."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._requests: Counter[tuple[str, str, str]] = Counter()
        self._tokens: Counter[tuple[str, str, str]] = Counter()

    def report(self, outcome: Outcome, *, is_work: bool = True) -> None:
        """A probe that succeeded is not counted, and is logged only with --verbose."""
        tokens = {
            kind: sum(getattr(usage, field) for usage in outcome.usages)
            for kind, field in _TOKEN_KINDS.items()
            if outcome.usages
        }
        if counts := is_work or outcome.status >= 400:
            with self._lock:
                self._requests[outcome.model, outcome.key, str(outcome.status)] += 1
                for kind, count in tokens.items():
                    self._tokens[outcome.model, outcome.key, kind] += count
        if log.isEnabledFor(level := logging.INFO if counts else logging.DEBUG):
            _log(level, outcome, tokens)

    def totals(self) -> tuple[Counter[tuple[str, str, str]], Counter[tuple[str, str, str]]]:
        """Requests by model, key and status, and tokens by model, key and kind."""
        with self._lock:
            return self._requests.copy(), self._tokens.copy()


def _log(level: int, outcome: Outcome, tokens: dict[str, int]) -> None:
    # Only the path comes from the client. Quoted, it can hold no space and no terminal escape.
    path = quote(outcome.path[:100], errors="replace")
    words = [outcome.method, path, str(outcome.status), f"{outcome.seconds:.2f}s", outcome.model]
    words += [f"key={outcome.key}"] if outcome.key else []
    words += [f"{kind}={count}" for kind, count in tokens.items()]
    fields = {
        "method": outcome.method,
        "path": path,
        "status": outcome.status,
        "seconds": round(outcome.seconds, 3),
        "model": outcome.model or None,
        "key": outcome.key or None,
        **{f"{kind}_tokens": count for kind, count in tokens.items()},
    }
    log.log(level, "%s", " ".join(filter(None, words)), extra={"fields": fields})
