"""Builds the server's catalog from the named models, `--models-dir` and `--models-preset`."""

import gc
import logging
import os
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from tokenmill.checkpoints import hub
from tokenmill.cli import llama
from tokenmill.cli.flags import Values
from tokenmill.cli.loading import is_remote, load_model, load_options
from tokenmill.cli.models_folder import find_models
from tokenmill.cli.presets import MODEL_SETTINGS, Preset, read_presets
from tokenmill.devices import memory_of
from tokenmill.errors import ModelError, TokenmillError
from tokenmill.library import Info, Model, describe
from tokenmill.server import Catalog, ModelSpec

log = logging.getLogger(__name__)

SHARE_OF_MEMORY = 0.9
"""How much of the memory several models or replicas may take together, without --memory."""
_MAX_WEIGHTS_SHARE = 0.9
"""Weights that take more than this share of the budget leave too little for a useful context."""
_DESCRIBE_OPTIONS = ("weights", "lora", "mmproj", "pooling", "chat_template")


@dataclass
class _ModelChoice:
    """A model to serve. `values` are the flags of its preset."""

    source: str
    name: str | None = None
    """If None, the name comes from the model's files."""
    short_names: list[str] = field(default_factory=list)
    preload: bool = False
    values: Values = field(default_factory=dict)


