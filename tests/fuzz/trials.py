"""Loads and runs changed models, each in a process with little memory and time to spend.

`python -m tests.fuzz.trials TRIAL COUNT SEED FOLDER...` prints each trial that went wrong. A folder
has a `model`, and perhaps a `lora` or an `mmproj`. Each of those is a folder or a GGUF file.
"""

import json
import logging
import os
import random
import resource
import shutil
import signal
import struct
import sys
import tempfile
import traceback
import tracemalloc
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

import tokenmill.checkpoints.adapters
import tokenmill.checkpoints.folder
import tokenmill.devices.cpu.device  # Each trial would otherwise import these anew.
import tokenmill.library.multimodal.tower
from tests.devices.networks import floats
from tests.fuzz import damage
from tokenmill import devices, models
from tokenmill.checkpoints import open_checkpoint
from tokenmill.errors import ModelError, RequestError
from tokenmill.models.config import Config
from tokenmill.models.weights import Weights

REFUSAL_BYTES = 8 << 20
RUN_BYTES = 300 << 20
ADDRESS_BYTES = 6 << 30
CPU_SECONDS = 120
ODD_SIZES = [1, 1, 2, 2, 3, 4, 5, 6, 7, 12, 17, 24, 33, 40, 100]
_STARTS = devices.start, devices.start_encoder
_SOUND = np.sin(np.arange(8000, dtype=np.float32)), 16000


def parts_of(folder):
    return {path.stem: path for path in folder.iterdir()}


def load(folder, **options):
    usual = {"threads": 1, "memory": 1 << 28, "disk_cache": False, "device": "cpu"}
    return tokenmill.load(**parts_of(folder), **usual | options)


def outputs(model):
    """Some numbers from each thing that it can do, until it refuses one."""
    can, text, numbers = model.capabilities, "Hi <s> é🦩", []

    def generate(prompt):
        answer = model.generate(prompt, max_tokens=2, temperature=0, logprobs=1, ignore_eos=True)
        numbers.append(answer.logprobs[0].logprob)

    with suppress(RequestError):
        if "transcription" in can:
            model.transcribe(_SOUND, timestamps=True)
        elif "completion" in can:
            generate([0])
            generate([0, 1] * 35)
            content = [{"type": "text", "text": text}]
            for kind in model.media.kinds:
                medium = Image.new("RGB", (40, 30), "teal") if kind == "image" else _SOUND
                content.append({"type": kind, kind: medium})
            generate([{"role": "user", "content": content}])
        elif "rerank" in can:
            numbers.append(model.rerank(text, [text]).results[0].score)
        else:
            numbers.extend(np.ravel(model.embed([text, "Hi"], truncate=True).vectors))
    return numbers


def loaded_or_refused_cheaply(folder):
    """None if it is refused. Weights and caches are a device's to allocate."""

    def untraced(start):
        return lambda *args, **options: tracemalloc.stop() or start(*args, **options)

    devices.start, devices.start_encoder = map(untraced, _STARTS)
    tracemalloc.start()
    try:
        return load(folder)
    except ModelError as error:
        sizing = "GB of memory" in str(error)  # a device's first step
        assert tracemalloc.is_tracing() or sizing, f"refused only by a device: {error}"
        _, peak = tracemalloc.get_traced_memory()
        assert peak < REFUSAL_BYTES, f"refused only after allocating {peak:,} bytes: {error}"
    finally:
        tracemalloc.stop()


def impossible(folder, draw, say):
    """Each of these is refused."""
    target = _target(folder)
    for path in [*target.glob("config.json"), *target.glob("*.safetensors")] or [target]:
        tree, saved = damage.parts(path)
        for spot, value in damage.impossibilities(tree):
            say(f"{path.name}: {spot} = {value!r}")
            path.write_bytes(saved(damage.changed(tree, spot, value)))
            assert not loaded_or_refused_cheaply(folder)
        path.write_bytes(saved(tree))


