"""`tokenmill serve`: the HTTP server."""

import logging
import os
import re
import sys
from argparse import Namespace
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from tokenmill import budget
from tokenmill.cli.loading import import_library
from tokenmill.cli.serve_flags import add_serve_flags
from tokenmill.errors import TokenmillError

if TYPE_CHECKING:
    from tokenmill.server import ApiKeys

SUMMARY = "Serve models over OpenAI's, Anthropic's, llama.cpp's and Ollama's HTTP APIs."

add_arguments = add_serve_flags


def execute(args: Namespace) -> None:
    prepare(args)
    from tokenmill.cli.control.service import listening
    from tokenmill.cli.served_models import make_catalog
    from tokenmill.server import ServerSettings, bind, serve
    from tokenmill.server.transport.listener import address_of, url_of

    keys, settings, catalog = keys_of(args), settings_of(args), None
    try:
        with bind(args.host, args.port) as sock:
            catalog = make_catalog(args)
            with listening(catalog, url_of(*address_of(sock), ServerSettings(**settings))):
                serve(catalog, sock, keys, **settings)
    except KeyboardInterrupt:
        if catalog and catalog.is_loading:
            _exit_now(130)
        raise
    if catalog.is_loading:
        _exit_now(0)


def _exit_now(code: int) -> None:
    """Python would wait for a download or a packing to end. The files of both survive a kill."""
    from rich.console import Console

    Console(stderr=True).show_cursor()  # A progress bar has hidden it.
    logging.shutdown()
    os._exit(code)


def prepare(args: Namespace) -> None:
    """Set up what applies to the whole process: logging, the heap and the memory budget."""
    budget.share_one_heap()
    import_library()
    _set_up_log(args)
    if args.memory:  # Otherwise the budget follows the machine's memory.
        budget.shared.set_limit(budget.limit_for(args.memory))


def _set_up_log(args: Namespace) -> None:
    from logging.handlers import WatchedFileHandler

    from tokenmill.server.logs import FORMATTERS

    given, ours = vars(args), logging.getLogger("tokenmill")
    ours.setLevel("ERROR" if given.get("quiet") else "DEBUG" if given.get("verbose") else "INFO")
    handlers = [each for each in logging.root.handlers if getattr(each, "stream", 0) is sys.stderr]
    if path := given.get("log_file"):
        try:
            handlers.append(WatchedFileHandler(path, encoding="utf-8"))  # It follows a rotation.
        except OSError as error:
            raise TokenmillError(f"--log-file: cannot write {path}: {error.strerror}") from None
        logging.root.addHandler(handlers[-1])
    for handler in handlers:
        handler.setFormatter(FORMATTERS[args.log_format]())


def keys_of(args: Namespace) -> "ApiKeys":
    from tokenmill.server import ApiKeys

    return ApiKeys(args.api_key, operators=args.operator_key, files=getattr(args, "key_files", ()))


def settings_of(args: Namespace) -> dict[str, Any]:
    from tokenmill.server import ServerSettings
    from tokenmill.server.transport.listener import check_certificate

    given = {field.name: getattr(args, field.name, None) for field in fields(ServerSettings)}
    if prefix := given["api_prefix"]:
        if not re.fullmatch(r"(/[\w.~-]+)*/?", prefix, re.ASCII):
            raise TokenmillError(f"--api-prefix: {prefix!r} is not a path such as /llm")
        given["api_prefix"] = prefix.rstrip("/")
    if given["private_key"] and not given["certificate"]:
        raise TokenmillError("--ssl-key-file needs --ssl-cert-file")
    check_certificate(given["certificate"], given["private_key"])  # before a slow load
    return {name: value for name, value in given.items() if value is not None}
