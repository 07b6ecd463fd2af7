"""Which models `serve` offers, each with its own flags: those named, in a folder, or in presets."""

import configparser
import logging
import os
import re
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from tokenmill.backends import memory_of
from tokenmill.cli import llama, serve
from tokenmill.cli.flags import Parser, Values, boolean, file_text, naming
from tokenmill.cli.loading import load_model, load_options
from tokenmill.errors import ModelError, TokenmillError
from tokenmill.library import Model
from tokenmill.library.describing import Info, describe
from tokenmill.server import Catalog, Offer, Settings

log = logging.getLogger(__name__)

SHARE_OF_MEMORY = 0.9
_MOSTLY_WEIGHTS = 0.9
"""Weights that take more of the budget leave too little for a useful context."""
_DESCRIBING = ("weights", "lora", "mmproj", "pooling", "chat_template")
_SHARD = re.compile(r"-(\d{5})-of-\d{5}$")
_WHOLE_SERVER = {
    *Settings.__dataclass_fields__,
    *("host", "port", "api_key", "key_files", "memory", "models_dir", "models_max"),
    *("models_preset", "autoload", "idle_seconds", "quiet", "verbose", "log_file"),
}


@dataclass
class _Wanted:
    source: str
    name: str | None = None
    """None takes the model's own."""
    preload: bool = False
    values: Values = field(default_factory=dict)


@dataclass
class _Budget:
    """How the models divide their memory. A share does not depend on which are loaded."""

    bytes: int | None = None
    sharers: int = 1
    preloaded: list[Offer] = field(default_factory=list)

    def share(self, offer: Offer) -> int:
        """What a model may size its cache by: its weights, and an equal part of the rest."""
        assert self.bytes is not None
        if offer.ctx_size:
            return self.bytes
        own = taken = offer.describe().weight_bytes
        if offer in self.preloaded:
            # Those that start together leave room for each other, rather than take turns.
            with suppress(ModelError):
                together = sum(each.describe().weight_bytes for each in self.preloaded)
                taken = together if together <= _MOSTLY_WEIGHTS * self.bytes else own
        return own + (self.bytes - taken) // self.sharers


def open_catalog(args: Namespace) -> Catalog:
    """The models that were named are loaded now, as far as they fit together."""
    wanted = _gather(args)
    alone, most = len(wanted) == 1, args.models_max or len(wanted)
    memory = args.memory or (None if alone else int(SHARE_OF_MEMORY * memory_of(args.device)))
    budget = _Budget(memory, min(most, len(wanted)))
    offers, loaded = zip(*(_offer(each, args, budget) for each in wanted), strict=True)
    budget.preloaded = [o for o, each in zip(offers, wanted, strict=True) if each.preload][:most]
    catalog = Catalog(
        offers,
        memory=memory,
        most=most,
        keep_alive=getattr(args, "idle_seconds", None),
        autoload=getattr(args, "autoload", True),
    )
    for each, entry, model in zip(wanted, catalog, loaded, strict=True):
        try:
            if each.preload:
                catalog.preload(entry, model)
        except ModelError as error:
            if all(other.failure for other in catalog if other is not entry):
                raise  # Nothing is left to serve.
            entry.fail(error)
    if not alone:
        assert memory is not None
        names = ", ".join(f"{entry.offer.name} ({entry.status})" for entry in catalog)
        log.info("Offering %s: at most %d at once, in %.1f GB", names, budget.sharers, memory / 1e9)
    return catalog


def check_named(args: Namespace) -> None:
    """Fetches the models that `open_catalog` would load, and refuses what it can, loading none."""
    for wanted in _gather(args):
        if wanted.preload:
            _describer(wanted.source, _own_flags(wanted, args))()


def _own_flags(wanted: _Wanted, shared: Namespace) -> Namespace:
    args = Namespace(**vars(shared) | wanted.values | shared.given)
    args.name = wanted.name or next(iter(getattr(args, "aliases", [])), None)
    args.kv_type = _cache_type(args)
    return args


def _describer(source: str, args: Namespace) -> Callable[[], Info]:
    options = load_options(args)
    return cache(partial(describe, source, **{k: options[k] for k in _DESCRIBING if k in options}))


