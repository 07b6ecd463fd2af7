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
from tokenmill.errors import DeviceError, ModelError, RequestError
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
from tokenmill.runtime.split import CPU, Plan

log = logging.getLogger(__name__)


def load(model: str | os.PathLike[str], **options: Unpack[LoadOptions]) -> Model:
    """Load a folder, a GGUF file, a hub id or URL, `repo:QUANT`, or a download's short name."""
    # Check the options first, so that a mistake is reported before a download.
    given = resolve_load_options(options)
    if given["chat_template"] is not None:
        check_template(given["chat_template"])
    with _as_model_error():
        stated(Options, given["defaults"] or {})
    with _refusing_failed_gpu():
        chosen = devices.choose(given, _runner_options(given))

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
    shared = replace(chosen.options, weights=weights_for(target, networks, given["weights"]))
    drafter = None if draft is None else _open_draft(draft, target, networks)

    parts: dict[str, devices.ModelPart] = {}
    if networks.decoder:
        own = replace(shared, bidirectional=tower.tower.bidirectional if tower else None)
        parts["decoder"] = devices.ModelPart(networks.decoder, _options_for(target, own))
    if networks.encoder:
        parts["encoder"] = devices.ModelPart(networks.encoder, _options_for(target, shared))
    if tower:
        parts["tower"] = devices.ModelPart(tower.tower, tower.options(shared))
    if drafter:
        network = models.build(drafter.config, drafter.tensors)
        parts["draft model"] = devices.ModelPart(network, _options_for(drafter, shared))

    with _refusing_failed_gpu(), ExitStack() as on_failure:
        plans, started = devices.plan(target.name, parts, chosen), []

        def start(starter: Any, part: str, plan: Plan, index: int) -> Any:
            """Start a replica of a part, if there is one, and close it if loading fails later."""
            if part not in parts:
                return None
            own = replace(plan[part], replica=(index, given["replicas"]))
            started.append(runner := starter(parts[part].network, own))
            on_failure.callback(runner.close)
            source = drafter if drafter and part == "draft model" else target
            log.info("%s: %s", source.name, runner.summary)
            return runner

        main, replicas = plans[0][next(iter(parts))], list[ReplicaRunners]()
        for plan in plans:
            if replicas and replicas[0].runner:  # A request may go to any copy.
                plan["decoder"] = replace(plan["decoder"], context=replicas[0].runner.context)
            decoders = [start(devices.start, "decoder", plan, i) for i in range(given["replicas"])]
            if (drafting := plan.get("draft model")) and drafting.memory:
                # A draft model gets the memory that the decoders have left on its device.
                taken = sum(decoder.device_bytes[drafting.device] for decoder in decoders)
                plan["draft model"] = replace(drafting, memory=max(drafting.memory - taken, 1))
            replicas += [
                ReplicaRunners(
                    decoder,
                    start(devices.start, "draft model", plan, index),
                    start(devices.start_encoder, "encoder", plan, index),
                )
                for index, decoder in enumerate(decoders)
            ]
        first, *others = replicas
        running = RunningTower(tower, plans[0]["tower"]) if tower else None
        started += [running.encoder] if running else []
        devices.release_sources(chosen, parts.values())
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
            device=main.device,
            cpu_bytes=sum(each.device_bytes.get(CPU, 0) for each in started if main.on_card),
            weights=shared.weights,
            mmproj=given["mmproj"],
        )
        on_failure.pop_all()  # From here on, closing the model closes its runners.
        on_failure.callback(loaded.close)
        loaded.name = given["name"] or loaded.name
        for engine in loaded.engines:
            disk.attach(engine, first.runner, given["disk_cache"])
        # The check needs a working chat template, which is too much to ask for a date alone.
        if {*(given["defaults"] or ())} - {"template_time"} and "completion" in loaded.capabilities:
            _check_defaults(loaded)
        on_failure.pop_all()
        return loaded


def _runner_options(given: Mapping[str, Any]) -> devices.RunnerOptions:
    return devices.RunnerOptions(
        weights=given["weights"],
        kv_type=given["kv_type"],
        context=given["ctx_size"],
        threads=given["threads"],
        memory=given["memory"],
        progress=given["on_progress"],
        numa=given["numa"],
        replica=(0, given["replicas"]),
        parallel=given["parallel"],
    )


@contextmanager
def _refusing_failed_gpu() -> Iterator[None]:
    """Sizes are checked beforehand, but another process may take a GPU's memory meanwhile."""
    try:
        yield
    except DeviceError as error:
        raise ModelError(
            f"the model could not be loaded: {error}. To keep more of it off the GPU, pass "
            "--memory, --gpu-layers or --device cpu"
        ) from None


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
    if (token := drafter.tokenizer.first_difference(target.tokenizer)) is not None:
        raise ModelError(
            f"{drafter.name} cannot draft for {target.name}: "
            f"their vocabularies differ, first at token {token}"
        )
    return drafter
