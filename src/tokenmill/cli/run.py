"""`tokenmill run`: one answer, or a chat in the terminal.

The kind of model decides whether it chats, embeds, reranks or transcribes.
"""

import io
import json
import os
import sys
from argparse import Namespace
from collections.abc import Collection
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from tokenmill.cli import run_flags as flags
from tokenmill.cli import standard_input
from tokenmill.cli.chat import last, talk
from tokenmill.cli.chat.files import has_content, resumed_file
from tokenmill.cli.chat.session import ChatSession
from tokenmill.cli.flags import Parser
from tokenmill.cli.loading import (
    MODEL_HELP,
    add_context_flags,
    add_model_flags,
    import_library,
    is_remote,
    load_model,
    load_options,
    request_defaults,
)
from tokenmill.cli.terminal import AnswerPrinter, print_note, print_text
from tokenmill.errors import ContextLengthError, RequestError, SavedFileError

if TYPE_CHECKING:
    from tokenmill.cli.chat.backend import ChatModel
    from tokenmill.library import Chat, Model

SUMMARY = "Answer one prompt, or chat in the terminal."


def add_arguments(parser: Parser) -> None:
    parser.keeps_command_line = True  # A word's place tells a MODEL from --continue's PROMPT.
    parser.add_argument(
        "model", metavar="MODEL", nargs="?", help=f"{MODEL_HELP} --continue needs none."
    )
    parser.add_argument(
        "prompt",
        metavar="PROMPT",
        nargs="?",
        help="It follows any text that is piped in. With neither, a chat opens.",
    )
    flags.add_run_flags(parser)
    parser.switch(
        "--use-server",
        "Use a server that you are running, if it gives the same answers. Default: on.",
        default=True,
    )
    add_context_flags(parser)
    add_model_flags(parser)


def execute(args: Namespace) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    if args.raw:
        for_chats = ["system", "resume", "continue", "chat_template", "chat_template_file"]
        for name, value in flags.given(args, [*flags.CHAT, *for_chats]).items():
            if value is not False:
                raise RequestError(f"{flags.spell(name)} is for a chat, which --raw leaves out")
    format = args.format or ("raw" if any(flags.given(args, flags.FORMAT).values()) else "template")
    if format != "template":
        for name in flags.given(args, ["chat_template", "chat_template_file"]):
            raise RequestError(f"{flags.spell(name)} does not apply to the format {format}")
    _check_save(args)
    # The template's file is read only once, since it may be a pipe.
    args.chat_template, args.chat_template_file = load_options(args)["chat_template"], None
    args.last_chat = last.take_up(args) if getattr(args, "continue") else None
    if args.model is None:
        raise RequestError("give a MODEL, or --continue the last chat (see `tokenmill run --help`)")
    resumes = bool(args.last_chat or resumed_file(args))
    if args.negative_prompt is not None and args.cfg_scale is None and not resumes:
        raise RequestError("--negative-prompt does nothing without a --cfg-scale above 1")
    piped = standard_input.take(args)
    if args.raw:
        _required(piped or args.prompt, "a prompt to continue with --raw")
    if not (piped or args.prompt or args.image or args.audio or resumes or _opens_chat(args)):
        raise RequestError("the prompt is empty: give one as the PROMPT or on standard input")
    import_library(with_hub=is_remote(args.model))
    text = piped + (args.prompt or "") if args.raw else _joined(piped, args.prompt or "")
    if remote := _in_server(args.model, args):
        # A prompt that is too long there may fit a model that has the memory to itself.
        with suppress(ContextLengthError):
            return _chat(remote, None if _opens_chat(args) else text, args)
    with load_model(args.model, args) as model:
        try:
            _run_model(model, piped, text, args)
        except ContextLengthError as error:
            larger = ", or raise --ctx-size" * (model.ctx_size < model.info.trained_context)
            raise RequestError(f"{error}. Shorten it{larger}") from None


def _in_server(name: str, args: Namespace) -> "ChatModel | None":
    from tokenmill.cli.control.remote_chat import find_model

    return find_model(name, args)


def _open_model(name: str, args: Namespace) -> "ChatModel":
    return _in_server(name, args) or load_model(name, args)


def _run_model(model: "Model", piped: str, text: str, args: Namespace) -> None:
    prompt: str = args.prompt or ""
    if "transcription" in model.capabilities:
        _transcribe(model, text, args)
    elif args.document or "rerank" in model.capabilities:
        lines = piped.split("\n") if prompt else []
        documents = [*args.document, *filter(str.strip, lines)]
        _rerank(model, _required(prompt or piped, "a query"), documents, args)
    elif args.embed or "completion" not in model.capabilities:
        _embed(model, _required(text, "a text to embed"), args)
    elif model.networks.encoder:  # T5 is trained with its task first: "summarize: ...".
        _generate_text(model, _required(_joined(prompt, piped), "a text to read"), args)
    else:
        _chat(model, None if _opens_chat(args) else text, args)


