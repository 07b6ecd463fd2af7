"""From a model's name to a running model."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from tokenmill import backends, models
from tokenmill.backends.batch import Runner
from tokenmill.chat import check_template
from tokenmill.checkpoints import Checkpoint, open_checkpoint
from tokenmill.errors import ModelError
from tokenmill.library.model import Model

log = logging.getLogger(__name__)

_WEIGHTS = ("auto", "q8", "q4", "f16", "f32")


def load(
    model: str | os.PathLike[str],
    *,
    weights: str = "auto",
    ctx_size: int | None = None,
    threads: int | None = None,
    device: str = "auto",
    kv_type: str = "auto",
    draft: str | os.PathLike[str] | None = None,
    speculate: bool = True,
    chat_template: str | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> Model:
    """Load a Hugging Face id, `repo:QUANT`, a folder or a GGUF file.

    `chat_template` is Jinja source, to be used in place of the model's own.
    `on_progress` gets the bytes done and their total while weights are packed, on a first load.
    """
    if weights not in _WEIGHTS:
        raise ModelError(f"weights must be one of {', '.join(_WEIGHTS)}, not {weights!r}")
    if chat_template is not None:
        check_template(chat_template)
    # Made first, so that a bad option is refused before a download.
    options = backends.Options(
        kv_type=kv_type, context=ctx_size, threads=threads, device=device, progress=on_progress
    )

    with ExitStack() as on_failure:

        def start(checkpoint: Checkpoint) -> Runner:
            network = models.build(checkpoint.config, checkpoint.tensors)
            format = "stored" if weights == "auto" and checkpoint.is_gguf else weights
            own = replace(options, weights=format, fingerprint=lambda: checkpoint.fingerprint)
            runner = backends.start(network, own)
            on_failure.callback(runner.close)
            log.info("%s: %s", checkpoint.name, runner.summary)
            return runner

        target = open_checkpoint(model, families=models.FAMILIES)
        drafter = None if draft is None else open_checkpoint(draft, families=models.FAMILIES)
        if drafter is not None:
            _check_vocabulary(drafter, target)
        runner = start(target)
        draft_runner = None if drafter is None else start(drafter)
        loaded = Model(
            target, runner, draft=draft_runner, speculate=speculate, chat_template=chat_template
        )
        on_failure.pop_all()
        return loaded


def _check_vocabulary(drafter: Checkpoint, target: Checkpoint) -> None:
    theirs, ours = drafter.tokenizer, target.tokenizer
    for token in range(max(theirs.vocab_size, ours.vocab_size)):
        if theirs.token_bytes(token) != ours.token_bytes(token):
            raise ModelError(
                f"{drafter.name} cannot draft for {target.name}: "
                f"their vocabularies differ, first at token {token}"
            )
