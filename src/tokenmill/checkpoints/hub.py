"""Finds models in the Hugging Face cache, and downloads what is missing.

A listing of the repository's files tells whether a cached model is complete, since another program
may have fetched only the files that it needed. A complete one opens with no network.
"""

import io
import json
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from tokenmill import storage
from tokenmill.checkpoints import naming
from tokenmill.checkpoints.files import read_json, record_published_hash, unknown_architecture
from tokenmill.errors import ModelError

if TYPE_CHECKING:
    from huggingface_hub import HfApi, ModelInfo

T = TypeVar("T")
Gather = Callable[[Collection[str], Callable[[str], Path]], T]
"""Takes a repository's file names and a function that fetches one, and fetches those needed."""

_NOT_CACHED = (ModelError, OSError, KeyError, ValueError, TypeError)
HEADER_START = 2**16
"""The bytes of a GGUF file in which to look for its architecture, which is among the first keys."""


class _Access(NamedTuple):
    offline: bool = False
    token: str | None = None


_access = ContextVar("hub access", default=_Access())  # noqa: B039  (a tuple cannot change)


@contextmanager
def access(*, offline: bool = False, token: str | None = None) -> Iterator[None]:
    """Within the block, authenticate with `token`, or if `offline` use only the caches."""
    before = _access.set(_Access(offline, token))
    try:
        yield
    finally:
        _access.reset(before)


def caches() -> list[Path]:
    """The folders that are searched for models. Downloads go to the first."""
    from huggingface_hub import constants

    shared = Path(constants.HF_HUB_CACHE)
    return [storage.cache_root() / "hub", shared] if os.environ.get("TOKENMILL_CACHE") else [shared]


def folder_name(id: str) -> str:
    """The name of a repository's folder in a cache."""
    return f"models--{id.replace('/', '--')}"


def as_cached(id: str) -> str:
    """A repository's id in the letter case of its cached copy. The hub ignores case."""
    wanted = folder_name(id)
    folders = [path.name for cache in caches() for path in cache.glob("models--*")]
    if wanted not in folders:
        wanted = next((name for name in folders if name.lower() == wanted.lower()), wanted)
    return "/".join(wanted.split("--", 2)[1:]) if "--" not in id else id


def fetch(
    repo: str, quant: str | None, families: Collection[str], gather: Gather[Path] | None = None
) -> Path:
    """Return the model's folder or first GGUF file, or the result of a custom `gather`.

    Here and below, `repo` is `owner/name`, or `owner/name@revision`.
    """
    return _fetch(repo, gather or partial(gather_model, repo, quant), families)


def fetch_projector(repo: str, model: str) -> Path | None:
    """The mmproj file for the GGUF file named `model`, if the repository has one."""

    def gather(files: Collection[str], get: Callable[[str], Path]) -> Path | None:
        name = naming.choose_projector(model, files)
        return None if name is None else get(name)

    return _fetch(repo, gather, (), companion=True)


def fetch_head(repo: str, model: str) -> Path | None:
    """The `mtp-` file for the GGUF file named `model`, if the repository has one."""

    def gather(files: Collection[str], get: Callable[[str], Path]) -> Path | None:
        name = naming.choose_head(model, files)
        paths = [get(shard) for shard in naming.gguf_shards(name)] if name else []
        return paths[0] if paths else None

    return _fetch(repo, gather, (), companion=True)


def _fetch(repo: str, gather: Gather[T], families: Collection[str], companion: bool = False) -> T:
    """Run `gather` on a complete cached snapshot if there is one, and otherwise download.

    A `companion` of a cached model comes from that model's commit. A file of a newer one might not
    fit it, and would move the cached branch away from its weights.
    """
    snapshots = [
        found for cache in caches() if cache.is_dir() and (found := Snapshot.find(cache, repo))
    ]
    for snapshot in snapshots:
        with suppress(*_NOT_CACHED):
            return gather(snapshot.listing(), snapshot.get)
    try:
        commit, files = _ask_for_listing(repo)
    except ModelError as error:
        return _without_listing(snapshots, gather, error)
    for snapshot in snapshots:
        with suppress(*_NOT_CACHED):
            # A complete copy of an older commit is used as it is, with no update.
            older = f"{snapshot.repo}@{snapshot.commit}"
            own = files if snapshot.commit == commit else _ask_for_listing(older)[1]
            snapshot.record_absent(own)
            return gather(own, snapshot.get)
    if companion and snapshots and snapshots[0].commit != commit:
        return _fetch(f"{snapshots[0].repo}@{snapshots[0].commit}", gather, families)
    fetched = download(repo, files, gather, caches()[0], families)
    if (fresh := Snapshot.find(caches()[0], repo)) and fresh.commit == commit:
        fresh.record_absent(files)
    return fetched


