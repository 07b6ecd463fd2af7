"""`tokenmill serve`: the HTTP server."""

import gc
import logging
from argparse import ArgumentTypeError, Namespace
from contextlib import ExitStack

from tokenmill.cli.flags import Parser, integer
from tokenmill.cli.loading import MODEL_HELP, add_model_flags, load_model

SUMMARY = "Serve models over OpenAI's and Anthropic's HTTP APIs."


def add_arguments(parser: Parser) -> None:
    parser.add_argument("models", metavar="MODEL", nargs="+", help=MODEL_HELP)
    parser.flag("--host", "the address to listen on (default: 127.0.0.1)", default="127.0.0.1")
    parser.flag("--port", "default: 8080; 0 takes a free one", type=integer(0, 65535), default=8080)
    parser.flag(
        "--api-key",
        "a key that clients must send, or several with commas between",
        type=_keys,
        default=(),
        metavar="KEY",
    )
    parser.switch(
        "--allow-request-templates",
        "let a request bring a chat_template, with which any client can stall the server",
    )
    add_model_flags(parser)


def execute(args: Namespace) -> None:
    from tokenmill.server import bind, serve

    logging.getLogger("tokenmill").setLevel(logging.INFO)
    with bind(args.host, args.port) as sock, ExitStack() as stack:
        models = [stack.enter_context(load_model(name, args)) for name in args.models]
        # A full collection of all that loading built would stall every stream.
        gc.collect()
        gc.freeze()
        serve(models, sock, args.api_key, allow_request_templates=args.allow_request_templates)


def _keys(text: str) -> list[str]:
    keys = [key.strip() for key in text.split(",")]
    # An empty key is likely an unset shell variable, and must not leave the server open.
    if not all(key and key.isascii() and key.isprintable() for key in keys):
        raise ArgumentTypeError("a key must be printable ASCII, and not empty")
    return keys
