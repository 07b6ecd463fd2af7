"""Runs the calls of `remote_chat.py` in the server. The model is held only during a call.

After the first exchange the messages are pickled. That is safe here, since the handshake has shown
that both sides are the same user's, and the signature that they are the same release.
"""

import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from tokenmill.cli.control import channel
from tokenmill.cli.control.remote_chat import STOP, ChatCall
from tokenmill.engine import Session
from tokenmill.errors import EngineError, TokenmillError
from tokenmill.library import Chat, Client, Model, Usage
from tokenmill.server.catalog import Catalog, CatalogEntry
from tokenmill.server.errors import explain
from tokenmill.server.logs import new_request_id, request_id
from tokenmill.server.traffic import Outcome

log = logging.getLogger(__name__)

_TENANT = "terminal"
"""It has a cache of its own. Otherwise HTTP clients could work out its prompts from their hits."""
_ANSWERING = ("send", "regenerate")


def host(connection: Connection, catalog: Catalog, signature: str) -> None:
    """Say whether the server has this chat model. If so, run calls until the connection ends."""
    chat, facts = _HostedChat(connection, catalog, signature), None
    with suppress(TokenmillError):  # The command then loads the model itself.
        if not catalog.started.done():  # The start may take as long as a download.
            if not catalog.will_offer(signature):
                return channel.send(connection, result=None)
            channel.send(connection, loading="its models")
            catalog.started.result()
        entry = chat.find_entry()
        if entry.model is None:
            channel.send(connection, loading=entry.name)
        with chat.holding_model() as model:
            if not model.networks.encoder:  # T5 and BART do not chat.
                facts = {key: getattr(model, key) for key in ("name", "ctx_size", "chat_template")}
    channel.send(connection, result=facts)
    if facts:
        chat.run_calls()


class _HostedChat:
    def __init__(self, connection: Connection, catalog: Catalog, signature: str) -> None:
        self._connection, self._catalog, self._signature = connection, catalog, signature
        self._session, self._stopped = Session(), False
        self._chat: Chat | None = None
        # A terminal that stops reading must not keep a call, and with it the model, from ending.
        self._sender = ThreadPoolExecutor(1, "tokenmill-control")

    def find_entry(self) -> CatalogEntry:
        if not any(entry.model and self._fits(entry) for entry in self._catalog):
            self._catalog.rescan()
        for entry in sorted(self._catalog, key=lambda entry: entry.instance is None):
            if (entry.instance or self._catalog.autoload) and self._fits(entry):
                capabilities = (entry.model or entry.spec.describe()).capabilities
                if "completion" in capabilities and "rerank" not in capabilities:
                    return entry
        raise EngineError("the server no longer has this model: in a chat, /model loads one")

    @contextmanager
    def holding_model(self) -> Iterator[Model]:
        entry, pool = self.find_entry(), self._catalog.pool
        pool.reload_if_dead(entry)
        instance = pool.acquire(entry)
        try:
            instance.ready.result()
            assert instance.model
            yield instance.model.for_client(Client(_TENANT, _TENANT))
        finally:
            pool.release(instance)

    def run_calls(self) -> None:
        """This thread only reads, so that it sees a stop at once."""
        try:
            while True:
                if (call := self._connection.recv()) is STOP:
                    self._stop()
                else:
                    self._stopped = False
                    threading.Thread(target=self._run, args=(call,), daemon=True).start()
        finally:
            self._stop()
            self._sender.shutdown(cancel_futures=True)

    def _fits(self, entry: CatalogEntry) -> bool:
        return entry.spec.signature(entry.model) == self._signature

    def _stop(self) -> None:
        self._stopped = True
        if chat := self._chat:
            chat.stop()

    def _send(self, *message: object) -> bool:
        """Returns whether the answer is still wanted."""
        with suppress(RuntimeError):  # The connection has ended.
            self._sender.submit(self._connection.send, message)
        return not self._stopped

    def _on_progress(self, done: int, total: int) -> None:
        if not self._send("on_progress", done, total):
            self._stop()  # The stop came before the chat had begun to answer.

    def _run(self, call: ChatCall) -> None:
        request_id.set(new_request_id())
        started, name, status, usages = time.perf_counter(), "", 200, list[Usage]()
        try:
            with self.holding_model() as model:
                name = model.name
                result, chat = self._perform(call, model)
            usages += [result.usage] if call.method in _ANSWERING else []
            self._session = chat.prefix.session or self._session
            reply: tuple[object, ...] = "result", result, chat.state()
        except Exception as error:
            status, reason = explain(error)
            if not isinstance(error, TokenmillError):
                log.exception("A call from `tokenmill run` failed")
            reply = "error", error if isinstance(error, TokenmillError) else EngineError(reason)
        self._chat = None
        outcome = Outcome(
            "RUN", call.method, status, time.perf_counter() - started, name, "", usages
        )
        self._catalog.traffic.report(outcome, is_work=call.method in _ANSWERING)
        self._send(*reply)

    def _perform(self, call: ChatCall, model: Model) -> tuple[Any, Chat]:
        if call.state is None:
            return None, getattr(model, call.method)(*call.arguments, **call.keywords)
        chat = self._chat = Chat.from_state(model, call.state, self._session)
        keywords = call.keywords
        if call.method in _ANSWERING:
            keywords["on_token"] = lambda token: self._send("on_token", token)
            keywords["on_progress"] = self._on_progress
            # `serve --truncate` is for HTTP clients. This chat has a setting of its own.
            if "truncate" in model.defaults and chat.settings.get("truncate") is None:
                keywords["truncate"] = False
        return getattr(chat, call.method)(*call.arguments, **keywords), chat
