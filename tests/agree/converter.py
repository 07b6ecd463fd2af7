"""Runs llama.cpp's own converters, unchanged."""

import contextlib
import io
import logging
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path


def model(tree: Path, folder: Path, out: Path, *flags: str) -> Path:
    """Convert a folder that transformers wrote. With the flag --mmproj, its tower."""
    return _convert(tree / "convert_hf_to_gguf.py", folder, out, *flags)


def adapter(tree: Path, folder: Path, out: Path, base: Path) -> Path:
    """Convert a folder that PEFT wrote for the model in `base`."""
    return _convert(tree / "convert_lora_to_gguf.py", folder, out, "--base", str(base))


def _convert(script: Path, folder: Path, out: Path, *flags: str) -> Path:
    arguments = [str(folder), "--outfile", str(out), "--outtype", "f32", *flags]
    _worker().submit(_run, script, arguments).result()
    return out


@cache
def _worker() -> ProcessPoolExecutor:
    """The scripts bring their own `gguf` package, so they run in one process apart."""
    return ProcessPoolExecutor(1, get_context("spawn"))


def _run(script: Path, arguments: list[str]) -> None:
    sys.argv, sys.dont_write_bytecode = [str(script), *arguments], True
    sys.path.insert(0, str(script.parent))
    logging.basicConfig(level=logging.ERROR)
    with contextlib.redirect_stderr(io.StringIO()):  # progress bars
        runpy.run_path(str(script), run_name="__main__")
    if {"--mtp", "--no-mtp"} & {*arguments}:  # These flags stay set on the converter's classes.
        for name in [name for name in sys.modules if name.partition(".")[0] == "conversion"]:
            del sys.modules[name]
