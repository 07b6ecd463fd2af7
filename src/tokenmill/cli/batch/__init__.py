"""`tokenmill batch`: answers a file in OpenAI's batch format, and resumes after a kill."""

from argparse import Namespace

from tokenmill.cli.flags import Parser, integer
from tokenmill.cli.loading import MODEL_HELP, add_model_flags, import_library

SUMMARY = "Answer a file of requests in OpenAI's batch format. Run it again to resume."


def add_arguments(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("input", metavar="IN.jsonl", help="The requests, one on each line.")
    parser.add_argument("output", metavar="OUT.jsonl", help="The results. Those in it are kept.")
    parser.flag(
        "--parallel",
        "The most requests that run at once. Default: 64.",
        type=integer(1, 1024),
        default=64,
        metavar="N",
    )
    parser.flag(
        "--seed",
        "A request with no seed gets one that is made from this and its custom_id. Default: 0.",
        type=integer(0),
        default=0,
        metavar="N",
    )
    add_model_flags(parser)


def execute(args: Namespace) -> None:
    import_library()
    from tokenmill.cli.batch.running import run_batch

    run_batch(args)
