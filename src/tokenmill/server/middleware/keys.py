"""API keys, the files that list them, and the identity and rights that each key gives.

A key file has one key on each line, which `name=`, `group=` and `role=operator` may follow.
"""

import asyncio
import hashlib
import logging
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from starlette.types import Scope

from tokenmill.errors import TokenmillError

log = logging.getLogger(__name__)

CALLER = "tokenmill.caller"
"""The key of the `Caller` in an ASGI scope. Nothing that a client sends can set it."""
SETTLE_SECONDS = 0.1
"""A changed file is read once it has stayed the same for so long: an editor may be writing it."""
_MAX_SETTLING_ROUNDS = 20
# A key may have spaces in it, and end in base64's padding.
_FIRST_ATTRIBUTE = re.compile(r"(?:^|\s)(?:name|group|role)\s*=|\s[a-z]+=[^=\s]", re.IGNORECASE)
_NAME = re.compile(r"\w(?:[\w.@-]{0,46}\w)?")  # A name is also used for a folder of slot files.


@dataclass(frozen=True, slots=True)
class Caller:
    """Who sent a request. It holds no secret. The defaults are those of a server with no keys."""

    id: str = ""
    """Callers with different ids get equal shares of the server."""
    tenant: str = ""
    """Callers with the same tenant share a cache and slots."""
    operator: bool = True
    """Whether it may change the server."""
    name: str = ""
    """The key's name in its file, if it has one. It appears in the log."""

    @property
    def label(self) -> str:
        """For the log and the metrics. A key's hash is left out: it would confirm a guess."""
        return self.name or ("unnamed" if self.id.startswith("key.") else "")


ANONYMOUS = Caller("anonymous", "anonymous", operator=False)
"""The caller of a route that needs no key, on a server that has keys."""


def caller_of(scope: Scope) -> Caller:
    caller: Caller = scope.get(CALLER) or Caller()
    return caller


@dataclass(frozen=True, slots=True)
class _KeyEntry:
    key: str
    name: str = ""
    group: str = ""
    operator: bool = False


class ApiKeys:
    """The keys that a server accepts. Its files are read now, and again when they change."""

    def __init__(
        self,
        keys: Sequence[str] = (),
        *,
        operators: Sequence[str] = (),
        files: Iterable[str | os.PathLike[str]] = (),
    ) -> None:
        # A string would be read as many keys of one letter, and an empty key would admit anybody.
        if any(isinstance(given, str) or not all(given) for given in (keys, operators)):
            raise TokenmillError("api_keys must be a list, and no key may be empty")
        self._fixed = [*map(_KeyEntry, keys), *(_KeyEntry(key, operator=True) for key in operators)]
        self._files: list[_KeyFile] = []
        for path in files:
            file = _KeyFile(Path(path).expanduser().absolute())
            if problems := file.read():
                raise TokenmillError(f"--api-key-file: {problems[0]}")
            if file.path.is_file():
                self._files.append(file)
            else:  # A pipe can be read only once.
                self._fixed += file.listed
        self.required = bool(self._fixed or self._files)
        """Whether a key is needed. It stays true if the files lose their last key."""
        self._has_several = False
        self._index()

    @classmethod
    def of(cls, given: "Sequence[str] | ApiKeys") -> "ApiKeys":
        return given if isinstance(given, ApiKeys) else cls(given)

    def find(self, key: bytes) -> Caller | None:
        # Look it up by digest, so that the timing reveals nothing about any key.
        return self._by_digest.get(hashlib.sha256(key).digest())

    async def refresh(self) -> None:
        """Read again each key file that has changed. An unchanged one costs one `stat`."""
        for file in self._files:
            if await file.has_changed():
                for problem in file.read():
                    log.warning("%s", problem)
                self._index()
                log.info("%s was read again: %d keys are accepted", file.path, len(self.callers))

    def check_files(self) -> None:
        """Check that the key files are readable, after this object was sent to another machine."""
        for file in self._files:
            if not os.access(file.path, os.R_OK):
                raise TokenmillError(f"--api-key-file: this node cannot read {file.path}")

    def _index(self) -> None:
        merged: dict[str, _KeyEntry] = {}
        for each in [*self._fixed, *(each for file in self._files for each in file.listed)]:
            old = merged.get(each.key, each)
            name, group = each.name or old.name, each.group or old.group
            merged[each.key] = _KeyEntry(each.key, name, group, each.operator or old.operator)
        # A server's only key is an operator's. But once there have been several keys, removing the
        # others must not promote the last one.
        self._has_several |= len(merged) > 1
        self.callers = {key: self._caller(each) for key, each in merged.items()}
        self._by_digest = {
            hashlib.sha256(key.encode()).digest(): caller for key, caller in self.callers.items()
        }

    def _caller(self, listed: _KeyEntry) -> Caller:
        digest = hashlib.blake2b(listed.key.encode(), digest_size=16, person=b"tokenmill key")
        id = f"key.{listed.name or digest.hexdigest()}"
        tenant = f"group.{listed.group}" if listed.group else id
        caller = Caller(id, tenant, listed.operator, listed.name)
        if self._has_several:
            return caller
        return replace(caller, operator=True, tenant=tenant if listed.name or listed.group else "")


class _KeyFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.listed: list[_KeyEntry] = []
        self._version_read: object = None

    def read(self) -> list[str]:
        """Read the keys, and return the problems found. A malformed line gives no key."""
        self._version_read, self.listed = self._version(), []
        try:
            lines = self.path.read_text("utf-8-sig").split("\n")
        except OSError as error:
            if self._version_read is not None:  # It may lack only a file handle, so retry later.
                self._version_read = object()
            return [f"cannot read {self.path}: {error.strerror}"]
        except UnicodeError:
            return [f"cannot read {self.path}: save it as UTF-8"]
        problems = []
        for number, line in enumerate(map(str.strip, lines), 1):
            try:
                if line and not line.startswith("#"):
                    self.listed.append(_parse_line(line))
            except ValueError as error:
                problems.append(f"{self.path}, line {number}: {error}")
        return problems if problems or self.listed else [f"a key is needed in {self.path}"]

    async def has_changed(self) -> bool:
        version = self._version()
        for _ in range(_MAX_SETTLING_ROUNDS):
            if version == self._version_read:
                break
            await asyncio.sleep(SETTLE_SECONDS)
            before, version = version, self._version()
            if version == before:
                break
        return version != self._version_read

    def _version(self) -> object:
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _parse_line(line: str) -> _KeyEntry:
    """Parse one line of a key file. No error quotes the line, since it holds a secret."""
    first = _FIRST_ATTRIBUTE.search(line)
    key, rest = (line[: first.start()].rstrip(), line[first.start() :]) if first else (line, "")
    if not (key and key.isascii() and key.isprintable()):
        raise ValueError("a key must be printable ASCII, and come first on its line")
    attributes: dict[str, str] = {}
    for word in re.split(r"\s#", rest)[0].casefold().split():
        attribute, _, value = word.partition("=")
        if attribute not in ("name", "group", "role") or attribute in attributes or not value:
            raise ValueError("only name=NAME, group=GROUP and role=operator may follow a key")
        if not _NAME.fullmatch(value):
            raise ValueError(
                f"a {attribute} has at most 48 letters and digits, with . _ - @ between"
            )
        attributes[attribute] = value
    if attributes.get("role", "operator") != "operator":
        raise ValueError("the only role is operator")
    name, group = attributes.get("name", ""), attributes.get("group", "")
    return _KeyEntry(key, name, group, "role" in attributes)
