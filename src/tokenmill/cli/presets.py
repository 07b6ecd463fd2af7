"""Reads the INI file of `--models-preset`, in which each section has the flags of one model."""

import configparser
import logging
import re
from argparse import Namespace
from typing import NamedTuple

from tokenmill.cli import llama
from tokenmill.cli.flags import Parser, Values, boolean, file_text, naming
from tokenmill.cli.loading import OPTION, add_model_flags
from tokenmill.cli.serve_flags import add_serve_flags
from tokenmill.errors import TokenmillError
from tokenmill.server import ServerSettings

log = logging.getLogger(__name__)

MODEL_SETTINGS = ("prefill_assistant", "spm_infill", "embd_normalize", "batch_size")
"""The fields of `ServerSettings` that may differ from model to model."""
_LLAMA_MODEL_VALUES = {
    *("model", "hf_repo", "hf_file", "hf_token", "offline", "aliases", "apply_lora", "parallel"),
    *llama.COMBINED,
    *MODEL_SETTINGS,
}
_IGNORED_SERVER_VALUES = {
    *("host", "port", "memory", "models_dir", "models_max", "models_preset", "autoload"),
    *("idle_seconds", "quiet", "verbose", "log_file", "page", "props", "slot_save_path"),
    *("max_requests", "drain_seconds", "log_format"),
}
"""Server-wide values that a preset may hold, with a warning. They affect no answer or access."""


class Preset(NamedTuple):
    values: Values
    preload: bool | None = None


def read_presets(path: str, server: Namespace) -> dict[str, Preset]:
    """The presets by section name. `server` has the values of the command line and of variables."""
    add_serve_flags(parser := Parser())
    return {
        name: _preset(parser, section, f"{path} [{name}]", server)
        for name, section in _read_sections(path).items()
    }


def _read_sections(path: str) -> dict[str, dict[str, str]]:
    ini = configparser.ConfigParser(interpolation=None, delimiters=["="], default_section="")
    ini.optionxform = str  # type: ignore[assignment,method-assign]  # -c is not -C
    with naming("--models-preset"):
        lines = [line.strip() for line in file_text(path).split("\n")]
    lines = ["" if re.match(r"version\s*=", line, re.I) else _uncommented(line) for line in lines]
    try:
        ini.read_file(lines, path)
    except configparser.Error as error:
        raise TokenmillError(f"--models-preset: {' '.join(error.message.split())}") from None
    sections: dict[str, dict[str, str]] = {}
    for name in ini.sections():
        if name.strip().casefold() in map(str.casefold, sections):
            raise TokenmillError(f"--models-preset: {path} has the section [{name.strip()}] twice")
        sections[name.strip()] = dict(ini[name])
    return sections


def _uncommented(line: str) -> str:
    """A comment opens with ; or # after a space. Within quotes, these are text."""
    quoted = r"""(?<!\w)(?:"(?:\\.|[^"\\])*"|'[^']*')"""
    comment = next((m for m in re.finditer(rf"{quoted}|(\s[;#])", line) if m[1]), None)
    return line[: comment.start()] if comment else line


def _preset(parser: Parser, section: dict[str, str], where: str, server: Namespace) -> Preset:
    values: Values = {}
    preload, of_models = None, _model_values()
    for key, written in section.items():
        quoted = re.fullmatch(r"""(["'])(.*)\1""", written)
        text, plain = quoted[2] if quoted else written, key.lower().replace("_", "-")
        if plain == "load-on-startup":
            with naming(f"{where}: {key}"):
                preload = boolean(text)
            continue
        if plain in ("stop-timeout", "dedup-cache-models"):
            log.warning("%s: %s has no effect here: models share one process.", where, key)
            continue
        read = llama.read_preset_key(parser, key, text, where)
        for name, value in read.items():
            if name in of_models or name.startswith(OPTION):
                llama.add_values(values, {name: value})
            elif value == getattr(server, name, getattr(ServerSettings, name, None)):
                continue
            elif name in _IGNORED_SERVER_VALUES:
                # A key such as gpt-oss-20b-default sets a port beside its model and its sampling.
                ignored = key if len(read) == 1 else f"the {name} of {key}"
                log.warning(
                    "%s: %s has no effect here: it is for the whole server.", where, ignored
                )
            else:
                raise TokenmillError(
                    f"{where}: {key} is for the whole server: give it on the command line"
                )
    return Preset(values, preload)


def _model_values() -> set[str]:
    """The names of the values that may differ from model to model."""
    add_model_flags(parser := Parser())
    ours = {flag.dest for flag in parser.flags.values()}
    return (ours - _IGNORED_SERVER_VALUES) | _LLAMA_MODEL_VALUES
