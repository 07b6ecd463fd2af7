"""Builds the server's catalog from the chosen models, and keeps it up to date with the disk."""

import gc
import logging
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from weakref import WeakKeyDictionary

from tokenmill.checkpoints import hub
from tokenmill.cli import llama
from tokenmill.cli.control.signature import signature
from tokenmill.cli.loading import is_remote, load_model, load_options, request_defaults
from tokenmill.cli.model_choices import ModelChoice, ModelChooser
from tokenmill.cli.presets import MODEL_SETTINGS
from tokenmill.devices import device_for, memory_of, takes_gpu
from tokenmill.errors import ModelError, TokenmillError
from tokenmill.library import Info, Model, describe
from tokenmill.library.downloads import full_name, matching
from tokenmill.server import Catalog, ModelSpec

log = logging.getLogger(__name__)

SHARE_OF_MEMORY = 0.9
"""How much of the memory several models or replicas may take together, without --memory."""
_MAX_WEIGHTS_SHARE = 0.9
"""Weights that take more than this share of the budget leave too little for a useful context."""
_GPU_CACHE_SHARE = 0.5
"""On a GPU, a model's cache is sure of this share of its weights' size, if the budget has it."""
_DESCRIBE_OPTIONS: tuple[str, ...] = ("weights", "lora", "mmproj", "pooling", "chat_template")
_DESCRIBE_OPTIONS += ("device", "gpu_layers", "numa", "kv_type")
_IDLE_SECONDS = 300
"""How long a server of all downloads keeps an idle model in memory by default, as Ollama does."""


