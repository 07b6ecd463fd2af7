"""Rewrite the manual's tables of flags and options from their declarations (`make docs`).

A page asks for a table with the lines `<!-- table: NAME -->` and `<!-- end -->`. Whatever stands
between them is replaced. NAME is a key of `tables()`.
"""

import json
import re
from argparse import Action, BooleanOptionalAction
from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import get_origin, is_typeddict

from tokenmill import options
from tokenmill.cli import batch, bench, cluster, devices, perplexity, run, serve
from tokenmill.cli.flags import Parser

PAGES = sorted(Path(__file__).with_name("reference").glob("*.md"))
MARKED = re.compile(r"<!-- table: (.+?) -->\n.*?<!-- end -->", re.DOTALL)

Row = tuple[str, ...]
_SCALARS = {bool: "boolean", int: "integer", float: "number", str: "string", type: "class"}
_GENERICS = {Mapping: "map", PathLike: "path", Callable: "function"}


def tables() -> dict[str, str]:
    flags = {f"{name} flags": _table(("flag", "meaning"), rows) for name, rows in _flags().items()}
    header = ("option", "type", "default", "meaning")
    return flags | {name: _table(header, rows) for name, rows in _options().items()}


def updated(page: str, tables: Mapping[str, str]) -> str:
    return MARKED.sub(lambda m: f"<!-- table: {m[1]} -->\n{tables[m[1]]}\n<!-- end -->", page)


def _table(header: Row, rows: Iterable[Row]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (header, *rows)]
    lines = [f"| {line} |" for line in lines]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _flags() -> dict[str, list[Row]]:
    """Each command's flags. One that several commands share is listed only the first time."""
    commands = {"run": run, "serve": serve, "cluster": cluster, "bench": bench, "devices": devices}
    commands |= {"batch": batch, "perplexity": perplexity}
    rows = {name: _flag_rows(command) for name, command in commands.items()}
    common = [row for row in rows["run"] if row in rows["serve"]]
    groups = {"loading": [row for row in common if row in rows["bench"]], "context": common, **rows}
    listed: set[Row] = set()
    for name, group in groups.items():
        groups[name] = [row for row in group if row not in listed]
        listed.update(group)
    return groups


def _flag_rows(command: ModuleType) -> list[Row]:
    parser = Parser()
    command.add_arguments(parser)
    return [(f"`{_usage(name, flag)}`", flag.help or "") for name, flag in parser.flags.items()]


def _usage(name: str, flag: Action) -> str:
    if isinstance(flag, BooleanOptionalAction):
        return name
    choices = flag.choices and "{" + ",".join(flag.choices) + "}"
    return f"{name} {flag.metavar or choices or flag.dest.upper()}"


def _options() -> dict[str, list[Row]]:
    """Each group of options, except those that only join other groups."""
    exported = {name: getattr(options, name) for name in options.__all__}
    groups = {
        name: options.declared(group) for name, group in exported.items() if is_typeddict(group)
    }
    return {
        name: [(f"`{o.name}`", _type(o), _default(o), o.help) for o in group.values()]
        for name, group in groups.items()
        if not any(other.keys() < group.keys() for other in groups.values())
    }


def _type(option: options.Option) -> str:
    return " or ".join(dict.fromkeys(_kind(kind, option) for kind in option.types))


def _kind(kind: type, option: options.Option) -> str:
    if kind is str and option.choices:
        return ", ".join(f"`{choice}`" for choice in option.choices)
    if kind in (int, float) and option.least is not None:
        if option.most is None or option.most >= 2**30:  # Such a limit only guards the arithmetic.
            return f"{_SCALARS[kind]} ≥ {option.least:,.10g}"
        return f"{_SCALARS[kind]}, {option.least:,.10g} to {option.most:,.10g}"
    return _SCALARS.get(kind) or _GENERICS.get(get_origin(kind), "list")


def _default(option: options.Option) -> str:
    return "" if option.default in (None, "", (), {}) else f"`{json.dumps(option.default)}`"


def main() -> None:
    current = tables()
    for page in PAGES:
        page.write_text(updated(page.read_text(encoding="utf-8"), current), encoding="utf-8")


if __name__ == "__main__":
    main()
