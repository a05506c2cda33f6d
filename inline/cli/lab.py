"""`inline lab`."""

import json
from contextlib import ExitStack
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from inline.cli._common import JsonOption, RulesOption, err, out, print_json, rules_path, warn
from inline.cli._outputs import keep_copy
from inline.errors import BadInputError
from inline.lab.traffic.kinds import ATTACK_KINDS, Kind
from inline.rules import parse_rules, read_rules_text

LONGEST_REPLAY = 3600
DEMO_KINDS = (
    *(Kind.REFLECTION, Kind.RANDOM_SUBDOMAIN, Kind.SYN, Kind.UDP_REQUEST, Kind.UDP_AMPLIFICATION),
    *(Kind.NTP_REFLECTION, Kind.SYN_ACK_REFLECTION, Kind.FORGED_SYN, Kind.ICMP, Kind.UDP_CARPET),
)

app = typer.Typer(help="Make test traffic, and send it through sealed namespaces.", no_args_is_help=True)


class FamilyChoice(StrEnum):
    IPV4 = "4"
    IPV6 = "6"
    BOTH = "both"


@app.command()
def generate(
    kind: Annotated[Kind, typer.Argument(metavar="KIND", help=f"One of {', '.join(Kind)}.")],
    output: Annotated[Path, typer.Argument(metavar="OUT.pcap", help="Or .pcapng or .gz; - is stdout.")],
    rate: Annotated[float | None, typer.Option(help="Packets, queries or connections a second.")] = None,
    seconds: Annotated[float | None, typer.Option(help="How long it lasts.")] = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same file.")] = 0,
    family: Annotated[FamilyChoice, typer.Option(help="The IP version.")] = FamilyChoice.BOTH,
    prefixes: Annotated[
        int | None, typer.Option(help="Prefixes of each family that an attack forges.")
    ] = None,
    mix: Annotated[float, typer.Option(metavar="RATE", help="Add ordinary traffic to an attack.")] = 0,
    beside: Annotated[
        list[Kind] | None,
        typer.Option("--with", metavar="KIND", help="Add game, ntp, download or upstream. Can be repeated."),
    ] = None,
    calm: Annotated[
        float, typer.Option(metavar="SECONDS", help="Of honest traffic alone, before and after.")
    ] = 0,
    rules: Annotated[Path | None, typer.Option(hidden=True)] = None,  # Every command takes it.
    as_json: JsonOption = False,
) -> None:
    """Write a capture of an attack or of ordinary traffic. Needs no root, and sends nothing."""
    from inline.lab.traffic.generate import generate, write_capture

    if as_json and str(output) == "-":
        raise BadInputError("the capture and --json cannot both go to standard output")
    versions = (4, 6) if family is FamilyChoice.BOTH else (int(family),)
    packets = generate(
        kind,
        rate=rate,
        seconds=seconds,
        seed=seed,
        versions=versions,
        prefixes=prefixes,
        mix=mix,
        calm=calm,
        beside=beside or (),
    )
    keep_copy(output)
    with err.status(f"Writing {output}"):
        frames = write_capture(output, packets)
    if as_json:
        print_json({"file": str(output), "kind": kind, "seed": seed, "frames": frames})
    else:
        err.print(f"Wrote {frames:,} frames to {output}.")


@app.command()
def replay(
    captures: Annotated[list[Path], typer.Argument(metavar="CAPTURE...")],
    rules: RulesOption = None,
    off: Annotated[bool, typer.Option("--off", help="Leave Inline out, to compare.")] = False,
    seconds: Annotated[
        int, typer.Option(min=1, max=LONGEST_REPLAY, help="Replay no more of the capture than this.")
    ] = 300,
    verdicts: Annotated[Path | None, typer.Option(metavar="FILE", help="A JSON line for each frame.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Send a capture through a real queue, in real time, with the lab's addresses. Needs root."""
    from inline.capture.writer import OutputFile, check_outputs
    from inline.lab import summary
    from inline.lab.player import play, silent_lab
    from inline.lab.script import Script

    check_outputs([verdicts] if verdicts else [], [*captures, rules_path(rules)])
    script = Script(_rules_text(rules))
    script.read(captures, seconds)
    for warning in script.warnings:
        warn(warning)
    script.require_packets()
    if verdicts:
        keep_copy(verdicts)
    with ExitStack() as stack:
        lab, inline = stack.enter_context(silent_lab(script, protected=not off))
        lines = stack.enter_context(OutputFile(verdicts)) if verdicts else None
        err.print(f"Replaying {script.seconds:,.1f} s of traffic, with Inline {'off' if off else 'on'}.")
        playback = play(lab, inline, script.packets)
        if lines:
            for line in summary.frame_verdicts(script, playback):
                lines.append(f"{json.dumps(line)}\n".encode())
    for fault in playback.faults:
        warn(f"Inline logged an error in the lab: {fault}")
    if playback.late:
        warn(f"this machine fell behind: up to {playback.late:,} packets were judged in a later second")
    result = summary.summarise(script, playback)
    if as_json:
        print_json(result)
    else:
        out.print(*summary.render(result), sep="\n")


@app.command()
def demo(
    kinds: Annotated[list[Kind] | None, typer.Argument(metavar="[ATTACK]...", help="Default: ten.")] = None,
    rules: RulesOption = None,
    seconds: Annotated[int, typer.Option(min=1, max=60, help="How long each attack lasts.")] = 3,
    as_json: JsonOption = False,
) -> None:
    """Show what reaches the server and the victim of each attack, with Inline off and on. Needs root."""
    from inline.lab.demo import compare, render

    for kind in kinds or ():
        if kind not in ATTACK_KINDS:
            raise BadInputError(f"`{kind}` is not an attack; choose from {', '.join(ATTACK_KINDS)}")
    text = _rules_text(rules)
    comparisons = []
    for kind in kinds or DEMO_KINDS:
        err.print(f"Replaying the {kind} flood for {seconds} s with Inline off, and again with it on.")
        comparisons.append(compare(kind, text, seconds))
    if as_json:
        print_json([{"attack": kind, "off": asdict(off), "on": asdict(on)} for kind, off, on in comparisons])
    else:
        out.print(*render(comparisons), sep="\n")


def _rules_text(given: Path | None) -> str:
    """Checked, and read only once, since it may come from a pipe."""
    path = rules_path(given)
    text = read_rules_text(path)
    for warning in parse_rules(text, str(path)).all_warnings():
        warn(f"{path}: {warning}")
    return text