def _joined(first: str, second: str) -> str:
    if first.strip() and second.strip():
        return flags.without_last_newlines(first) + "\n\n" + second
    return first if first.strip() else second or first


def _opens_chat(args: Namespace) -> bool:
    return args.prompt is None and standard_input.is_terminal()


def _check_save(args: Namespace) -> None:
    if not args.save:
        return
    if args.prompt_cache and os.path.realpath(args.save) == os.path.realpath(args.prompt_cache):
        raise SavedFileError("--save and --prompt-cache each need a file of their own")
    other_chat = args.raw or getattr(args, "continue")
    if has_content(args.save) and (other_chat or not args.save.samefile(args.resume or args.save)):
        raise SavedFileError(
            f"--save: {args.save} exists, and this would write over it: "
            "name another file, or delete it first"
        )


def _required(text: str | None, what: str) -> str:
    if not text:
        raise RequestError(f"give {what}, as the PROMPT or on standard input")
    return text


def _refuse_other_flags(args: Namespace, job: str, *groups: Collection[str]) -> None:
    """Refuse any flag that was given but is in none of the `groups` that apply to this job."""
    for name, value in flags.given(args, flags.ALL).items():
        if value is not False and not any(name in group for group in groups):
            raise RequestError(f"{flags.spell(name)} does not apply to {job}")
    if flags.ANSWER not in groups and (context := request_defaults(args)):
        raise RequestError(f"{min(context)} does not apply to {job}")


def _chat(model: "ChatModel", text: str | None, args: Namespace) -> None:
    _refuse_other_flags(args, "a chat model", flags.ANSWER, flags.CHAT, flags.CONVERSATION)
    with closing(ChatSession(model, text, args, _open_model)) as session:
        if args.prompt_cache:
            _load_prompt_cache(cast("Model", model), args.prompt_cache)
        talk(session, text, args)
        if args.prompt_cache:  # `/model` may have loaded another.
            loaded, chat = cast("Model", session.model), cast("Chat", session.chat)
            _save_prompt_cache(loaded, chat, args.prompt_cache)


def _load_prompt_cache(model: "Model", path: Path) -> None:
    from tokenmill.library import prefixes, saved

    if not path.exists():
        return
    if not saved.is_expendable(path):
        raise SavedFileError(f"--prompt-cache: {path} is no prompt cache, so name another file")
    try:
        if not prefixes.restore(model, path).cached:
            print_note(f"{path.name} is damaged or another model's, so the prompt is read anew.")
    except SavedFileError as error:
        print_note(f"{error}, so the prompt is read anew.")


def _save_prompt_cache(model: "Model", chat: "Chat", path: Path) -> None:
    from tokenmill.library import prefixes, saved

    if chat.prefix.tokens and (not path.exists() or saved.is_expendable(path)):
        prefixes.save(model, chat.prefix, path)


def _generate_text(model: "Model", text: str, args: Namespace) -> None:
    _refuse_other_flags(args, "an encoder-decoder model", flags.ANSWER, ["raw", "parse_special"])
    options: Any = flags.given(args, [*flags.ANSWER, "parse_special"])
    with AnswerPrinter(markdown=False) as printer, model.stream(text, **options) as stream:
        for delta in stream:
            printer.show(delta.reasoning, delta.text)


def _embed(model: "Model", text: str, args: Namespace) -> None:
    _refuse_other_flags(args, "an embedding", ["embed", "parse_special"])
    vectors = model.embed(text, parse_special=bool(args.parse_special)).vectors
    for vector in vectors:  # Going through str drops the digits that float32 does not have.
        print_text(f"{json.dumps([float(str(value)) for value in vector])}\n")


def _rerank(model: "Model", query: str, documents: list[str], args: Namespace) -> None:
    _refuse_other_flags(args, "reranking", ["document"])
    if not documents:
        raise RequestError(
            f"{model.name} ranks texts for a query: give each with --document, or as a piped line"
        )
    for result in model.rerank(query, documents).results:
        print_text(f"{result.score:.4f}\t{' '.join(documents[result.index].split())}\n")


def _transcribe(model: "Model", prompt: str, args: Namespace) -> None:
    _refuse_other_flags(args, "a transcription", flags.SPEECH, ["audio", "temperature", "seed"])
    if not args.audio:
        raise RequestError(f"{model.name} transcribes speech: give it a file with --audio")
    # Whisper gives half of its context to the prompt, and the library would keep only the end.
    most = model.ctx_size // 2 - 1
    if len(model.tokenize(f" {prompt.strip()}", add_special=False, parse_special=False)) > most:
        raise RequestError(f"the prompt is too long: a transcription takes {most} tokens of one")
    options: Any = flags.given(args, ["language", "temperature", "seed"])
    for recording in args.audio:
        transcript = model.transcribe(
            recording,
            task="translate" if args.translate else "transcribe",
            prompt=prompt or None,
            timestamps=bool(args.subtitles) or None,
            **options,
        )
        formats = {"srt": transcript.srt, "vtt": transcript.vtt}
        print_text(formats[args.subtitles]() if args.subtitles else f"{transcript.text.strip()}\n")
