"""Awaiting a call that blocks, and may do so for long."""

import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_T = TypeVar("_T")


async def on_own_thread(work: Callable[[], _T], *, undo: Callable[[], object] | None = None) -> _T:
    """Not a pool's thread, since a few long calls would then hold up all the others.

    Cancelling the task does not stop `work`. If that succeeds all the same, `undo` is called.
    """
    import asyncio  # Slow to import, and a caller that awaits has it already.

    result: Future[_T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="tokenmill-call", daemon=True).start()
    try:
        return await asyncio.wrap_future(result)
    except asyncio.CancelledError:
        if undo:
            result.add_done_callback(lambda done: done.exception() or undo())
        raise


def on_this_loop(callback: Callable[..., Any] | None) -> Callable[..., Any] | None:
    """For another thread to call: if `callback` gives an awaitable, it waits while we run that."""
    import asyncio

    loop = asyncio.get_running_loop()

    async def finish(pending: Awaitable[Any]) -> Any:
        return await pending

    def call(*arguments: object) -> Any:
        assert callback
        if isinstance(result := callback(*arguments), Awaitable):
            return asyncio.run_coroutine_threadsafe(finish(result), loop).result()
        return result

    return callback and call
