"""Which models `serve` offers, each with its own flags: those named, in a folder, or in presets."""

import configparser
import logging
import os
import re
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from tokenmill.backends.host import usable_memory
from tokenmill.cli import llama, serve
from tokenmill.cli.flags import Parser, Values, boolean, file_text, naming
from tokenmill.cli.loading import load_model, load_options
from tokenmill.errors import ModelError, TokenmillError
from tokenmill.library import Model
from tokenmill.library.describing import Info, describe
from tokenmill.server import Catalog, Offer, Settings

log = logging.getLogger(__name__)

SHARE_OF_MEMORY = 0.9
_DESCRIBING = ("weights", "mmproj", "pooling", "chat_template")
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


def open_catalog(args: Namespace) -> Catalog:
    """The models that were named are loaded now, as far as they fit together."""
    wanted = _gather(args)
    if getattr(args, "aliases", None) and len(wanted) > 1:
        raise TokenmillError("--alias names one model: with several, name them in --models-preset")
    alone, most = len(wanted) == 1, args.models_max or len(wanted)
    budget = args.memory or (None if alone else int(SHARE_OF_MEMORY * usable_memory()))
    sharers = min(most, len(wanted))
    offers, loaded = zip(*(_offer(w, args, budget, sharers, alone) for w in wanted), strict=True)
    catalog = Catalog(
        offers,
        memory=budget,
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
        assert budget is not None
        names = ", ".join(f"{entry.offer.name} ({entry.status})" for entry in catalog)
        log.info("Offering %s: at most %d at once, in %.1f GB", names, sharers, budget / 1e9)
    return catalog


def check_named(args: Namespace) -> None:
    """Fetches the models that `open_catalog` would load, and refuses what it can, loading none."""
    for wanted in _gather(args):
        if wanted.preload:
            _offer(wanted, args, None, 1, alone=False)[0].describe()


def _offer(
    wanted: _Wanted, shared: Namespace, budget: int | None, sharers: int, alone: bool
) -> tuple[Offer, Model | None]:
    args = Namespace(**vars(shared) | wanted.values | shared.given)
    source, aliases = wanted.source, getattr(args, "aliases", [])
    args.name = wanted.name or next(iter(aliases), None)
    args.kv_type = _cache_type(args)
    options = load_options(args)
    facts = {key: options[key] for key in _DESCRIBING if key in options}
    info = cache(partial(describe, source, **facts))

    def load() -> Model:
        args.memory = _share(args, info, budget, sharers)
        return load_model(source, args)

    # Most servers have one model, and it starts sooner if its files are opened once.
    model = load() if alone and wanted.preload and budget is None else None
    name = args.name or (model.name if model else info().name)
    remote = not os.path.exists(os.path.expanduser(source))
    spelled = [source] if remote and wanted.name is None else []  # with the owner's name
    offer = Offer(
        name,
        load,
        info,
        aliases=[alias for alias in (*aliases, *spelled) if alias != name],
        ctx_size=args.ctx_size,
        remote=remote and not wanted.preload,
    )
    return offer, model


def _share(
    args: Namespace, info: Callable[[], Info], budget: int | None, sharers: int
) -> int | None:
    """What a model may size its cache by. It does not depend on which others are loaded."""
    if budget is None or args.ctx_size:
        return budget
    weights = info().weight_bytes
    return weights + (budget - weights) // sharers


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
    flagged = _source(args.given)
    named = [*filter(None, [flagged]), *args.models] or [*filter(None, [_source(vars(args))])]
    wanted = [_Wanted(source, preload=True) for source in named]
    if args.models_dir is not None:
        wanted += _in_folder(Path(args.models_dir).expanduser())
    if (path := getattr(args, "models_preset", None)) is not None:
        _apply_presets(wanted, path)
    if not wanted:
        where = f"{args.models_dir} has none" if args.models_dir else "name a MODEL or --models-dir"
        raise TokenmillError(f"there is no model to serve: {where}")
    return wanted


def _source(values: Values) -> str | None:
    repo, file = values.get("hf_repo"), values.get("hf_file")
    if file and not repo:
        raise TokenmillError("--hf-file needs --hf-repo")
    return f"{repo.partition(':')[0]}:{file}" if repo and file else repo or values.get("model")


def _in_folder(folder: Path) -> list[_Wanted]:
    """Each GGUF file, and each folder that has one or a config. No file is opened."""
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
    return found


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
