"""`tokenmill bench`: a model's speed beside this machine's limits."""

import json
from argparse import Namespace
from typing import Any

from tokenmill.cli.flags import Parser, integer, positive
from tokenmill.cli.loading import MODEL_HELP, add_model_flags, import_library, load_model

SUMMARY = "Measure a model's speed, and what this machine could do at best."
_GB_S_PER_CORE = 6
"""As two channels of DDR5-6000 give 16 cores, and eight give 64."""
_SHOWN_LOSSES = 8


def add_arguments(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    for flag, help, least, default in [
        ("--prompt-tokens", "The length of the prompt that times prefill.", 1, 512),
        ("--decode-tokens", "The length of the answer that times decoding.", 2, 96),
        ("--depth", "The tokens in the context when decoding starts.", 1, 1),
        ("--rounds", "How many runs to take the median of.", 1, 3),
    ]:
        help = f"{help} Default: {default}."
        parser.flag(flag, help, type=integer(least), default=default, metavar="N")
    parser.switch("--profile", "Also print the time of each op.")
    parser.flag(
        "--simulate",
        "Also simulate the steps on so many cores, such as 16,64.",
        type=_core_counts,
        default=(),
        metavar="N,...",
    )
    parser.flag(
        "--simulate-bandwidth",
        f"The simulated memory's GB/s. Default: {_GB_S_PER_CORE} for each core.",
        type=positive,
        metavar="X",
    )
    parser.flag(
        "--simulate-hand-over",
        "The microseconds that it takes to hand an op's tasks to the simulated cores. Default: 2.",
        type=positive,
        default=2.0,
        metavar="X",
    )
    parser.switch("--json", "Print the figures as JSON.")
    add_model_flags(parser)


def execute(args: Namespace) -> None:
    import_library()
    with load_model(args.model, args) as model:
        from tokenmill.cli.measure import Bench
        from tokenmill.devices.cpu.simulation import Machine

        machines = [
            Machine(
                cores,
                1e9 * (args.simulate_bandwidth or _GB_S_PER_CORE * cores),
                args.simulate_hand_over / 1e6,
            )
            for cores in args.simulate
        ]
        bench = Bench(model, args.prompt_tokens, args.decode_tokens, args.depth)
        report = bench.report(args.rounds, args.profile, machines)
    print(json.dumps(report, indent=1) if args.json else _as_text(report))


def _core_counts(text: str) -> tuple[int, ...]:
    return tuple(map(integer(1, 1024), text.split(",")))


def _as_text(report: dict[str, Any]) -> str:
    def of_limit(phase: str) -> str:
        return f": {report[phase]['of_limit']:.0%} of the limit" if machine else ""

    lines = ["{model}: {summary}".format(**report)]
    if machine := report.get("machine"):
        peaks = (
            f"{value:.0f} GMAC/s in {name.removesuffix('_gmac_s')}"
            for name, value in machine.items()
            if name.endswith("_gmac_s")
        )
        lines.append(f"machine  {machine['bandwidth_gb_s']:8.1f} GB/s, {', '.join(peaks)}")
    lines += [
        "prefill  {tokens_per_second:8.1f} tokens/s, {gmac_s:.0f} GMAC/s".format(
            **report["prefill"]
        )
        + of_limit("prefill"),
        "decode   {tokens_per_second:8.1f} tokens/s, {gb_s:.1f} GB/s".format(**report["decode"])
        + of_limit("decode"),
        "Python   {share:8.1%} of a streamed decode step: {step_us:.0f} µs".format(
            **report["python"]
        ),
    ]
    if "http_us" in report["python"]:
        lines[-1] += ", while the server's thread uses {http_us:.0f} µs".format(**report["python"])
    for phase, ops in report.get("profile", {}).items():
        total = sum(ops.values())
        lines.append(f"\n{phase}, µs per token")
        lines += [f"{spent:10.1f} {spent / total:6.1%}  {op}" for op, spent in ops.items()]
    for simulation in report.get("simulations", ()):
        lines += _simulation_lines(simulation)
    return "\n".join(lines)


def _simulation_lines(simulation: dict[str, Any]) -> list[str]:
    lines = [
        "\nA simulation, not a measurement: {cores} cores, {bandwidth_gb_s:g} GB/s, "
        "{hand_over_us:g} µs for a hand-over, {claim_us:g} µs for a claim".format(**simulation),
        "The limit is the greater of all tasks' time over the cores, and bytes over the bandwidth.",
    ]
    for phase, unit in ("prefill", "the prompt"), ("decode", "a step"):
        figures = simulation[phase]
        causes = (f"{cause} {share:.1%}" for cause, share in figures["causes"].items())
        lines += [
            f"{phase:8} {figures['ms']:8.2f} ms for {unit}, with "
            "{python_us:.0f} µs of Python: "
            "{of_limit:.0%} of the limit, which {bound_by} sets".format(**figures),
            f"{'':9}the rest: {', '.join(causes)}",
            *(
                "{share:17.1%} {op}: {cause}".format(**loss)
                for loss in figures["losses"][:_SHOWN_LOSSES]
            ),
        ]
    return lines
