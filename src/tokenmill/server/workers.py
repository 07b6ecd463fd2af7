"""Threads for the work that would hold up the event loop, and with it every client."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")

# asyncio's own pool has six threads on two cores, which a few slow schemas would fill. A thread
# starts only when all the others are busy.
_POOL = ThreadPoolExecutor(256, "tokenmill-http")


async def off_loop(work: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
    return await asyncio.get_running_loop().run_in_executor(_POOL, work, *arguments)