@dataclass
class _MemoryShares:
    """Divides the memory among the models. A share does not depend on which are loaded."""

    bytes: int | None = None
    max_loaded: int = 1
    preloaded: list[ModelSpec] = field(default_factory=list)

    def share(self, spec: ModelSpec, on_gpu: bool) -> int:
        """A model's `memory` option: its weights, plus an equal part of the rest for its cache."""
        assert self.bytes is not None
        if spec.ctx_size:
            return self.bytes
        own = spec.describe().weight_bytes
        cache = (self.bytes - self._with_company(spec)) // self.max_loaded
        return min(own + max(cache, self.gpu_cache(spec)) if on_gpu else own + cache, self.bytes)

    def gpu_cache(self, spec: ModelSpec) -> int:
        """The least room for a model's cache on a GPU, which other models are unloaded to make.

        With less, a model that fits would have layers on the CPU for as long as it stays loaded.
        """
        assert self.bytes is not None
        own, taken = spec.describe().weight_bytes, self._with_company(spec)
        room = int(_GPU_CACHE_SHARE * own)
        return room if taken == own else min(room, (self.bytes - taken) // self.max_loaded)

    def _with_company(self, spec: ModelSpec) -> int:
        """Its weights. Preloaded models count each other's too, so that all can stay loaded."""
        assert self.bytes is not None
        if any(each.load is spec.load for each in self.preloaded):
            with suppress(ModelError):
                together = sum(each.describe().weight_bytes for each in self.preloaded)
                if together <= _MAX_WEIGHTS_SHARE * self.bytes:
                    return together
        return spec.describe().weight_bytes


def make_catalog(args: Namespace) -> Catalog:
    """If a model is to be loaded from the start, that is left to the catalog's `start`."""
    source = _FlaggedModels(args)
    downloads = source.chooser.offers_downloads
    catalog = Catalog(
        memory=source.shares.bytes,
        max_loaded=args.models_max or None,
        keep_alive=getattr(args, "idle_seconds", _IDLE_SECONDS if downloads else None),
        autoload=getattr(args, "autoload", True),
        source=source,
        offers_downloads=downloads,
    )
    if not any(each.preload for each in source.chosen):
        catalog.start()
    return catalog


class _FlaggedModels:
    """The catalog's `ModelSource`. A model keeps its spec for as long as its files stay."""

    def __init__(self, args: Namespace) -> None:
        self._args, self.chooser = args, ModelChooser(args)
        self._found = self.chooser.scan()
        self.chosen, self.changes = self.chooser.choose(self._found), self.chooser.scans
        self._alone = len(self.chosen) == 1 and not self.changes
        placing = device_for(vars(args)), args.tensor_split or ()
        memory = args.memory or (
            None if self._alone else int(SHARE_OF_MEMORY * memory_of(*placing))
        )
        self.shares = _MemoryShares(memory)
        self._specs: dict[object, ModelSpec] = {}
        self._problem = ""

    def start(self, catalog: Catalog) -> None:
        """Offer the models, and load those that were named, as far as they fit together."""
        self._count(self.chosen)
        made = [_make_spec(each, self._args, self.shares, self._alone) for each in self.chosen]
        self._offer(catalog, self.chosen, [spec for spec, _ in made])
        wanted = [spec for (spec, _), each in zip(made, self.chosen, strict=True) if each.preload]
        self.shares.preloaded = wanted[: self.shares.max_loaded]
        for each, entry, (_, model) in zip(self.chosen, catalog, made, strict=True):
            try:
                if each.preload:
                    catalog.pool.preload(entry, model)
            except ModelError as error:
                if all(other.failure for other in catalog if other is not entry):
                    raise  # Nothing is left to serve.
                entry.on_failure(error)
        if not self._alone:
            self._log_offer(catalog)
        if loaded := [entry.model for entry in catalog if entry.model]:
            taken = sum(model.memory_bytes + model.cpu_bytes for model in loaded)
            lazy = not any(model.on_gpu for model in loaded)  # A GPU allocates all at once.
            note = ", of which caches take only what is used" * lazy
            log.info("Ready, in up to %.1f GB%s", taken / 1e9, note)
        # A full garbage collection of the objects that loading made would stall every stream.
        gc.collect()
        gc.freeze()

    def rescan(self, catalog: Catalog) -> None:
        try:
            if (found := self.chooser.scan()) != self._found:
                chosen = self.chooser.choose(found)
                self._offer(catalog, chosen, [*map(self._spec_of, chosen)])
                self._count(chosen)
                self._found = found
                self._log_offer(catalog)
            self._problem = ""
        except TokenmillError as error:
            if self._problem != str(error):  # Each request may scan again.
                log.warning("The models on offer stay as they were: %s", error)
            self._problem = str(error)

    def full_names(self, name: str) -> Sequence[str]:
        names = [
            n for each in self._found if each.downloaded for n in (each.source, *each.short_names)
        ]
        names += [each.source for each in self.chosen if each.preload and is_remote(each.source)]
        with suppress(ModelError):  # It is a URL, but not of the hub.
            return matching(name, names, strict=True)
        return ()

    def will_offer(self, signature: str) -> bool:
        flags = ((each.source, _model_flags(each, self._args)) for each in self.chosen)
        return any(_signature(source, args) == signature for source, args in flags)

    def _spec_of(self, chosen: ModelChoice) -> ModelSpec:
        if known := self._specs.get(_identity(chosen)):
            return known
        return _make_spec(replace(chosen, preload=False), self._args, self.shares, alone=False)[0]

    def _offer(self, catalog: Catalog, chosen: list[ModelChoice], specs: list[ModelSpec]) -> None:
        catalog.offer(_with_short_names(chosen, specs))
        self._specs = dict(zip(map(_identity, chosen), specs, strict=True))

    def _count(self, chosen: Sequence[ModelChoice]) -> None:
        self.shares.max_loaded = max(min(self._args.models_max or len(chosen), len(chosen)), 1)

    def _log_offer(self, catalog: Catalog) -> None:
        assert self.shares.bytes is not None
        if names := ", ".join(f"{entry.name} ({entry.status})" for entry in catalog):
            most, size = self.shares.max_loaded, self.shares.bytes / 1e9
            log.info("Offering %s: at most %d at once, in %.1f GB", names, most, size)
        else:
            log.info("There is no model yet. Each is offered as soon as it is on disk.")


def _identity(chosen: ModelChoice) -> object:
    return chosen.source, chosen.name, chosen.version


def check_named(args: Namespace) -> None:
    """Download and check the models that load from the start, without loading them."""
    chooser = ModelChooser(args)
    for chosen in chooser.choose(chooser.scan()):
        if chosen.preload:
            _describer(chosen.source, _model_flags(chosen, args))()


def _model_flags(chosen: ModelChoice, shared: Namespace) -> Namespace:
    args = Namespace(**llama.combine(vars(shared) | chosen.values | shared.given))
    args.name = chosen.name or next(iter(getattr(args, "aliases", [])), None)
    args.offline = chosen.downloaded or getattr(args, "offline", False)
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


def _signature(source: str, args: Namespace) -> str | None:
    if request_defaults(args).keys() - {"truncate"}:  # Such as --temp, which change answers.
        return None
    with hub.access(offline=True):
        return signature(source, load_options(args))


def _make_spec(
    chosen: ModelChoice, shared: Namespace, shares: _MemoryShares, alone: bool
) -> tuple[ModelSpec, Model | None]:
    source, args = chosen.source, _model_flags(chosen, shared)
    info, context = _describer(source, args), args.ctx_size

    signatures = WeakKeyDictionary[Model, str | None]()

    def signature_of(model: Model | None) -> str | None:
        # A model's files may have been replaced since it was loaded.
        return signatures.get(model) if model else _signature(source, args)

    def on_gpu() -> bool:
        return takes_gpu(device_for(vars(args)))

    def cache_bytes() -> int:
        return shares.gpu_cache(spec) if shares.bytes and on_gpu() else 0

    def load() -> Model:
        nonlocal source
        if context and (slots := getattr(args, "parallel", None)):
            # llama-server's -c is the total for all its slots. One request may use all of it, but
            # not beyond the trained context unless a slot's own part is larger.
            args.ctx_size = max(context // slots, min(context, info().trained_context))
        if args.ctx_size and not alone and "completion" not in info().capabilities:
            # Cap it, so that a --ctx-size meant for chat models lets an embedder load too.
            args.ctx_size = min(args.ctx_size, info().trained_context)
        args.memory = shares.bytes and shares.share(spec, on_gpu())
        with _hub_access(args):
            model = load_model(source, args)
        model.checkpoint.tokenizer.warm_up()  # Later, it would stall the streams in progress.
        with suppress(ModelError):  # A short name could mean another model by the next load.
            source = full_name(source)
        signatures[model] = signature_of(None)
        return model

    # A lone model is loaded now, and gives its name itself. That opens its files only once.
    model = load() if chosen.preload and shares.bytes is None else None
    name = args.name or (model.name if model else info().name)
    remote = is_remote(chosen.source) and not chosen.downloaded
    hub_id = [chosen.source] if remote and chosen.name is None else []
    aliases = [alias for alias in (*getattr(args, "aliases", []), *hub_id) if alias != name]
    settings = {key: getattr(args, key) for key in MODEL_SETTINGS if key in chosen.values}
    remote = remote and not chosen.preload
    spec = ModelSpec(
        name, load, info, aliases, context, remote, settings, signature_of, cache_bytes
    )
    return spec, model


def _with_short_names(chosen: list[ModelChoice], specs: Sequence[ModelSpec]) -> list[ModelSpec]:
    """Give each model as aliases those of its short names that no other model has."""
    taken = {name.casefold() for spec in specs for name in (spec.name, *spec.aliases)}
    counts = Counter(name for each in chosen for name in {*map(str.casefold, each.short_names)})
    named = []
    for each, spec in zip(chosen, specs, strict=True):
        aliases = [*spec.aliases]
        for name in each.short_names:
            if counts[name.casefold()] == 1 and name.casefold() not in taken:
                taken.add(name.casefold())
                aliases.append(name)
        named.append(replace(spec, aliases=aliases))
    return named
