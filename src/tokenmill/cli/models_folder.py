"""Finds the models in the folder of `--models-dir`, and names them. No file is opened."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tokenmill.checkpoints import naming
from tokenmill.errors import TokenmillError

log = logging.getLogger(__name__)

_DEPTH = 3
"""How many folders deep to look, as in maker/repo/Q8_0/. This also stops a loop of symlinks."""
_QUANT = re.compile(r"(?<=[-._])(?:[IT]?Q\d|B?F\d\d|MXFP\d)\w*$", re.IGNORECASE)


class Found(NamedTuple):
    path: Path
    name: str
    """Its path within the folder, which stays valid when other models are added."""
    short_names: tuple[str, ...] = ()
    """Aliases. Each is used only if no other model has the same one."""

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.short_names


def find_models(folder: Path) -> list[Found]:
    try:
        found = list(_in_folder(folder, PurePosixPath()))
    except OSError as error:
        raise TokenmillError(f"--models-dir: cannot read {folder}: {error.strerror}") from None
    # A top-level folder's name is reserved for its own model, so no other may use it as an alias.
    tops = [each.path.relative_to(folder).parts[0].casefold() for each in found]
    kept = set(tops)
    found = [
        each._replace(short_names=tuple(n for n in each.short_names if _is_free(n, top, kept)))
        for each, top in zip(found, tops, strict=True)
    ]
    # The first model is the server's default. So top-level models, and each top-level folder's
    # default file, sort first.
    found.sort(key=lambda each: (each.name.partition("/")[0] not in each.names, each.path))
    # If names collide, as for the folder a/ and the file a.gguf, keep the file's extension.
    counts = Counter(each.name.casefold() for each in found)
    return [
        each._replace(name=each.path.relative_to(folder).as_posix())
        if counts[each.name.casefold()] > 1
        else each
        for each in found
    ]


def _is_free(name: str, own: str, taken: set[str]) -> bool:
    return name.casefold() == own or name.casefold() not in taken


def _in_folder(folder: Path, name: PurePosixPath) -> Iterator[Found]:
    entries = [path for path in folder.iterdir() if not path.name.startswith(".")]
    files, depth = {path.name for path in entries if os.path.isfile(path)}, len(name.parts)
    ggufs = [file for file in naming.gguf_models(files) if file in files]
    inner = list(_in_subfolders(entries, name)) if depth < _DEPTH else []
    has_weights = not files.isdisjoint((naming.WEIGHTS, naming.INDEX))
    # A top-level folder with a config but no weights is listed too, so that a request for it gets
    # an error that says what is missing.
    is_checkpoint = "config.json" in files and (has_weights or (depth == 1 and not ggufs + inner))
    if depth and is_checkpoint:
        yield Found(folder, str(name), (name.name,))
    elif depth and len(ggufs) == 1:
        yield Found(folder, str(name), (name.name, *_file_names(name, ggufs[0])))
        ggufs = []
    for file in ggufs:
        own, *short = _file_names(name, file)
        if depth and not is_checkpoint and file == naming.default_gguf(files):
            short += [str(name), name.name]
        yield Found(folder / file, own, tuple(short))
    yield from inner


def _in_subfolders(entries: list[Path], name: PurePosixPath) -> Iterator[Found]:
    for path in filter(os.path.isdir, entries):
        if name.parts and path.name.lower() in naming.DRAFT_KINDS:
            continue
        try:
            yield from _in_folder(path, name / path.name)
        except OSError as error:
            _warn_once(path, error.strerror)


@cache
def _warn_once(path: Path, reason: str | None) -> None:
    log.warning("--models-dir: cannot read %s: %s", path, reason)


def _file_names(folder: PurePosixPath, file: str) -> list[str]:
    """A file's names, such as `maker/repo/x-Q8_0`, `x-Q8_0`, `maker/repo:Q8_0` and `repo:Q8_0`."""
    stem = naming.gguf_stem(file)
    quant = _QUANT.search(stem) if folder.parts else None
    tagged = [f"{folder}:{quant[0]}", f"{folder.name}:{quant[0]}"] if quant else []
    return [str(folder / stem), stem, *tagged]
