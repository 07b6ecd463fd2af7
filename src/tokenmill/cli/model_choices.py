"""Which models a server offers: those named, those of a folder or of presets, or all downloads."""

import logging
import os
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from tokenmill.checkpoints import model_names
from tokenmill.cli.flags import Values
from tokenmill.cli.loading import is_remote
from tokenmill.cli.models_folder import find_models
from tokenmill.cli.presets import Preset, read_presets
from tokenmill.errors import ModelError, TokenmillError
from tokenmill.library.downloads import Download, full_name, list_downloads

log = logging.getLogger(__name__)


@dataclass
class ModelChoice:
    """A model to serve. `values` are the flags of its preset."""

    source: str
    name: str | None = None
    """If None, the name comes from the model's files."""
    short_names: list[str] = field(default_factory=list)
    preload: bool = False
    values: Values = field(default_factory=dict)
    downloaded: bool = False
    """It was found in the hub's cache, and is loaded from there with no network."""
    version: object = None
    """Of a model that was found on disk: a value that changes when its files are replaced."""


class ModelChooser:
    def __init__(self, args: Namespace) -> None:
        self._args, path = args, getattr(args, "models_preset", None)
        # A model that a variable names counts only if the command line names none.
        flagged = _source(vars(args) if args.given.keys() & {"hf_repo", "hf_file"} else args.given)
        named = [*filter(None, [flagged]), *args.models]
        self._named = named or [*filter(None, [_source(vars(args))])]
        self._named_choices: list[ModelChoice] = []
        self._presets = None if path is None else read_presets(path, args)
        self.offers_downloads = not self._named and args.models_dir is None and path is None
        self.scans = self.offers_downloads or args.models_dir is not None

    def scan(self) -> list[ModelChoice]:
        """The models that are on disk now: in `--models-dir`, or in the hub's caches."""
        if self.offers_downloads:
            return [*map(_download_choice, list_downloads())]
        found = find_models(Path(self._args.models_dir).expanduser()) if self.scans else []
        return [
            ModelChoice(str(each.path), each.name, [*each.short_names], version=_version(each.path))
            for each in found
        ]

    def choose(self, found: Sequence[ModelChoice]) -> list[ModelChoice]:
        """All the models to offer, given those that `scan` has found."""
        on_disk = {os.path.abspath(each.source): replace(each) for each in found}
        # Naming a model of the folder preloads it.
        named = [
            replace(on_disk.pop(os.path.abspath(source), _choice(source)), preload=True)
            for source in self._named
        ]
        # A model that was named stays on offer as it was, whatever becomes of its files.
        self._named_choices = self._named_choices or named
        chosen = [*map(replace, self._named_choices)]
        # A hub id on the command line keeps its name, even if the folder has such a maker/repo.
        chosen += [each for each in on_disk.values() if each.name not in self._named]
        if self._presets is not None:
            _apply_presets(chosen, dict(self._presets))
        if not (chosen or self.scans):
            raise TokenmillError(f"there is no model to serve: {self._args.models_preset} has none")
        if getattr(self._args, "aliases", None) and (len(chosen) > 1 or self.offers_downloads):
            raise TokenmillError(
                "--alias names one model: with several, name them in --models-preset"
            )
        return chosen


def _download_choice(model: Download) -> ModelChoice:
    names = [*model.aliases]
    if model.is_off_branch:
        # Any download from a newer commit moves `main` away from a model, even that of a README.
        # Its clients keep their name for it, unless a newer version has that name now.
        parsed = filter(None, map(model_names.parse, (model.name, *model.aliases)))
        names += [str(name._replace(revision=None)) for name in parsed]
    # A projector or a draft head may arrive after the weights.
    ggufs = {file.file_path for file in model.files if file.file_name.lower().endswith(".gguf")}
    version = model.path, frozenset(ggufs)
    return ModelChoice(model.name, model.name, names, downloaded=True, version=version)


def _choice(name: str) -> ModelChoice:
    """A short name is settled now, so that a later download does not change what it means."""
    with suppress(ModelError):  # Loading reports a name that means nothing.
        if is_remote(name) and (full := full_name(name)) != name:
            return ModelChoice(full, short_names=[name])
    return ModelChoice(name)


def _version(path: Path) -> object:
    """Only weights count, so that notes or logs written beside a model do not unload it."""
    with suppress(OSError):
        files = [*path.glob("*.safetensors"), *path.glob("*.gguf")] if path.is_dir() else [path]
        return frozenset((file, (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files)
    return None


def _source(values: Values) -> str | None:
    repo, file = values.get("hf_repo"), values.get("hf_file")
    if file and not repo:
        raise TokenmillError("--hf-file needs --hf-repo")
    if repo and file:
        name = model_names.parse(repo)
        return f"{name.at_revision if name else repo}:{file}"
    return repo or values.get("model")


def _apply_presets(chosen: list[ModelChoice], presets: dict[str, Preset]) -> None:
    shared = presets.pop("*", Preset({}))
    for each in chosen:
        each.values = shared.values
        each.preload = each.preload if shared.preload is None else shared.preload
    sections: dict[int, str] = {}
    for name, preset in presets.items():
        values = shared.values | preset.values
        own_source = not preset.values.keys().isdisjoint(("model", "hf_repo", "hf_file"))
        # A section that names its own source must not take over a model just by matching its alias.
        model = _named(chosen, name, or_short_name=not own_source)
        # A section's `model` beats the `hf-repo` of [*].
        where = preset.values if "model" in preset.values else values
        if model is None:
            model = ModelChoice(_source(where) or name, name, preload=bool(shared.preload))
            chosen.append(model)
            if not (_source(where) or "/" in name or os.path.exists(name)):
                log.warning("[%s] is the name of no model, and has no model or hf-repo.", name)
        elif own_source:
            model.source, model.short_names = _source(where) or model.source, []
        if (other := sections.setdefault(id(model), name)) != name:
            raise TokenmillError(f"--models-preset: [{other}] and [{name}] name the same model")
        model.values = values
        model.preload = model.preload if preset.preload is None else preset.preload


def _named(chosen: list[ModelChoice], name: str, *, or_short_name: bool) -> ModelChoice | None:
    name = name.casefold()
    found = [each for each in chosen if name == (each.name or each.source).casefold()]
    if not found and or_short_name:
        found = [each for each in chosen if name in map(str.casefold, each.short_names)]
    return found[0] if len(found) == 1 else None
