"""The flags of `tokenmill serve`. `cluster` and the presets of `--models-preset` take them too."""

import re
from argparse import ArgumentTypeError
from pathlib import Path
from typing import Any

from tokenmill.cli.flags import Parser, Values, integer
from tokenmill.cli.loading import MODEL_HELP, add_context_flags, add_model_flags


def add_serve_flags(parser: Parser) -> None:
    count: dict[str, Any] = {"metavar": "N"}
    parser.add_argument(
        "models", metavar="MODEL", nargs="*", help=f"{MODEL_HELP} Default: all downloaded models."
    )
    parser.flag(
        "--host",
        "The address to listen on, or a Unix socket's PATH.sock. Default: 127.0.0.1.",
        default="127.0.0.1",
    )
    parser.flag(
        "--port", "The port (0: any free one). Default: 8080.", type=integer(0, 65535), default=8080
    )
    keys: dict[str, Any] = {"type": _keys, "action": "extend", "default": [], "metavar": "KEY"}
    parser.flag(
        "--api-key", "A key that clients must send, or several separated by commas.", **keys
    )
    parser.flag(
        "--operator-key", "A key that may also change the server and read its metrics.", **keys
    )
    parser.flag(
        "--allow-origin",
        "The origin of a web page that may call the server, or * for all. Repeatable.",
        type=_origins,
        action="extend",
        default=[],
        dest="allow_origins",
        metavar="URL",
    )
    parser.switch(
        "--allow-request-templates",
        "Let a request bring a chat_template. Any client could stall the server with one.",
    )
    parser.switch("--allow-pull", "Let an operator download models, with Ollama's /api/pull.")
    parser.switch("--allow-delete", "Let an operator remove models, with Ollama's /api/delete.")
    parser.flag(
        "--max-requests", "The most open requests. Default: 1024.", type=integer(1), **count
    )
    parser.flag(
        "--response-store",
        "The MiB that each key may keep for previous_response_id (0: none). Default: 64.",
        type=integer(0),
        metavar="MIB",
    )
    parser.flag(
        "--drain-seconds",
        "How long requests may go on after SIGTERM. Default: 25.",
        type=integer(0),
        **count,
    )
    parser.flag("--models-dir", "Serve the models in this folder, on demand.", metavar="PATH")
    parser.flag(
        "--models-max",
        "The most models in memory (0: no limit). Default: 4.",
        type=integer(0),
        default=4,
        **count,
    )
    parser.flag(
        "--slot-save-path", "The folder in which /slots saves files.", type=_folder, metavar="PATH"
    )
    parser.flag(
        "--log-format",
        "Lines of text, or a JSON object on each line. Default: text.",
        choices=("text", "json"),
        default="text",
    )
    add_model_flags(parser)
    add_context_flags(parser)

    def take_llama_flags(words: list[str]) -> tuple[list[str], Values, Values]:
        from tokenmill.cli import llama

        return llama.take(parser, words)

    parser.take_foreign_flags = take_llama_flags
    parser.epilog = f"{parser.epilog or ''} llama-server's flags and variables work too."


def _keys(text: str) -> list[str]:
    keys = [key.strip() for key in text.split(",")]
    # An empty key is likely an unset shell variable, and must not leave the server open.
    if not all(key and key.isascii() and key.isprintable() for key in keys):
        raise ArgumentTypeError("a key must be printable ASCII, and not empty")
    return keys


def _origins(text: str) -> list[str]:
    origins = [origin.strip() for origin in text.split(",")]
    for origin in origins:
        if not re.fullmatch(r"\*|null|localhost|[\w+.-]+://[^/\s*]+/?", origin):
            raise ArgumentTypeError(f"{origin!r} is not an origin such as https://chat.example.com")
    return origins


def _folder(text: str) -> Path:
    if not (path := Path(text).expanduser()).is_dir():
        raise ArgumentTypeError(f"{text} is not a folder")
    return path.resolve()
