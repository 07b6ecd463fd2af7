"""A loaded model's state: its checkpoint, engines, tokenizer and planner.

`Model` adds the calls that start work. The modules that implement those calls depend on this class
only, so that none of them imports `Model`.
"""

import io
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple, Self, Unpack

from tokenmill.budget import Reservation
from tokenmill.chat import LengthCheck, template_source
from tokenmill.checkpoints import Checkpoint
from tokenmill.engine import Client, Engine, Stats
from tokenmill.errors import RequestError
from tokenmill.library.adapters import Adapter, rescaled
from tokenmill.library.describing import Info, Projector, capabilities_of, describe_checkpoint
from tokenmill.library.engines import ClientEngine, Replicas
from tokenmill.library.generation.planning import Plan, Planner
from tokenmill.library.inputs import refuse_oversize
from tokenmill.library.multimodal.processor import MediaProcessor
from tokenmill.models import Networks
from tokenmill.options import Options, Prompt
from tokenmill.runtime.batch import Runner
from tokenmill.runtime.encoder import Encoder


class ReplicaRunners(NamedTuple):
    """The runners of one copy of the model, which one engine drives."""

    runner: Runner | None
    draft: Runner | None = None
    encoder: Encoder | None = None


class ModelBase:
    """All of a `Model` but the calls that generate, chat, embed, rerank and transcribe."""

    # A view from `for_client` shares its model's `__dict__`, and has its own `_base`, `client` and
    # `engine`.
    __slots__ = ("__dict__", "__weakref__", "_base", "client", "engine")
    _base: Self | None
    client: Client | None
    engine: Engine | Replicas | ClientEngine

    def __init__(
        self,
        checkpoint: Checkpoint,
        runner: Runner | None,
        *,
        draft: Runner | None = None,
        encoder: Encoder | None = None,
        others: Sequence[ReplicaRunners] = (),
        networks: Networks | None = None,
        media: MediaProcessor | None = None,
        adapters: tuple[Adapter, ...] = (),
        speculate: bool = True,
        chat_template: str | None = None,
        defaults: Mapping[str, Any] | None = None,
        parallel: int | None = None,
        device: str = "cpu",
        cpu_bytes: int = 0,
        weights: str = "auto",
        mmproj: Projector = None,
    ) -> None:
        main = runner or encoder
        assert main is not None
        self.name, self.checkpoint, self.runner = checkpoint.name, checkpoint, runner
        self.networks = networks or Networks(None)
        self.media = media or MediaProcessor(checkpoint.tokenizer, runner)
        self.adapters, self.parallel, self.speculates = adapters, parallel, speculate
        self.ctx_size, self.device = main.context, device
        self.cpu_bytes = cpu_bytes
        """For a model that runs on GPUs: the weights and caches that are split off to the CPU."""
        self.vocab_size = runner.vocab_size if runner else self.networks.vocab_size
        chat_template = chat_template and template_source(chat_template, checkpoint.tokenizer)
        self.chat_template = chat_template or checkpoint.chat_template
        self.end_tokens = checkpoint.end_tokens
        self.special_tokens: Mapping[str, str] = checkpoint.tokenizer.named
        self._tokenizer = checkpoint.tokenizer
        self._info_options = weights, mmproj, chat_template
        self._planner = Planner(
            checkpoint, self.networks, self.chat_template, defaults or {}, self.media, self.ctx_size
        )
        self.defaults: Mapping[str, Any] = self._planner.defaults

        self._replicas = [ReplicaRunners(runner, draft, encoder), *others]
        self.engines = [
            Engine(
                replica.runner,
                checkpoint.tokenizer,
                checkpoint.end_tokens,
                speculate=speculate,
                draft=replica.draft,
                encoder=replica.encoder,
                adapters=adapters,
                parallel=parallel,
                fingerprint=lambda: checkpoint.fingerprint,
                suppressed_tokens=checkpoint.suppressed_tokens,
            )
            for replica in self._replicas
        ]
        self._engine = Replicas(self.engines) if others else self.engines[0]
        self._base, self.client, self.engine = None, None, self._engine
        # The engine's thread keeps it alive, so it must be closed when the model is collected.
        self._finalizer = weakref.finalize(self, _close_collected, self._engine, self.media)

    def for_client(self, client: Client) -> Self:
        """A view of this model whose calls use the client's cache and its share of the engine."""
        view = object.__new__(type(self))
        view.__dict__ = self.__dict__
        view._base, view.client, view.engine = self.base, client, ClientEngine(self._engine, client)
        return view

    @property
    def base(self) -> Self:
        """The model that `load` made: this one, unless it is a view from `for_client`."""
        return self._base or self

    @property
    def tenant(self) -> str:
        return self.client.tenant if self.client else ""

    def _reserve(self, size: int, what: str) -> Reservation:
        """Count memory that a call holds against its client's part of the budget."""
        return (self.client or Client()).memory.reserve(size, what)

    @cached_property
    def info(self) -> Info:
        return describe_checkpoint(self.checkpoint, *self._info_options, self.networks)

    @cached_property
    def capabilities(self) -> frozenset[str]:
        """The same as `info.capabilities`, without the time that the rest of `info` takes."""
        mmproj, template = self._info_options[1], self.chat_template
        return frozenset(capabilities_of(self.checkpoint, self.networks, mmproj, template))

    @property
    def alive(self) -> bool:
        return self.engine.alive

    @property
    def on_gpu(self) -> bool:
        return self.device.startswith(("cuda", "vulkan"))

    @property
    def memory_bytes(self) -> int:
        """The most memory that the weights and the caches can take, apart from `cpu_bytes`."""
        parts = [part for replica in self._replicas for part in replica if part]
        return sum(part.memory_bytes for part in parts) + self.media.memory_bytes - self.cpu_bytes

    def stats(self) -> Stats:
        return self.engine.stats()

    def set_adapter_scales(self, scales: Mapping[Any, float]) -> None:
        """Set the scales for later requests with no `lora`. Adapters that are left out are off."""
        self.adapters = rescaled(self.adapters, scales)

    def scales_for(self, lora: Mapping[Any, float] | None) -> Mapping[Any, float]:
        """The adapter scales of a request: its `lora` option, or else the model's own scales."""
        return {a.id: a.scale for a in self.adapters if a.scale} if lora is None else lora

    def prompt_tokens(
        self, prompt: Prompt, *, parse_special: bool = False, **options: Unpack[Options]
    ) -> list[int]:
        """The ids that `generate` would give the model, even if they are too many for it."""
        return list(self._plan(prompt, parse_special, options).prompt_ids)

    def check_prompt_size(self, prompt: object) -> None:
        """Raise ContextLengthError for a prompt that is far too long, without tokenizing it all."""
        if not self.networks.encoder:  # An encoder's input is tokenized only up to its limit.
            refuse_oversize(self._tokenizer, self.ctx_size, prompt)

    def tokenize(
        self, text: str, *, add_special: bool = False, parse_special: bool = False
    ) -> list[int]:
        """`add_special` adds the tokens that open a text for this model, if it has any."""
        if not isinstance(text, str):
            raise RequestError(f"only text can be tokenized, not {type(text).__name__}")
        return self._tokenizer.encode(text, add_special=add_special, parse_special=parse_special)

    def detokenize(self, tokens: Iterable[int], *, special: bool = False) -> str:
        """The text of these tokens. Control tokens are left out, or with `special` spelled out."""
        tokens = [self._checked(token) for token in tokens]
        if not special:
            return self._tokenizer.decode(tokens)
        spelled = io.BytesIO()  # `bytes.join` would take 80 bytes more for each token.
        spelled.writelines(map(self._tokenizer.spelling, tokens))
        text = spelled.getvalue().decode(errors="replace")
        return text.removeprefix(" ") if self._tokenizer.dummy_space else text

    def token_bytes(self, token: int) -> bytes:
        """A token's raw bytes, which may be part of a character, or a control token's spelling."""
        return self._tokenizer.spelling(self._checked(token))

    def close(self) -> None:
        """Free the model. Requests that have not finished raise EngineError."""
        if self._finalizer.detach():
            _close(self._engine, self.media)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tokenmill.Model {self.name}>"

    def _plan_to_run(self, prompt: Prompt, parse_special: bool, options: Options) -> Plan:
        """Plan a request, and refuse a huge prompt before tokenizing all of it."""
        return self._plan(prompt, parse_special, options, self.check_prompt_size)

    def _plan(
        self,
        prompt: Prompt,
        parse_special: bool,
        options: Options,
        check_length: LengthCheck | None = None,
    ) -> Plan:
        if self.adapters:
            options = options | {"lora": self.scales_for(options.get("lora"))}
        return self._planner.plan(prompt, parse_special, options, check_length, self.tenant)

    def _checked(self, token: object) -> int:
        size = self.vocab_size
        if isinstance(token, bool) or not isinstance(token, Integral) or not 0 <= int(token) < size:
            raise RequestError(
                f"token id {token!r:.40} is outside the vocabulary (0 to {size - 1})"
            )
        return int(token)


def _close(engine: Engine | Replicas, media: MediaProcessor) -> None:
    engine.close()  # first, since its thread runs the vision or audio tower
    media.close()


def _close_collected(engine: Engine | Replicas, media: MediaProcessor) -> None:
    """The garbage collector may run on one of our own threads. That may hold a lock, such as a
    tower's or the CPU pool's, or owe a result, that closing would wait for."""
    if threading.current_thread().name.startswith("tokenmill-"):
        threading.Thread(target=_close, args=(engine, media), name="tokenmill-closing").start()
    else:
        _close(engine, media)
