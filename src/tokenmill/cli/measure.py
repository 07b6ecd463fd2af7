"""What `tokenmill bench` measures: real requests, and the least time that their work could take."""

import asyncio
import json
import random
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from tokenmill.cli.simulate import Recording, python_seconds
from tokenmill.devices.cpu import limits
from tokenmill.devices.cpu.device import CpuDevice
from tokenmill.devices.cpu.kernels.pages import INTEGER_CACHES
from tokenmill.devices.cpu.simulation import Machine
from tokenmill.errors import TokenmillError
from tokenmill.library import Model, Options
from tokenmill.runtime.decoder import DecoderRunner
from tokenmill.runtime.work import ATTENTION, Work
from tokenmill.server import Server, bind

if TYPE_CHECKING:
    from tokenmill.devices.cuda.device import CudaDevice

_SAMPLING = Options(temperature=0.8, top_k=40, top_p=0.95, ignore_eos=True)


class BenchTiming(NamedTuple):
    seconds: float
    kernel_seconds: float
    steps: int


class DeviceLimits(NamedTuple):
    """What a device can do in a second."""

    bandwidth: Callable[[], float]
    """Measures it anew."""
    peaks: dict[str, float]
    """Multiply-adds, in each format that the model uses, and in attention."""
    shown: dict[str, Any]
    """The figures for the report."""


def _cpu_limits(device: CpuDevice, formats: set[str]) -> DeviceLimits:
    isa, threads = device.launcher.isa, device.launcher.threads
    runs_as = {ATTENTION: "I16" if device.cache_type in INTEGER_CACHES else "F32"}
    peaks = {f: limits.products(isa, threads, runs_as.get(f, f)) for f in {"Q4_0", "F32", *formats}}
    shown = {"int8_gmac_s": peaks["Q4_0"] / 1e9, "f32_gmac_s": peaks["F32"] / 1e9}
    named = {"isa": isa.name, "threads": threads}
    return DeviceLimits(partial(limits.bandwidth, isa, threads), peaks, named | shown)


def _gpu_limits(device: "CudaDevice", formats: set[str]) -> DeviceLimits:
    """A GPU multiplies in float16, in attention too, unless the whole model is float32."""
    from tokenmill.devices.cuda import limits

    exact = formats - {ATTENTION} == {"F32"}
    peak = limits.products(device.card, exact)
    shown = {f"{'f32' if exact else 'f16'}_gmac_s": peak / 1e9}
    bandwidth = partial(limits.bandwidth, device.card)
    return DeviceLimits(bandwidth, dict.fromkeys(formats, peak), shown)


