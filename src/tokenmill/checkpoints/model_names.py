"""The ways to write a model's name: hub ids, the hub's URLs, and short names."""

import re
from collections.abc import Callable, Iterable
from itertools import accumulate, product
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

from tokenmill.errors import ModelError

_REVISION = r"@(\w(?:[\w/+-]|\.(?!\.))*)"  # It becomes a path in the cache, so it has no "..".
_TAG = r":(\w[^@?#\\\x00-\x1f\x7f-\x9f]*)"
_NAME = re.compile(
    rf"(?:(\w[\w.-]*)/)?(\w[\w.-]*)(?:{_REVISION})?(?:{_TAG})?(?:{_REVISION})?", re.ASCII
)
_HOST = re.compile(r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/", re.IGNORECASE)
_LONGEST = 512
_SHORT_COMMIT = re.compile(r"[0-9a-f]{7,39}")
_BETWEEN_WORDS = re.compile(r"[-/:@]|(?<!\d)\.|\.(?!\d)")  # "3.2" and "Q4_K_M" are one word each


class ModelName(NamedTuple):
    """`owner/repo@revision:TAG`. One without an owner is a short name."""

    owner: str | None
    repo: str
    revision: str | None = None
    """A branch, a git tag or a commit. None is main."""
    tag: str | None = None
    """A GGUF file's quantization or path."""

    @property
    def id(self) -> str:
        return f"{self.owner}/{self.repo}" if self.owner else self.repo

    @property
    def at_revision(self) -> str:
        return f"{self.id}@{self.revision}" if self.revision else self.id

    @property
    def without_owner(self) -> str:
        return str(self._replace(owner=None))

    @property
    def is_short(self) -> bool:
        """Whether it lacks the owner, or has only the start of a commit's hash."""
        return not self.owner or bool(_SHORT_COMMIT.fullmatch(self.revision or ""))

    def __str__(self) -> str:
        return f"{self.at_revision}:{self.tag}" if self.tag else self.at_revision


def parse(text: str) -> ModelName | None:
    """None if the text can only be a path. A URL that is not a model's on the hub is an error."""
    if len(text) > _LONGEST:
        return None
    host = _HOST.match(text)
    if found := _NAME.fullmatch(text[host.end() :] if host else text):
        owner, repo, revision, tag, last = found.groups()
        if not (revision and last) and (owner or not host):
            return _with_defaults(ModelName(owner, repo, revision or last, tag))
    if host:
        return _from_url(f"https://huggingface.co/{text[host.end() :]}")
    return _from_url(text) if "://" in text else None


def _from_url(url: str) -> ModelName:
    from huggingface_hub import constants, parse_hf_uri

    refusal = ModelError(f"{url!r} is not the address of a model on the Hugging Face hub")
    try:
        uri = parse_hf_uri(url, constants.ENDPOINT)
    except ValueError:
        raise refusal from None
    path = parse_qs(urlsplit(url).query).get("show_file_info", [uri.path_in_repo])[0]
    # A GGUF file or a folder of shards is one of several models. Any other file stands for all.
    tag = path if path.lower().endswith(".gguf") or "/tree/" in url else None
    owner, repo = uri.id.split("/")
    name = _with_defaults(ModelName(owner, repo, uri.revision, tag or None))
    if uri.type != "model" or not _NAME.fullmatch(str(name)):
        raise refusal
    return name


def _with_defaults(name: ModelName) -> ModelName:
    """Ollama's clients add the tag :latest."""
    return name._replace(
        revision=None if name.revision == "main" else name.revision,
        tag=None if (name.tag or "").lower() == "latest" else name.tag,
    )


def matching(text: str, names: Iterable[str], *, strict: bool = False) -> list[str]:
    """Those of `names` that `text` stands for best, in any letter case. Several are ambiguous.

    With an owner, only the tag may be left out. A short name may be any words of a name, as
    `qwen3:8b` is of `Qwen3-8B`. If `strict`, they must start at its first or second word, and skip
    none that is all letters: `Qwen3-Embedding-8B` is another model.
    """
    if not (asked := parse(text)):
        return []
    asked = _folded(asked)
    known = {name: _folded(parsed) for name in names if (parsed := _parse_plain(name))}
    at_revision = {name: each for name, each in known.items() if _same_revision(asked, each)}
    # A short name means another revision only if no model at main fits it as well.
    revisions = [at_revision] if asked.owner or asked.revision else [at_revision, known]
    for rules in _repo_rules(asked), [] if asked.owner else _word_rules(asked, strict):
        for candidates, matches in product(revisions, rules):
            if found := [name for name, each in candidates.items() if matches(each)]:
                return found
    return []


def _same_revision(asked: ModelName, name: ModelName) -> bool:
    if _SHORT_COMMIT.fullmatch(start := asked.revision or ""):
        return (name.revision or "").startswith(start)
    return name.revision == asked.revision


def _parse_plain(name: str) -> ModelName | None:
    return parse(name) if _NAME.fullmatch(name) else None


def _folded(name: ModelName) -> ModelName:
    owner, repo, revision, tag = (part and part.lower() for part in name)
    return ModelName(owner, repo or "", revision, tag)


def _repo_rules(asked: ModelName) -> list[Callable[[ModelName], bool]]:
    """The tests of a repository's whole name, closest first."""

    def same_repo(name: ModelName) -> bool:
        return name.repo == asked.repo and asked.owner in (None, name.owner)

    return [
        lambda name: same_repo(name) and name.tag == asked.tag,
        lambda name: same_repo(name) and not asked.tag,
    ]


def _word_rules(asked: ModelName, strict: bool) -> list[Callable[[ModelName], bool]]:
    """The tests of a name's words, closest first."""
    words = _words(asked._replace(revision=None))

    def starts_with_words(name: ModelName) -> bool:
        own = _words(ModelName(None, name.repo))
        # A maker's name may come first, as in Meta-Llama-3.
        starts = [*accumulate(own), *(run for run in accumulate(own[1:]) if run[0].isalpha())]
        return words[0] in starts and set(words) <= _joined_words(name)

    def skips_no_word(name: ModelName) -> bool:
        """A number may be skipped, as `mistral-small:24b` does in `Mistral-Small-3.2-24B`."""
        own = _words(ModelName(None, name.repo))
        return starts_with_words(name) and not any(map(str.isalpha, _skipped(words, own)))

    def has_starts_of_words(name: ModelName) -> bool:
        """`qwen` is short for `qwen3`, but `qwen3` is not for `qwen3.5`."""
        whole = _joined_words(name)
        return all(
            word in whole or (word.isalpha() and any(each.startswith(word) for each in whole))
            for word in words
        )

    return [skips_no_word] if strict else [skips_no_word, starts_with_words, has_starts_of_words]


def _skipped(asked: list[str], own: list[str]) -> list[str]:
    """The words of `own` that lie between those that `asked` has."""
    places = {
        place
        for start in range(len(own))
        for length, run in enumerate(accumulate(own[start:]), 1)
        if run in asked
        for place in range(start, start + length)
    }
    return [own[place] for place in range(min(places), max(places)) if place not in places]


def _words(name: ModelName) -> list[str]:
    return [word for word in _BETWEEN_WORDS.split(str(name)) if word]


def _joined_words(name: ModelName) -> set[str]:
    """Each word, and each run of words written as one, as `llama3.2` is of `Llama-3.2`."""
    words = _words(name._replace(revision=None))
    return {run for start in range(len(words)) for run in accumulate(words[start:])}