@dataclass
class _MemoryShares:
    """Divides the memory among the models. A share does not depend on which are loaded."""

    bytes: int | None = None
    max_loaded: int = 1
    preloaded: list[ModelSpec] = field(default_factory=list)

    def share(self, spec: ModelSpec) -> int:
        """A model's `memory` option: its weights, plus an equal part of the rest for its cache."""
        assert self.bytes is not None
        if spec.ctx_size:
            return self.bytes
        own = taken = spec.describe().weight_bytes
        if spec in self.preloaded:
            # Preloaded models leave room for each other's weights, so that all can stay loaded.
            with suppress(ModelError):
                together = sum(each.describe().weight_bytes for each in self.preloaded)
                taken = together if together <= _MAX_WEIGHTS_SHARE * self.bytes else own
        return min(own + (self.bytes - taken) // self.max_loaded, self.bytes)


def open_catalog(args: Namespace) -> Catalog:
    """Build the catalog, and load the models that were named, as far as they fit together."""
    chosen = _choose_models(args)
    alone, max_loaded = len(chosen) == 1, args.models_max or len(chosen)
    memory = args.memory or (None if alone else int(SHARE_OF_MEMORY * memory_of(args.device)))
    shares = _MemoryShares(memory, min(max_loaded, len(chosen)))
    specs, loaded = zip(*(_make_spec(each, args, shares, alone) for each in chosen), strict=True)
    _add_short_names(chosen, specs)
    wanted = [spec for spec, each in zip(specs, chosen, strict=True) if each.preload]
    shares.preloaded = wanted[:max_loaded]
    catalog = Catalog(
        specs,
        memory=memory,
        max_loaded=max_loaded,
        keep_alive=getattr(args, "idle_seconds", None),
        autoload=getattr(args, "autoload", True),
    )
    for each, entry, model in zip(chosen, catalog, loaded, strict=True):
        try:
            if each.preload:
                catalog.pool.preload(entry, model)
        except ModelError as error:
            if all(other.failure for other in catalog if other is not entry):
                raise  # Nothing is left to serve.
            entry.on_failure(error)
    if not alone:
        assert memory is not None
        names = ", ".join(f"{entry.name} ({entry.status})" for entry in catalog)
        log.info(
            "Offering %s: at most %d at once, in %.1f GB", names, shares.max_loaded, memory / 1e9
        )
    # A full garbage collection of the objects that loading made would stall every stream.
    gc.collect()
    gc.freeze()
    return catalog


def check_named(args: Namespace) -> None:
    """Download and check the models that `open_catalog` would load, without loading them."""
    for chosen in _choose_models(args):
        if chosen.preload:
            _describer(chosen.source, _model_flags(chosen, args))()


def _model_flags(chosen: _ModelChoice, shared: Namespace) -> Namespace:
    args = Namespace(**llama.combine(vars(shared) | chosen.values | shared.given))
    args.name = chosen.name or next(iter(getattr(args, "aliases", [])), None)
    return args


def _describer(source: str, args: Namespace) -> Callable[[], Info]:
    options = load_options(args)

    @cache
    def info() -> Info:
        with _hub_access(args):
            return describe(source, **{name: options[name] for name in _DESCRIBE_OPTIONS})

    return info


def _hub_access(args: Namespace) -> AbstractContextManager[None]:
    given = vars(args)
    return hub.access(offline=given.get("offline", False), token=given.get("hf_token"))


def _make_spec(
    chosen: _ModelChoice, shared: Namespace, shares: _MemoryShares, alone: bool
) -> tuple[ModelSpec, Model | None]:
    source, args = chosen.source, _model_flags(chosen, shared)
    info, context = _describer(source, args), args.ctx_size

    def load() -> Model:
        if context and (slots := getattr(args, "parallel", None)):
            # llama-server's -c is the total for all its slots. One request may use all of it, but
            # not beyond the trained context unless a slot's own part is larger.
            args.ctx_size = max(context // slots, min(context, info().trained_context))
        if args.ctx_size and not alone and "completion" not in info().capabilities:
            # Cap it, so that a --ctx-size meant for chat models lets an embedder load too.
            args.ctx_size = min(args.ctx_size, info().trained_context)
        args.memory = shares.bytes and shares.share(spec)
        with _hub_access(args):
            model = load_model(source, args)
        model.checkpoint.tokenizer.warm_up()  # Later, it would stall the streams in progress.
        return model

    # A lone model is loaded now, and gives its name itself. That opens its files only once.
    model = load() if chosen.preload and shares.bytes is None else None
    name = args.name or (model.name if model else info().name)
    remote = is_remote(source)
    hub_id = [source] if remote and chosen.name is None else []
    aliases = [alias for alias in (*getattr(args, "aliases", []), *hub_id) if alias != name]
    settings = {key: getattr(args, key) for key in MODEL_SETTINGS if key in chosen.values}
    spec = ModelSpec(name, load, info, aliases, context, remote and not chosen.preload, settings)
    return spec, model


def _choose_models(args: Namespace) -> list[_ModelChoice]:
    # A model that is named by an environment variable counts only if the command line names none.
    flagged = _source(vars(args) if args.given.keys() & {"hf_repo", "hf_file"} else args.given)
    named = [*filter(None, [flagged]), *args.models] or [*filter(None, [_source(vars(args))])]
    found = [] if args.models_dir is None else find_models(Path(args.models_dir).expanduser())
    folder = {
        os.path.abspath(each.path): _ModelChoice(str(each.path), each.name, [*each.short_names])
        for each in found
    }
    # Naming a model of the folder preloads it.
    chosen = [
        replace(folder.pop(os.path.abspath(source), _ModelChoice(source)), preload=True)
        for source in named
    ]
    # A hub id on the command line keeps its name, even if the folder has a maker/repo of that name.
    chosen += [each for each in folder.values() if each.name not in named]
    if (path := getattr(args, "models_preset", None)) is not None:
        _apply_presets(chosen, read_presets(path, args))
    if not chosen:
        searched = args.models_dir or path
        where = f"{searched} has none" if searched else "name a MODEL or --models-dir"
        raise TokenmillError(f"there is no model to serve: {where}")
    if getattr(args, "aliases", None) and len(chosen) > 1:
        raise TokenmillError("--alias names one model: with several, name them in --models-preset")
    return chosen


def _source(values: Values) -> str | None:
    repo, file = values.get("hf_repo"), values.get("hf_file")
    if file and not repo:
        raise TokenmillError("--hf-file needs --hf-repo")
    return f"{repo.partition(':')[0]}:{file}" if repo and file else repo or values.get("model")


def _apply_presets(chosen: list[_ModelChoice], presets: dict[str, Preset]) -> None:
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
            model = _ModelChoice(_source(where) or name, name, preload=bool(shared.preload))
            chosen.append(model)
            if not (_source(where) or "/" in name or os.path.exists(name)):
                log.warning("[%s] is the name of no model, and has no model or hf-repo.", name)
        elif own_source:
            model.source, model.short_names = _source(where) or model.source, []
        if (other := sections.setdefault(id(model), name)) != name:
            raise TokenmillError(f"--models-preset: [{other}] and [{name}] name the same model")
        model.values = values
        model.preload = model.preload if preset.preload is None else preset.preload


def _named(chosen: list[_ModelChoice], name: str, *, or_short_name: bool) -> _ModelChoice | None:
    name = name.casefold()
    found = [each for each in chosen if name == (each.name or each.source).casefold()]
    if not found and or_short_name:
        found = [each for each in chosen if name in map(str.casefold, each.short_names)]
    return found[0] if len(found) == 1 else None


def _add_short_names(chosen: list[_ModelChoice], specs: Sequence[ModelSpec]) -> None:
    """Give each model as aliases those of its short names that no other model has."""
    taken = {name.casefold() for spec in specs for name in (spec.name, *spec.aliases)}
    counts = Counter(name for each in chosen for name in {*map(str.casefold, each.short_names)})
    for each, spec in zip(chosen, specs, strict=True):
        assert isinstance(spec.aliases, list)
        for name in each.short_names:
            if counts[name.casefold()] == 1 and name.casefold() not in taken:
                taken.add(name.casefold())
                spec.aliases.append(name)