class Bench:
    def __init__(self, model: Model, prompt: int, decode: int, depth: int) -> None:
        if model.runner is None or model.runner.cross_context or not model.networks.generates:
            raise TokenmillError(f"bench measures decoders, and {model.name} is none")
        if model.device == "reference":
            raise TokenmillError("bench does not measure the reference device")
        if len(model.engines) > 1:
            raise TokenmillError("bench measures one replica on one device: leave --replicas out")
        if (needed := max(prompt + 1, depth + decode)) > model.ctx_size:
            raise TokenmillError(
                f"this needs a context of {needed} tokens, and the model has {model.ctx_size}: "
                "lower --prompt-tokens, --decode-tokens or --depth"
            )
        self._model, self._runner = model, cast(DecoderRunner, model.runner)
        self._prompt_tokens, self._decode_tokens = prompt, decode
        self._context = self._random_tokens(depth - 1)

    def report(self, rounds: int, profile: bool, machines: Sequence[Machine]) -> dict[str, Any]:
        """To simulate any `machines`, the model must not have served a request yet."""
        device, work = self._runner.device, Work(self._runner)
        products = work.products(self._prompt_tokens)
        limited = None
        if isinstance(device, CpuDevice):
            limited = _cpu_limits(device, set(products))
        elif profile or machines:
            raise TokenmillError("--profile and --simulate time the ops of the cpu device only")
        elif self._model.device.startswith("cuda") and not device.options.placement.layers:
            limited = _gpu_limits(cast("CudaDevice", device), set(products))
        # Nothing measures the limits of a Vulkan device, and a split model has no single ones.
        measure_bandwidth, peaks, shown = limited or DeviceLimits(lambda: 1.0, {}, {})

        depth = len(self._context) + self._decode_tokens // 2
        recordings = [
            Recording(self._runner, machine, self._prompt_tokens, depth, rounds)
            for machine in machines
        ]
        self._time_prefill(), self._time_decode()  # Warm up: this pages the weights in.
        prefill = median(self._time_prefill().seconds for _ in range(rounds))
        # Other programs share the memory, so each round is held against a reading of its own.
        pairs = [(measure_bandwidth(), self._time_decode()) for _ in range(rounds)]
        bandwidth, decode = sorted(pairs, key=lambda pair: pair[0] * pair[1].seconds)[rounds // 2]
        bytes_read = work.bytes(depth) * decode.steps
        report: dict[str, Any] = {
            "version": 1,
            "model": self._model.name,
            "summary": self._runner.summary,
            "prefill": {
                "tokens_per_second": self._prompt_tokens / prefill,
                "gmac_s": products.total() / prefill / 1e9,
            },
            "decode": {
                "tokens_per_second": self._decode_tokens / decode.seconds,
                "gb_s": bytes_read / decode.seconds / 1e9,
            },
        }
        if limited:
            least = sum(count / peaks[format] for format, count in products.items())
            report["machine"] = shown | {"bandwidth_gb_s": bandwidth / 1e9}
            report["prefill"]["of_limit"] = least / prefill
            report["decode"]["of_limit"] = bytes_read / decode.seconds / bandwidth
        if profile:
            report["profile"] = {
                "prefill": self._profile(self._time_prefill, self._prompt_tokens),
                "decode": self._profile(self._time_decode, self._decode_tokens),
            }
        if recordings:
            python = (
                sum(python_seconds(self._runner, self._time_prefill)),
                median(python_seconds(self._runner, self._time_decode)),
            )
            report["simulations"] = [recording.report(*python) for recording in recordings]
        return report | {"python": asyncio.run(self._python_share())}

    def _random_tokens(self, length: int) -> list[int]:
        """Random, so that the prefix cache cannot shorten the work."""
        return random.choices(range(self._runner.vocab_size), k=length)

    def _timed(self, work: Callable[..., object], *arguments: Any, **options: Any) -> BenchTiming:
        def now() -> BenchTiming:
            steps = self._model.engine.stats().steps
            return BenchTiming(time.perf_counter(), self._runner.graphs[0].kernel_seconds, steps)

        start = now()
        work(*arguments, **options)
        end = now()
        return BenchTiming(end[0] - start[0], end[1] - start[1], end[2] - start[2])

    def _time_prefill(self) -> BenchTiming:
        return self._timed(
            self._model.generate, self._random_tokens(self._prompt_tokens), max_tokens=1
        )

    def _time_decode(self) -> BenchTiming:
        prompt = self._context + self._random_tokens(1)
        return self._timed(
            self._model.generate, prompt, max_tokens=self._decode_tokens, **_SAMPLING
        )

    def _profile(self, work: Callable[[], BenchTiming], tokens: int) -> dict[str, float]:
        """Microseconds per token for each kind of op, the slowest first."""
        launcher = cast(CpuDevice, self._runner.device).launcher
        ticks: Counter[str] = Counter()
        with launcher.instrumented(lambda program: ticks.update(program.profile(launcher.threads))):
            timing = work()
        scale = 1e6 * timing.kernel_seconds / max(ticks.total(), 1) / tokens
        return {op: count * scale for op, count in ticks.most_common()}

    async def _python_share(self) -> dict[str, float]:
        """The time outside the kernels, which includes waiting for the server's thread."""

        def stream(tokens: int) -> None:
            body = {
                "prompt": self._context + self._random_tokens(1),
                "max_tokens": tokens,
                "stream": True,
            }
            text = json.dumps(body | _SAMPLING)
            head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close"
            with socket.create_connection(sock.getsockname()) as client:
                client.sendall(f"{head}\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())
                # A client that woke for each token would take the GIL from what it measures.
                reply = b"".join(iter(lambda: client.recv(2**20, socket.MSG_WAITALL), b""))
            if b"[DONE]" not in reply:
                raise TokenmillError(f"the server failed: {reply[-300:]!r}")

        with bind("127.0.0.1", 0) as sock:
            sock.listen()
            server = Server([self._model])
            serving = asyncio.create_task(server.serve([sock]))
            await asyncio.to_thread(stream, 2)
            started = time.thread_time()
            timing = await asyncio.to_thread(self._timed, stream, self._decode_tokens)
            http, python = time.thread_time() - started, timing.seconds - timing.kernel_seconds
            server.stop()
            await serving
        figures = {"share": python / timing.seconds, "step_us": 1e6 * python / timing.steps}
        if sys.platform != "win32":  # There a thread's clock ticks only every 16 ms.
            figures["http_us"] = 1e6 * http / timing.steps
        return figures