def _offer(wanted: _Wanted, shared: Namespace, budget: _Budget) -> tuple[Offer, Model | None]:
    source, args = wanted.source, _own_flags(wanted, shared)
    info, context = _describer(source, args), args.ctx_size

    def load() -> Model:
        if context and (slots := getattr(args, "parallel", None)):
            # llama-server's -c is for all its slots, and must not carry one past its training.
            args.ctx_size = max(context // slots, min(context, info().trained_context))
        args.memory = budget.bytes and budget.share(offer)
        return load_model(source, args)

    # Most servers have one model, and it starts sooner if its files are opened once.
    model = load() if wanted.preload and budget.bytes is None else None
    name = args.name or (model.name if model else info().name)
    remote = not os.path.exists(os.path.expanduser(source))
    spelled = [source] if remote and wanted.name is None else []  # with the owner's name
    aliases = [alias for alias in (*getattr(args, "aliases", []), *spelled) if alias != name]
    offer = Offer(name, load, info, aliases, context, remote=remote and not wanted.preload)
    return offer, model


def _cache_type(args: Namespace) -> str:
    kinds = set(getattr(args, "kv_types", ()))
    if args.kv_type != "auto" or not kinds:
        return str(args.kv_type)
    widest = next(kind for kind in ("f32", "f16", "q8") if kind in kinds)
    if len(kinds) > 1 or len(args.kv_types) == 1:
        log.warning("Keys and values have one type here, so both are %s.", widest)
    return widest


def _gather(args: Namespace) -> list[_Wanted]:
    # A model that a variable names gives way to any on the command line.
    flagged = _source(vars(args) if args.given.keys() & {"hf_repo", "hf_file"} else args.given)
    named = [*filter(None, [flagged]), *args.models] or [*filter(None, [_source(vars(args))])]
    folder = {} if args.models_dir is None else _in_folder(Path(args.models_dir).expanduser())
    # To name a model of the folder is to have it loaded at the start.
    wanted = [
        replace(folder.pop(os.path.abspath(source), _Wanted(source)), preload=True)
        for source in named
    ]
    wanted += folder.values()
    if (path := getattr(args, "models_preset", None)) is not None:
        _apply_presets(wanted, path)
    if not wanted:
        where = f"{args.models_dir} has none" if args.models_dir else "name a MODEL or --models-dir"
        raise TokenmillError(f"there is no model to serve: {where}")
    if getattr(args, "aliases", None) and len(wanted) > 1:
        raise TokenmillError("--alias names one model: with several, name them in --models-preset")
    return wanted


def _source(values: Values) -> str | None:
    repo, file = values.get("hf_repo"), values.get("hf_file")
    if file and not repo:
        raise TokenmillError("--hf-file needs --hf-repo")
    return f"{repo.partition(':')[0]}:{file}" if repo and file else repo or values.get("model")


def _in_folder(folder: Path) -> dict[str, _Wanted]:
    """Each GGUF file, and each folder that has one or a config, by path. No file is opened."""
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise TokenmillError(f"--models-dir: cannot read {folder}: {error.strerror}") from None
    found = []
    for path in paths:
        if _is_model_file(path):
            found.append(_Wanted(str(path), _SHARD.sub("", path.stem)))
        elif os.path.exists(path / "config.json") or any(map(_is_model_file, path.glob("*"))):
            found.append(_Wanted(str(path), path.name))
    return {os.path.abspath(each.source): each for each in found}


def _is_model_file(path: Path) -> bool:
    name, shard = path.name.lower(), _SHARD.search(path.stem)
    first = shard is None or int(shard[1]) == 1
    return name.endswith(".gguf") and "mmproj" not in name and first and path.is_file()


def _apply_presets(wanted: list[_Wanted], path: str) -> None:
    serve.add_arguments(parser := Parser())
    sections = _read_sections(path)
    common = sections.pop("*", {})
    by_name = {each.name or each.source: each for each in wanted}
    for name in sections:
        if name not in by_name:
            wanted.append(by_name.setdefault(name, _Wanted(name, name)))
    shared, eager = _preset(parser, common, f"{path} [*]")
    for name, each in by_name.items():
        values, own_eager = _preset(parser, sections.get(name, {}), f"{path} [{name}]")
        each.values = shared | values
        each.source = _source(values) or each.source
        each.preload = next(e for e in (own_eager, eager, each.preload) if e is not None)


def _read_sections(path: str) -> dict[str, dict[str, str]]:
    ini = configparser.ConfigParser(
        interpolation=None, delimiters=["="], inline_comment_prefixes=[";", "#"], default_section=""
    )
    ini.optionxform = str  # type: ignore[assignment,method-assign]  # -c is not -C
    with naming("--models-preset"):
        lines = [line.strip() for line in file_text(path).split("\n")]
    first = next((n for n, line in enumerate(lines) if line.startswith("[")), len(lines))
    lines[:first] = ["" if re.match(r"version\s*=", line, re.I) else line for line in lines[:first]]
    try:
        ini.read_file(lines, path)
    except configparser.Error as error:
        raise TokenmillError(f"--models-preset: {' '.join(error.message.split())}") from None
    return {name.strip(): dict(ini[name]) for name in ini.sections()}


def _preset(parser: Parser, section: dict[str, str], where: str) -> tuple[Values, bool | None]:
    """A section's values, and whether it wants its model loaded at the start."""
    flags, eager = {}, None
    for key, text in section.items():
        if key.lower() == "load-on-startup":
            with naming(f"{where}: {key}"):
                eager = boolean(text)
        elif key.lower() in ("stop-timeout", "dedup-cache-models"):
            log.warning("%s: %s has no effect here: models share one process.", where, key)
        else:
            quoted = re.fullmatch(r"""(["'])(.*)\1""", text)
            flags[key] = quoted[2] if quoted else text
    values = llama.read_preset(parser, flags, where)
    for name in sorted(values.keys() & _WHOLE_SERVER):
        log.warning("%s: %s has no effect here: it is set for the whole server.", where, name)
        del values[name]
    return values, eager