def damaged(folder, draw, say):
    """With any one value changed, a model is refused, or runs."""
    _damage(_target(folder), draw, say)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if model := loaded_or_refused_cheaply(folder):
        outputs(model)
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024
    assert grown < RUN_BYTES, f"it took {grown:,} bytes"


def _target(folder):
    parts = parts_of(folder)
    return parts.get("lora") or parts.get("mmproj") or parts["model"]


def _damage(target, draw, say):
    files = [*target.rglob("*.json"), *target.rglob("*.safetensors")] or [target]
    path = draw.choice(sorted([*files, *[*target.glob("config.json")] * 6]))
    tree, saved = damage.parts(path)
    spots = [*damage.spots(tree), *(_keys_read(target) if path == target / "config.json" else ())]
    tensors = draw.random() < 0.3
    spots = [spot for spot in spots if (spot[0] == "tensors") == tensors] or spots
    while True:
        spot = draw.choice(spots)
        value = draw.choice(damage.replacements(damage.value_at(tree, spot)))
        with suppress(TypeError, ValueError, struct.error):
            path.write_bytes(saved(damage.changed(tree, spot, value)))
            return say(f"{path.name}: {spot} = {value!r:.60}")


def _keys_read(model):
    """Those that the config leaves out are among them."""
    keys, get, contains = set(), Config.get, Config.__contains__
    Config.get = lambda self, key, default=None: keys.add((key,)) or get(self, key, default)
    Config.__contains__ = lambda self, key: keys.add((key,)) or contains(self, key)
    models.assemble(open_checkpoint(model))
    return sorted(keys)


def resized(folder, draw, say):
    """With odd sizes on which config and tensors agree, the kernels give what NumPy gives."""
    take = Weights.take

    def take_any_shape(self, name, *shape, **options):
        if name in self and self.tensors[name].shape != shape:
            values = np.random.default_rng(zlib.crc32(name.encode())).normal(0, 0.1, shape)
            self.tensors[name] = floats(values)
        return take(self, name, *shape, **options)

    Weights.take = take_any_shape
    original = json.loads((path := folder / "model" / "config.json").read_text())
    sizes = [s for s in damage.spots(original) if type(damage.value_at(original, s)) is int]
    sizes = [spot for spot in sizes if "token" not in str(spot[-1])]
    for section in {spot[:-1] for spot in sizes if spot[-1] in ("hidden_size", "d_model")}:
        sizes += [(*section, key) for key in ("head_dim", "global_head_dim", "num_key_value_heads")]
    sizes.sort(key=str)
    while True:
        config, changes = original, {spot: draw.choice(ODD_SIZES) for spot in draw.sample(sizes, 3)}
        for spot, size in changes.items():
            config = damage.changed(config, spot, size)
        path.write_text(json.dumps(config))
        with suppress(ModelError):
            expected = outputs(load(folder, weights="f32", device="reference"))
            break
    say(f"{changes} in {(weights := draw.choice(['f32', 'f32', 'q8', 'q4']))}")
    found = outputs(load(folder, weights=weights))
    np.testing.assert_allclose(
        found, expected, atol=2e-3 if weights == "f32" else 100, equal_nan=False
    )


def fault_of(trial, folder, draw):
    """What went wrong, if anything did. Generated code checks no bounds, so it may be a signal."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+", 1) as log:

        def say(what):
            log.truncate(log.seek(0))
            print(what, file=log)

        if not (child := os.fork()):
            try:
                resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_BYTES, ADDRESS_BYTES))
                resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS + 1))
                copy = shutil.copytree(folder, Path(scratch, "copy"))
                trial(copy, draw, say)
                os._exit(0)
            except BaseException:  # A panic of Rust's is no Exception.
                traceback.print_exc(-3, log)
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        log.seek(0)
        return status and log.read() + (signal.strsignal(-status) if status < 0 else "")


def main(trial, count, seed, *folders):
    logging.disable()
    for number in range(int(count)):
        for folder in map(Path, folders):
            name = f"{folder.name}, seed {seed}, trial {number}"
            if fault := fault_of(globals()[trial], folder, random.Random(name)):
                print(f"== {name}: {fault}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
