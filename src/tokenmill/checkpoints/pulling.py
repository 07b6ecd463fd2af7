"""Downloads a model's newest commit. An earlier one stays in use until that is whole."""

import hashlib
import shutil
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tokenmill.checkpoints import downloads, hub, leftovers, removal
from tokenmill.checkpoints.downloads import Download
from tokenmill.checkpoints.files import Stamp, file_hash, reading
from tokenmill.checkpoints.remote import RemoteModel
from tokenmill.errors import ModelError

if TYPE_CHECKING:
    from huggingface_hub import RepoFile


class Pull:
    def __init__(self, model: RemoteModel) -> None:
        leftovers.remove_abandoned()  # first, so that their space counts as free
        self.model, self._repo = model, model.name.at_revision
        self._newest = f"{model.name.id}@{model.repo.sha}"
        self.cache = next(filter(self._is_current_in, self._cached()), hub.caches()[0])
        self._before = hub.Snapshot.find(self.cache, self._repo)
        self._missing = self._missing_from(self.cache)
        self.bytes = model.size_of(self._missing)
        """How much there is to download."""

    @property
    def free_bytes(self) -> int | None:
        """On the disk that it goes to. Some network disks report no size."""
        folder = self.cache.absolute()
        usage = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists()))
        return usage.free if usage.total else None

    def run(self, families: Collection[str], on_progress: Callable[[int, int], None]) -> None:
        """`on_progress` gets the bytes done and their total. It may raise, to stop the download."""
        if self._is_current_in(self.cache):
            return
        done = dict.fromkeys(self._missing, 0)

        def on_bytes(name: str, count: int) -> None:
            done[name] = max(done.get(name, 0), count)  # A file may have two bars, or start again.
            on_progress(min(sum(done.values()), self.bytes), self.bytes)

        def gather(files: Collection[str], fetch: Callable[[str], Path]) -> None:
            def get(name: str) -> Path:
                return self._checked(fetch(name), name)

            if self.model.is_gguf:
                hub.check_gguf(self._repo, self.model.weights[0])
                for name in self.model.extras:
                    get(name)
            hub.gather_model(self._repo, self.model.name.tag, files, get)

        # The client moves a branch to the new commit with its first file, so an update names the
        # commit instead. An interrupted one then leaves the model as it was.
        is_update = self._before and self._before.commit != self.model.repo.sha
        source, files = self._newest if is_update else self._repo, list(self.model.files)
        if is_update:
            self._share(self._needed())
        hub.download(
            source, files, gather, self.cache, () if self.model.is_gguf else families, on_bytes
        )
        if is_update:
            self._move_branch()
        if snapshot := hub.Snapshot.find(self.cache, self._repo):
            snapshot.record_absent(files)
        on_progress(self.bytes, self.bytes)

    def _move_branch(self) -> None:
        """Take along the repository's other models that have not changed. They cost no download."""
        assert self._before
        folder, name = self._before.folder.resolve(), self.model.name
        here = [each for each in downloads.scan(()) if each.path.is_relative_to(folder)]

        def files(model: Download) -> list[str]:
            own = (file.file_path for file in model.files if file.file_path.is_relative_to(folder))
            return [path.relative_to(folder).as_posix() for path in own]

        unchanged = [
            each
            for each in here
            if each.hub_name.revision == name.revision and each.hub_name.tag != name.tag
            if all(self._is_same(folder / file, file) for file in files(each))
        ]
        kept = [file for each in unchanged for file in files(each)]
        self._share(kept)
        self._link(self._newest, kept)
        self._link(self._repo, self.model.weights[:1] if self.model.is_gguf else ["config.json"])
        moved = {each.path for each in unchanged}
        commit = self._before.commit  # It is now their name, unless a git tag keeps them.
        left = (each for each in downloads.scan(()) if each.hub_name.revision == commit)
        removal.remove([each for each in left if each.path in moved])

    def _link(self, repo: str, names: list[str]) -> None:
        hub.download(repo, names, lambda files, get: [*map(get, files)], self.cache, ())

    def _share(self, names: Iterable[str]) -> None:
        """Give the newest snapshot hard links to the unchanged files of the one before.

        Without symbolic links, as is usual on Windows, the client would download them again.
        """
        assert self._before
        for name in names:
            old = self._before.folder / name
            new = self._before.folder.with_name(str(self.model.repo.sha)) / name
            if not old.is_symlink() and self._has(self._before, name):
                with suppress(OSError):  # It is there already, or the disk has no hard links.
                    new.parent.mkdir(parents=True, exist_ok=True)
                    new.hardlink_to(old)

    def _checked(self, path: Path, name: str) -> Path:
        """Without links, only an evictable record gives a load the hash, so check it now too."""
        if name in self.model.weights and not path.is_symlink() and not self._is_same(path, name):
            path.unlink()
            raise ModelError(f"{name} arrived damaged, with another hash: pull it again")
        return path

    def _cached(self) -> list[Path]:
        """The cache in which `load` would look first, if any has this revision."""
        return [cache for cache in hub.caches() if hub.Snapshot.find(cache, self._repo)][:1]

    def _is_current_in(self, cache: Path) -> bool:
        """A newer commit that has not changed the model's files does not count."""
        snapshot, needed = hub.Snapshot.find(cache, self._repo), self._needed()
        return snapshot is not None and all(self._has(snapshot, name) for name in needed)

    def _missing_from(self, cache: Path) -> list[str]:
        found = (hub.Snapshot.find(cache, repo) for repo in (self._repo, self._newest))
        snapshots = list(filter(None, found))
        # The client links to a blob that any other revision has brought.
        blobs = cache / hub.folder_name(self.model.name.id) / "blobs"
        return [
            name
            for name in self._needed()
            if not any(self._has(snapshot, name) for snapshot in snapshots)
            if not (name in self.model.files and (blobs / _hash(self.model.files[name])).exists())
        ]

    def _needed(self) -> list[str]:
        return [*self.model.extras, *self.model.weights]

    def _has(self, snapshot: hub.Snapshot, name: str) -> bool:
        path = snapshot.folder / name
        is_newest = snapshot.commit == self.model.repo.sha
        return path.exists() and (is_newest or self._is_same(path, name))

    def _is_same(self, path: Path, name: str) -> bool:
        """Whether a cached file has the hash that the hub gives for its newest."""
        if not (file := self.model.files.get(name)):
            return False
        if path.is_symlink():
            found = path.readlink().name
        elif file.lfs:
            found = file_hash(Stamp.of(path)).hex()
        else:
            with reading(path):
                content = path.read_bytes()
            found = hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()  # as in git
        return found == _hash(file)


def _hash(file: "RepoFile") -> str:
    """It is also the name of the file's blob in the cache."""
    return file.lfs.sha256 if file.lfs else file.blob_id
