"""Chooses a replica for each request, by its load and by the prompt prefixes that it has seen.

Prefixes are hashed from the request's text. That needs no tokenizer and no template, since the same
text makes the same tokens on every replica.
"""

import hashlib
import json
import re
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException

from tokenmill.library import choose_replica
from tokenmill.server.middleware.uploads import check_value_count

_MAX_HASHES = 1 << 17  # some thousands of conversations
_BYTES_PER_TOKEN = 4
_ANSWER_TOKENS = 256  # a guess at an answer's length

# The body's fields in the order in which they enter a prompt, for all dialects together.
_OPENING = ("model", "lora", "tools", "system", "instructions", "input_extra")
_TURNS = ("messages", "input")
_TEXT = ("context", "input_prefix", "prompt")
# Clients change these from turn to turn, and the model never sees them.
_IGNORED_KEYS = frozenset({"cache_control", "type", "id", "status", "time"})
_BILLING_CODE = re.compile(r"\A(x-anthropic-billing-header:[^\n]{0,200}?cch=)\w+")
_FIRST_CUT = 64
_LAST_TURNS = 64


class PrefixHash(NamedTuple):
    length: int
    """The prefix's length in bytes."""
    hash: bytes


@dataclass(eq=False)
class RoutedRequest:
    """A request, as the ingress shows it to the router."""

    hashes: Sequence[PrefixHash]
    finished: bool = False
    """Set by the ingress, since only it sees every way in which a request can end."""


class ReplicaState:
    """What the router knows of one replica."""

    def __init__(self) -> None:
        self.open: set[RoutedRequest] = set()
        """The requests that it is answering, or is about to be sent."""
        self._is_request_end: OrderedDict[bytes, bool] = OrderedDict()

    def add(self, hashes: Sequence[PrefixHash]) -> None:
        """Remember a request's prefixes, and forget the least recently used beyond the limit."""
        known = self._is_request_end
        for prefix in reversed(hashes):
            known[prefix.hash] = known.pop(prefix.hash, False) or prefix is hashes[-1]
        while len(known) > _MAX_HASHES:
            known.popitem(last=False)

    def cached_tokens(self, hashes: Sequence[PrefixHash]) -> int:
        """Estimate how many of a request's tokens this replica has cached.

        If an earlier request ended at one of the prefixes, its answer is counted too.
        """
        found = [prefix for prefix in hashes if prefix.hash in self._is_request_end]
        answered = any(self._is_request_end[prefix.hash] for prefix in found)
        return found[-1].length // _BYTES_PER_TOKEN + answered * _ANSWER_TOKENS if found else 0

    @property
    def load(self) -> float:
        """The open requests, plus a fraction that breaks ties in favour of the emptier cache."""
        return len(self.open) + len(self._is_request_end) / (_MAX_HASHES + 1)


def assign(states: Sequence[ReplicaState], routed: RoutedRequest) -> int:
    """Return the index of the best replica, and count the request as open there.

    Ray reports a request's arrival too late for the rest of a burst to see it.
    """
    for each in states:
        each.open = {other for other in each.open if not other.finished and other is not routed}
    cached_tokens = [each.cached_tokens(routed.hashes) for each in states]
    index = choose_replica(cached_tokens, [each.load for each in states])
    states[index].open.add(routed)
    return index


def prefix_hashes(body: bytes, tenant: str = "") -> list[PrefixHash]:
    """The hashes of a body's prefixes, shortest first. An invalid body has none.

    Tenants and cache salts get different hashes. Otherwise the choice of a replica would tell one
    client what another has sent.
    """
    try:
        check_value_count(body)
        request = json.loads(body)
        return _hashes(request, tenant) if isinstance(request, dict) else []
    except (HTTPException, ValueError, RecursionError):
        return []


def continued(last: PrefixHash, own: Sequence[PrefixHash]) -> list[PrefixHash]:
    """The hashes of a request that holds only what is new since one whose last hash was `last`."""
    digest = hashlib.blake2b(last.hash + b"".join(each.hash for each in own), digest_size=8)
    return [last, PrefixHash(last.length + (own[-1].length if own else 0), digest.digest())]


def _hashes(request: dict[str, Any], tenant: str) -> list[PrefixHash]:
    text, ends = bytearray(_as_bytes([request.get(name) for name in _OPENING])), []
    for turns in map(request.get, _TURNS):
        for turn in turns if isinstance(turns, list) else [turns] if turns else []:
            text += _as_bytes(turn)
            ends.append(len(text))
    text += _as_bytes([request.get(name) for name in _TEXT])
    # Prefixes end after each recent message, and at growing intervals, so a long prompt has few.
    cuts, cut = set(ends[-_LAST_TURNS:]), _FIRST_CUT
    while cut < len(text):
        cuts.add(cut)
        cut += max(_FIRST_CUT, cut // 8)
    hashes: list[PrefixHash] = []
    owner = json.dumps([tenant, _salt(request)]).encode()
    running, view = hashlib.blake2b(owner, digest_size=8), memoryview(text)
    for cut in sorted(cuts):
        running.update(view[hashes[-1].length if hashes else 0 : cut])
        hashes.append(PrefixHash(cut, running.digest()))
    return hashes


def _salt(request: dict[str, Any]) -> object:
    """Ollama's dialect takes names in any letter case, and also has the salt among its options."""
    fields = {name.lower(): value for name, value in request.items()}
    options = fields.get("options")
    inner = options.get("cache_salt") if isinstance(options, dict) else None
    return request.get("cache_salt") or fields.get("cache_salt") or inner or None


def _as_bytes(value: object) -> bytes:
    return "".join(_leaves(value)).encode(errors="replace")


def _leaves(value: object) -> Iterator[str]:
    """The values in a JSON tree. A string and a list of one text part give the same result."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value.keys() - _IGNORED_KEYS)]
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    elif isinstance(value, str):
        yield _BILLING_CODE.sub(r"\1", value)
    elif value is not None:
        yield f"{value:>4}"  # A token id counts as about four bytes, as its text would.
