"""`load`: from a model's name to a running model."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Unpack

from tokenmill import devices, models
from tokenmill.chat import check_template
from tokenmill.chat.whisper import WhisperFormat
from tokenmill.checkpoints import Checkpoint, open_checkpoint
from tokenmill.checkpoints.heads import ASSISTANT_TYPES
from tokenmill.checkpoints.locate import locate
from tokenmill.engine import disk
from tokenmill.errors import ModelError, RequestError
from tokenmill.graph.draft_head import draft_head_of
from tokenmill.library.adapters import Name, assemble
from tokenmill.library.base import ReplicaRunners
from tokenmill.library.describing import weights_for
from tokenmill.library.model import Model
from tokenmill.library.multimodal.processor import MediaProcessor
from tokenmill.library.multimodal.tower import RunningTower, find_tower
from tokenmill.models.whisper import SpeechEncoder
from tokenmill.options import LoadOptions, Options, stated
from tokenmill.options.loading import resolve_load_options
from tokenmill.runtime.batch import Runner

log = logging.getLogger(__name__)


def load(model: str | os.PathLike[str], **options: Unpack[LoadOptions]) -> Model:
    """Load a folder, a GGUF file, a hub id or URL, `repo:QUANT`, or a download's short name."""
    # Check the options first, so that a mistake is reported before a download.
    given = resolve_load_options(options)
    if given["chat_template"] is not None:
        check_template(given["chat_template"])
    with _as_model_error():
        stated(Options, given["defaults"] or {})
    places = _replica_options(given)
    for place in places:
        devices.check(place)

    target = open_checkpoint(model, families=models.FAMILIES)
    target, draft = (
        _with_head(target, given["draft"]) if given["speculate"] else (target, given["draft"])
    )
    networks, adapters = assemble(
        target,
        given["lora"],
        given["pooling"],
        given["ctx_size"],
        drafts=given["speculate"] and draft is None,
    )
    if draft is None and given["draft"] is not None and not draft_head_of(networks.decoder):
        raise ModelError(f"{given['draft']} is a draft head that does not fit {target.name}")
    tower = find_tower(target, networks, given["mmproj"])
    if isinstance(networks.encoder, SpeechEncoder):
        # Report damaged settings now, and not at each request.
        WhisperFormat(target, networks.vocab_size)
    format = weights_for(target, networks, given["weights"])
    places = [replace(place, weights=format) for place in places]
    drafter = None if draft is None else _open_draft(draft, target, networks)
    draft_network = drafter and models.build(drafter.config, drafter.tensors)

    with ExitStack() as on_failure:

        def start(starter: Any, network: Any, checkpoint: Any, place: devices.RunnerOptions) -> Any:
            """Start a network, if there is one, and close it again if loading fails later."""
            if network is None:
                return None
            runner = starter(network, _options_for(checkpoint, place))
            on_failure.callback(runner.close)
            log.info("%s: %s", checkpoint.name, runner.summary)
            return runner

        both_ways = tower.tower.bidirectional if tower else None
        decoders = [
            start(devices.start, networks.decoder, target, replace(place, bidirectional=both_ways))
            for place in places
        ]
        first, *others = (
            ReplicaRunners(
                decoder,
                start(devices.start, draft_network, drafter, _for_draft(place, places, decoders)),
                start(devices.start_encoder, networks.encoder, target, place),
            )
            for place, decoder in zip(places, decoders, strict=True)
        )
        running = RunningTower(tower, places[0]) if tower else None
        media = MediaProcessor(target.tokenizer, first.runner, running, given["allow_private_urls"])
        on_failure.callback(media.close)
        loaded = Model(
            target,
            first.runner,
            draft=first.draft,
            encoder=first.encoder,
            others=others,
            networks=networks,
            media=media,
            adapters=adapters,
            speculate=given["speculate"],
            chat_template=given["chat_template"],
            defaults=given["defaults"],
            parallel=given["parallel"],
            device=places[0].device,
            weights=places[0].weights,
            mmproj=given["mmproj"],
        )
        on_failure.pop_all()  # From here on, closing the model closes its runners.
        on_failure.callback(loaded.close)
        loaded.name = given["name"] or loaded.name
        for engine in loaded.engines:
            disk.attach(engine, first.runner, given["disk_cache"])
        if given["defaults"] and "completion" in loaded.capabilities:
            _check_defaults(loaded)
        on_failure.pop_all()
        return loaded


def _replica_options(given: Mapping[str, Any]) -> list[devices.RunnerOptions]:
    """The device options of each replica on each device."""
    names = devices.device_names(given["device"])
    return [
        devices.RunnerOptions(
            weights=given["weights"],
            kv_type=given["kv_type"],
            context=given["ctx_size"],
            threads=given["threads"],
            device=name,
            memory=given["memory"] and given["memory"] // len(names),
            progress=given["on_progress"],
            numa=given["numa"],
            replica=(index, given["replicas"]),
            parallel=given["parallel"],
        )
        for name in names
        for index in range(given["replicas"])
    ]


def _for_draft(
    place: devices.RunnerOptions, places: list[devices.RunnerOptions], decoders: list[Runner | None]
) -> devices.RunnerOptions:
    """A draft model's options: it gets the memory that the decoders on its device have left."""
    if not place.memory:
        return place
    near = (d for other, d in zip(places, decoders, strict=True) if other.device == place.device)
    taken = sum(decoder.memory_bytes for decoder in near if decoder)
    return replace(place, memory=max(place.memory - taken, 1))


def _options_for(checkpoint: Checkpoint, place: devices.RunnerOptions) -> devices.RunnerOptions:
    format = "stored" if place.weights == "auto" and checkpoint.is_gguf else place.weights
    return replace(
        place,
        weights=format,
        fingerprint=lambda: checkpoint.fingerprint,
        sources=checkpoint.weight_files,
    )


def _check_defaults(model: Model) -> None:
    """Plan a small request, so that a bad default is refused at load."""
    prompt: Any = [{"role": "user", "content": "Hi"}] if model.chat_template else [0]
    with _as_model_error():
        request = model._plan(prompt, False, {}).request
        model.engine.check(replace(request, prompt=request.prompt[:1]))


@contextmanager
def _as_model_error() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise ModelError(f"a default is not valid: {error}") from None


def _with_head(target: Checkpoint, draft: Name | None) -> tuple[Checkpoint, Name | None]:
    """Add the head that `draft` names, or else one that lies beside. Also returns a draft model."""
    if draft is None:
        return target.with_head_beside(), None
    with_head = target.with_head(locate(draft, (*models.FAMILIES, *ASSISTANT_TYPES)))
    return (with_head, None) if with_head else (target, draft)


def _open_draft(name: Name, target: Checkpoint, networks: models.Networks) -> Checkpoint:
    """Open a draft model, and check that it can propose tokens for `target`."""
    drafter = open_checkpoint(name, families=models.FAMILIES)
    if networks.encoder or not networks.generates:
        raise ModelError(f"{target.name} takes no draft model, since it is no plain decoder")
    theirs, ours = drafter.tokenizer, target.tokenizer
    for token in range(max(theirs.vocab_size, ours.vocab_size)):
        if theirs.token_bytes(token) != ours.token_bytes(token):
            raise ModelError(
                f"{drafter.name} cannot draft for {target.name}: "
                f"their vocabularies differ, first at token {token}"
            )
    return drafter
