"""`tokenmill devices`: lists the GPUs, checks each against the CPU, and saves the verdicts.

A driver may crash or hang, so all that touches one runs in a process of its own: see `child.py`.
"""

import json
import signal
import subprocess
import sys
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from tokenmill.cli.flags import Parser
from tokenmill.cli.terminal import print_text
from tokenmill.errors import TokenmillError

if TYPE_CHECKING:
    from tokenmill.devices.gpus import GpuInfo
    from tokenmill.devices.verdicts import Verdict

SUMMARY = "List the GPUs, and check each against the CPU, so that --device auto may use it."
ANSWER = "answer: "
"""Starts the line on which a child gives its answer, since drivers write to stdout too."""
_CHILD = (sys.executable, "-P", "-m", "tokenmill.cli.devices.child")
_SECONDS_TO_LIST, _SECONDS_TO_CHECK = 120, 1200


class _ChildError(Exception):
    """A child process crashed, hung or reported an error."""


def add_arguments(parser: Parser) -> None:
    parser.add_argument(
        "names", nargs="*", metavar="DEVICE", help="Such as vulkan:0, or cuda. Default: all."
    )
    parser.switch("--check", "Check the GPUs, or else show the last verdicts.", default=True)
    parser.switch("--json", "Print the findings as JSON.")


def execute(args: Namespace) -> None:
    from tokenmill import storage
    from tokenmill.devices import choice, verdicts

    show = (lambda text: None) if args.json else print_text
    gpus, problems = _list(args.names)
    show(f"{'cpu':<10}{_cpu()}\n")
    for interface, problem in problems.items():
        show(f"{interface:<10}{problem}\n")
    rows = []
    for gpu in gpus:
        size = f"{gpu.total_bytes / 1e9:.1f} GB"
        show(f"{gpu.name:<10}{gpu.title} ({gpu.kind}, {size}, {gpu.driver})\n")
        figures = _check(gpu) if args.check else {}
        if args.check and not figures.get("skipped"):
            verdict = verdicts.Verdict(gpu, figures["failure"], figures.get("speedup", 0.0))
            if not verdicts.save([verdict]):
                raise TokenmillError(f"the verdict could not be saved in {storage.cache_root()}")
        known = verdicts.on(gpu)
        show("".join(f"{'':<10}{line}\n" for line in _lines(known, figures)))
        status = "unchecked" if known is None else "failed" if known.failure else "passed"
        last = {"failure": known.failure, "speedup": known.speedup} if known else {}
        rows.append(gpu._asdict() | {"status": status} | last | figures)
    if args.check and not gpus and not args.names:
        verdicts.save([])  # `--device auto` need not point to this command again.
    taken = [gpu.name for gpu in choice.best(filter(None, map(verdicts.on, gpus)))]
    if args.json:
        report = {"version": 1, "gpus": rows, "unavailable": problems}
        print(json.dumps(report | ({} if args.names else {"auto": taken or ["cpu"]}), indent=1))
    elif not args.names:
        print_text(f"--device auto takes {' and '.join(taken) or 'the CPU'}.\n")


def _cpu() -> str:
    from tokenmill.devices.cpu import isa
    from tokenmill.runtime import host

    return f"{isa.choose().name}, {host.usable_cores()} cores, {host.usable_memory() / 1e9:.1f} GB"


def _list(names: list[str]) -> tuple[list["GpuInfo"], dict[str, str]]:
    """The GPUs that `names` ask for, and for each interface that has none, the reason."""
    from tokenmill.devices.gpus import INTERFACES, GpuInfo

    gpus, problems = [], {}
    for interface in INTERFACES:
        if not names or any(name.partition(":")[0] == interface for name in names):
            try:
                gpus += [GpuInfo(*each) for each in _ask(_SECONDS_TO_LIST, "list", interface)]
            except _ChildError as error:
                problems[interface] = str(error)
    for name in names:
        if not any(name in (gpu.name, gpu.interface) for gpu in gpus):
            reason = problems.get(
                name.partition(":")[0], "`tokenmill devices` lists those there are"
            )
            raise TokenmillError(f"there is no GPU {name!r:.40}: {reason}")
    return [gpu for gpu in gpus if not names or {gpu.name, gpu.interface} & {*names}], problems


def _check(gpu: "GpuInfo") -> dict[str, Any]:
    try:
        figures: dict[str, Any] = _ask(_SECONDS_TO_CHECK, "check", gpu.name)
    except _ChildError as error:
        return {"failure": str(error)}
    return figures


def _ask(seconds: float, *question: str) -> Any:
    try:
        done = subprocess.run(
            [*_CHILD, *question], stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        raise _ChildError(f"it gave no answer in {seconds:g} seconds") from None
    _, answered, rest = done.stdout.decode(errors="replace").partition(f"\n{ANSWER}")
    if not answered:
        code = done.returncode
        how = f"the status {code}" if code >= 0 else f"the signal {signal.Signals(-code).name}"
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise _ChildError(f"its process ended with {how}" + (f" ({last:.200})" if last else ""))
    if "error" in (answer := json.loads(rest.splitlines()[0])):
        raise _ChildError(answer["error"])
    return answer["result"]


def _lines(verdict: "Verdict | None", figures: dict[str, Any]) -> list[str]:
    lines = [f"not checked now: {figures['skipped']}"] if "skipped" in figures else []
    if verdict is None:
        return lines or ["not checked"]
    if verdict.failure:
        return [*lines, f"FAILED, and will be refused: {verdict.failure}"]
    if "speeds" in figures:
        lines = [
            f"logits within {figures['error']:.1%} of the CPU's, and equal bits across batches",
            *(
                f"{phase}: {own:,.0f} tokens/s, and {cpu:,.0f} on the CPU"
                for phase, (own, cpu) in figures["speeds"].items()
            ),
        ]
    ratio = format(verdict.speedup, ".2g" if verdict.speedup < 10 else ".0f")
    summary = f"passed, at {ratio} times the CPU's speed"
    if verdict.gpu.kind == "software":
        summary += ". It is a software renderer, which --device auto never takes"
    return [*lines, summary]