class Snapshot(NamedTuple):
    """What one cache holds of one commit of a repository."""

    repo: str
    """Its id, with no revision."""
    cache: Path
    commit: str
    folder: Path

    @classmethod
    def find(cls, cache: Path, repo: str) -> "Snapshot | None":
        import huggingface_hub as hf

        id, revision = _split(repo)
        with suppress(OSError, ValueError):
            # Looking up one file is quicker to import, but a GGUF repository has no known name.
            if isinstance(
                config := hf.try_to_load_from_cache(id, "config.json", cache, revision), str
            ):
                found = os.path.dirname(config)
            else:  # With no file asked for, this also returns a folder that holds only some.
                found = hf.snapshot_download(
                    id, revision=revision, cache_dir=cache, local_files_only=True, allow_patterns=[]
                )
            return cls(id, cache, Path(found).name, Path(found))
        return None

    def get(self, name: str) -> Path:
        if not isinstance(self._look_up(name), str):
            raise FileNotFoundError(name)
        return self.folder / name

    def listing(self) -> set[str]:
        return self.published() | _names_under(self.folder)

    def published(self) -> set[str]:
        """The names of all the repository's files, from our cache or else huggingface_hub's."""

        def from_hub_cache() -> bytes:
            from huggingface_hub import errors, get_cached_repo_tree

            try:
                tree = get_cached_repo_tree(self.repo, revision=self.commit, cache_dir=self.cache)
            except errors.CachedRepoTreeNotFoundError as error:
                raise ModelError(f"no listing of {self.repo} is cached") from error
            return json.dumps([file.path for file in tree]).encode()

        stored = storage.read_or_build(_listing_path(self.repo, self.commit), from_hub_cache)
        return set(json.loads(stored))

    def _look_up(self, name: str) -> object:
        """The file's path, or a marker if the repository is known to lack it, or else None."""
        from huggingface_hub import try_to_load_from_cache

        return try_to_load_from_cache(self.repo, name, self.cache, self.commit)

    def missing(self) -> list[str]:
        """The expected files that are not cached, except those that the repository lacks."""
        expected = naming.expected_files(self.folder)
        missing = [name for name in expected if self._look_up(name) is None]
        # Older releases stored listings with no checksum, so those only rule files out.
        with suppress(*_NOT_CACHED):
            listed = read_json(storage.cache_path("listings", 1, self.repo, self.commit))["files"]
            if "config.json" in listed and naming.tokenizer_file(listed):
                return [name for name in missing if name in listed]
        return missing

    def record_absent(self, files: Collection[str]) -> None:
        """Request each expected file that is not in `files`, so that the hub records its absence.

        The model then opens offline even if only the Hugging Face cache is copied to a machine.
        """
        with suppress(*_NOT_CACHED):
            for name in {*naming.expected_files(self.folder)} & {*naming.SETTINGS_FILES} - {*files}:
                with suppress(ModelError), readable_errors(self.repo):
                    api().hf_hub_download(
                        self.repo, name, revision=self.commit, cache_dir=self.cache
                    )


def _split(repo: str) -> tuple[str, str | None]:
    id, _, revision = repo.partition("@")
    return id, revision or None


