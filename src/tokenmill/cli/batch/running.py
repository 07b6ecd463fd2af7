"""Runs a batch: the server's own application answers each line that has no answer yet."""

import asyncio
import time
from argparse import Namespace
from contextlib import ExitStack
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryFile

from tokenmill import budget
from tokenmill.cli.batch.input_file import InputFile, Line, digest_of
from tokenmill.cli.batch.output_file import OutputFile, Run
from tokenmill.cli.loading import OPTION, load_model
from tokenmill.cli.terminal import long_progress, print_note
from tokenmill.errors import EngineError, TokenmillError
from tokenmill.library import Model
from tokenmill.server import create_app
from tokenmill.server.in_process import HttpReply, post_all

_SHOWN_ERRORS = 10


def run_batch(args: Namespace) -> None:
    source, target = Path(args.input).expanduser(), Path(args.output).expanduser()
    if args.memory:
        budget.shared.set_limit(budget.limit_for(args.memory))
    with ExitStack() as stack:
        try:
            with source.open("rb") as file:
                requests = InputFile(file, stack.enter_context(TemporaryFile()), args.seed)
            results = stack.enter_context(OutputFile(target, requests))
            # Some chat templates show the date, which must not change when a batch is resumed.
            started = results.earlier_run.started if results.earlier_run else int(time.time())
            setattr(args, OPTION + "template_time", started)
            model = stack.enter_context(load_model(args.model, args))
            runtime = f"{model.device} with a context of {model.ctx_size} tokens"
            results.start(Run(_settings(model, args), started), runtime)
            # Not refused: both follow from the free memory, and a long line needs a larger context.
            if others := sorted(results.earlier_runtimes - {runtime}):
                print_note(
                    f"{target} has answers from {' and from '.join(others)}, and this is "
                    f"{runtime}. They are kept, though this run might answer differently."
                )
            failed = _answer(model, requests, results, args.parallel)
            results.rewrite()
        except OSError as error:
            raise TokenmillError(f"{error.filename or target}: {error.strerror}") from None
    total = len(requests.lines)
    if failed:
        raise TokenmillError(f"{failed} of {total} requests failed. {target} has every result")
    print_note(f"{target} has the answers to {total} of {total} requests.")


def _settings(model: Model, args: Namespace) -> str:
    """A hash of the model and of the flags that change its answers.

    The fingerprint covers only the weights and the config. The files beside them give the
    templates, the end tokens and the default sampling.
    """
    checkpoint = model.checkpoint
    templates = model.chat_template, checkpoint.tool_template
    files = checkpoint.fingerprint, templates, sorted(model.end_tokens), dict(checkpoint.sampling)
    adapters = [(adapter.fingerprint, adapter.scale) for adapter in model.adapters]
    flags = args.seed, args.weights, args.kv_type, args.pooling, args.mmproj
    return digest_of([files, adapters, flags])


def _answer(model: Model, requests: InputFile, results: OutputFile, parallel: int) -> int:
    """Add a result for each line that lacks one, and return how many are errors."""
    lines = [line for line in requests.lines if not results.has(line)]
    if kept := len(requests.lines) - len(lines):
        print_note(f"Resuming: {kept} of {len(requests.lines)} requests have their answers.")
    done = failed = 0
    with long_progress("Requests") as report:

        def record(line: Line, reply: HttpReply | None) -> None:
            nonlocal done, failed
            if not model.alive:
                raise EngineError("the model has stopped: run the same command again to resume")
            if error := results.add(line, reply):
                failed += 1
                if failed <= _SHOWN_ERRORS:
                    print_note(error)
            report(done := done + 1, len(lines))

        report(0, len(lines))
        for line in lines:
            if line.error:
                record(line, None)
        valid = sorted((line for line in lines if not line.error), key=attrgetter("prefix_key"))
        asyncio.run(post_all(create_app([model]), valid, requests.request_of, record, parallel))
    return failed
