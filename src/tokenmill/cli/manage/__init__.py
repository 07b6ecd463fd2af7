"""The commands that manage models, on disk and in a running server. They have Ollama's names."""

from tokenmill.cli.manage import listing, ps, pull, rm, search, show, stop

COMMANDS = {
    "pull": pull,
    "search": search,
    "list": listing,
    "show": show,
    "rm": rm,
    "ps": ps,
    "stop": stop,
}