def _names_under(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


def _listing_path(repo: str, commit: str | None) -> Path:
    return storage.cache_path("listings", 2, repo, commit)


def _without_listing(snapshots: list[Snapshot], gather: Gather[T], error: ModelError) -> T:
    """With the hub unreachable, accept a cached model that has every file that its kind needs."""
    for snapshot in snapshots:
        with suppress(*_NOT_CACHED):
            snapshot.listing()
            continue  # Its listing is cached, and `_fetch` has found it incomplete.
        try:
            found = gather(_names_under(snapshot.folder), snapshot.get)
            missing = snapshot.missing() if found == snapshot.folder else []  # GGUF is one file
        except _NOT_CACHED:
            continue
        if missing:
            raise ModelError(
                f"{error}. The cache lacks {', '.join(missing)}, without which results may be "
                f"wrong. To use it as it is, name the folder {snapshot.folder}"
            ) from error
        return found
    raise error


def gather_model(
    repo: str, quant: str | None, files: Collection[str], get: Callable[[str], Path]
) -> Path:
    """`get` each file that the model needs. Weights come last, so they imply all the others."""
    if quant or not naming.has_safetensors(repo, files):
        first = None
        names = naming.choose_gguf(repo, files, quant or naming.default_gguf(files))
    else:
        settings = naming.settings_files(files) + naming.module_files(files)
        first, *_ = (get(name).parent for name in settings)
        whole = naming.WEIGHTS in files
        names = [naming.WEIGHTS] if whole else naming.indexed_shards(get(naming.INDEX))
    if missing := [name for name in names if name not in files]:
        raise ModelError(f"{repo} lacks the shard {missing[0]}")
    paths = [get(name) for name in names]
    if {path.parent for path in paths} != {first or paths[0].parent}:
        raise ModelError(f"{repo} was updated during the download: try again")
    return first or paths[0]


def api() -> "HfApi":
    from huggingface_hub import HfApi

    return HfApi(library_name="tokenmill", token=_access.get().token)


def _ask_for_listing(repo: str) -> tuple[str | None, list[str]]:
    info = ask(repo)
    return info.sha, [file.rfilename for file in info.siblings or []]


def ask(repo: str, failure: str | None = None) -> "ModelInfo":
    """Ask the hub about a revision of a repository, and cache the names of its files."""
    if _access.get().offline:
        raise ModelError(f"{repo} is not cached whole, and is opened offline: run `tokenmill pull`")
    id, revision = _split(repo)
    with readable_errors(repo, failure):
        info = api().model_info(id, revision=revision, timeout=30)
    files = [file.rfilename for file in info.siblings or []]
    storage.read_or_build(_listing_path(id, info.sha), lambda: json.dumps(files).encode())
    return info


def download(
    repo: str,
    files: list[str],
    gather: Gather[T],
    cache: Path,
    families: Collection[str],
    on_bytes: Callable[[str, int], None] | None = None,
) -> T:
    """With `families`, an unknown architecture is refused before any weights are fetched.

    `on_bytes` is told how much of a file has arrived, in place of the client's progress bars.
    """
    id, revision = _split(repo)

    def get(name: str) -> Path:
        if families and name.lower().endswith(".gguf") and naming.gguf_shards(name)[0] == name:
            check_gguf(repo, name)
        bar = _reporting_bar(partial(on_bytes, name)) if on_bytes else None
        path = Path(
            api().hf_hub_download(id, name, revision=revision, cache_dir=cache, tqdm_class=bar)
        )
        if name.lower().endswith((".safetensors", ".gguf")) and not path.is_symlink():
            _record_hash(id, name, path)
        if families and name == "config.json":
            check_config(repo, path.parent, families)
        return path

    with readable_errors(repo):
        return gather(files, get)


def _record_hash(id: str, name: str, path: Path) -> None:
    """The hub gives a large file's SHA-256 as its ETag, and a small one's shorter hash in git."""
    from huggingface_hub import hf_hub_url

    snapshot = path.parents[name.count("/")]  # It is named by its commit.
    etag = api().get_hf_file_metadata(url=hf_hub_url(id, name, revision=snapshot.name)).etag
    if etag and len(etag) == 64:
        record_published_hash(path, etag)


def _reporting_bar(report: Callable[[int], None]) -> type:
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *args: Any, **settings: Any) -> None:
            super().__init__(*args, **settings | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += n
            report(self.n)

    return Bar


def check_config(repo: str, folder: Path, families: Collection[str]) -> None:
    from tokenmill.checkpoints.folder import read_config

    config = read_config(folder, repo)
    names = [config.get("model_type")]
    if isinstance(text := config.get("text_config"), dict) and "model_type" in text:
        names.append(text["model_type"])
    for name in map(str, names):
        if families and name not in families:
            raise unknown_architecture(repo, name, families)


def check_gguf(repo: str, name: str) -> None:
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    headers = build_hf_headers(library_name="tokenmill", token=_access.get().token)
    headers["Range"] = f"bytes=0-{HEADER_START - 1}"
    id, revision = _split(repo)
    url, start = hf_hub_url(id, name, revision=revision), b""
    # If this fails, the download itself tries again, and says why it cannot.
    with (
        suppress(Exception),
        get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=30
        ) as reply,
    ):
        start = next(reply.iter_bytes(HEADER_START))  # A mirror may send the whole file.
    check_gguf_start(f"{name} in {repo}", start)


def check_gguf_start(file: str, start: bytes) -> bool:
    """Raise if these bytes tell of an unknown architecture. False if of no model, as an adapter."""
    from tokenmill.checkpoints.gguf.header import leading_keys
    from tokenmill.checkpoints.gguf.model import check_architecture

    keys = leading_keys(io.BytesIO(start), len(start))
    if isinstance(architecture := keys.get("general.architecture"), str):
        check_architecture(file, architecture)
    return bool(keys.get("general.type", "model") == "model")


@contextmanager
def readable_errors(repo: str, failure: str | None = None) -> Iterator[None]:
    """Turn the client's errors into ones that say what to do."""
    from huggingface_hub import errors

    try:
        yield
    except ModelError:
        raise
    except errors.GatedRepoError:
        raise ModelError(
            f"{repo} is gated: accept its terms on the hub, then set HF_TOKEN"
        ) from None
    except errors.RevisionNotFoundError:
        id, revision = _split(repo)
        raise ModelError(f"{id} has no branch, tag or commit named {revision}") from None
    except errors.RepositoryNotFoundError:
        raise ModelError(
            f"{repo} is neither a folder here nor a model on the hub (a private one needs HF_TOKEN)"
        ) from None
    # the hub's client passes on the errors of its HTTP and transfer libraries
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        failure = failure or f"{repo} is not cached whole, and the download failed"
        raise ModelError(f"{failure}: {reason}") from error
