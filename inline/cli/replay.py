"""`inline replay`."""

import gc
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from inline.capture.merge import Captures, expand
from inline.capture.source import Source
from inline.capture.writer import STANDARD_OUTPUT, check_outputs
from inline.cli._common import (
    JsonOption,
    Parser,
    ParserOption,
    RulesOption,
    print_json,
    required_rules,
    warn,
)
from inline.cli._outputs import keep_copy, write_output
from inline.cli._progress import Progress, stopping_on_interrupt
from inline.errors import BadInputError
from inline.replay.compare import RulesComparison
from inline.replay.judge import Observer
from inline.replay.logs import join_logs
from inline.replay.outputs import Outputs
from inline.replay.render import render, render_comparison
from inline.replay.run import replay
from inline.rules import Rules, find_rules
from inline.text import printable

INTERRUPTED = 130


def rules_for_replay(given: Path | None) -> Rules:
    """Without a rules file a capture can still be described, so that is only a warning."""
    if find_rules(given):
        return required_rules(given)
    warn("found neither ./rules.toml nor /etc/inline/rules.toml; name a file with --rules")
    return Rules()


def _file(metavar: str, meaning: str) -> Any:
    return typer.Option(metavar=metavar, help=meaning, readable=False)


def command(
    captures: Annotated[
        list[Path],
        typer.Argument(
            metavar="CAPTURE",
            help="pcap or pcapng files, compressed or not; a folder of them; - for standard input;"
            " or access logs.",
        ),
    ],
    rules: RulesOption = None,
    verdicts: Annotated[Path | None, _file("FILE", "Write one JSON line for each frame.")] = None,
    accepted: Annotated[Path | None, _file("PCAP", "Write what would pass, with slips truncated.")] = None,
    dropped: Annotated[Path | None, _file("PCAP", "Write what would be dropped.")] = None,
    against: Annotated[Path | None, _file("RULES", "List the clients that these treat differently.")] = None,
    html: Annotated[Path | None, _file("FILE", "Write a self-contained report with charts.")] = None,
    as_json: JsonOption = False,
    parser: ParserOption = Parser.FAST,
) -> None:
    """Judge captures on their own clock. Needs no root and sends nothing."""
    rules = find_rules(rules)
    loaded = rules_for_replay(rules)
    comparison = RulesComparison(loaded, required_rules(against), parser.value) if against else None
    paths = expand(captures)
    written = [path for path in (verdicts, accepted, dropped, html) if path]
    check_outputs(written, [*paths, *filter(None, (rules, against))])
    if as_json and STANDARD_OUTPUT in written:
        raise BadInputError("--json and an output file named - cannot share standard output")
    first = Source(paths[0])
    if first.is_text():
        if written or against or not loaded.http:
            lack = (
                "this option needs a capture" if loaded.http else "the rules have no [http] for an access log"
            )
            raise BadInputError(f"{first.name}: is text, not a pcap or pcapng capture, and {lack}")
        _replay_logs([first, *paths[1:]], loaded, as_json)
        return

    observers: list[Observer] = [comparison] if comparison else []
    if html:
        from inline.replay.report import Report

        report = Report(loaded)
        observers.append(report.observer)
    gc.freeze()  # or the collector would walk all that is imported, again and again
    with (
        closing(Captures(paths, first)) as opened,
        stopping_on_interrupt(opened),
        Progress() as progress,
    ):
        for path in filter(None, (verdicts, accepted, dropped)):
            keep_copy(path)
        outputs = Outputs(verdicts, accepted, dropped)
        summary = replay(
            opened, loaded, parser=parser.value, observers=observers, outputs=outputs, progress=progress
        )
    if html:
        write_output(html, report.page(summary, [str(path) for path in captures]))

    if as_json:
        print_json(summary.to_json() | ({"against": comparison.to_json()} if comparison else {}))
    else:
        parts = [render(summary)]
        if comparison:
            parts.append(
                render_comparison(comparison, printable(str(rules or "no rules")), printable(str(against)))
            )
        print("\n\n".join(parts), file=sys.stderr if STANDARD_OUTPUT in written else sys.stdout, flush=True)
    for warning in summary.warnings:  # last, where they cannot scroll away
        warn(warning)
    if opened.stopped:
        raise typer.Exit(INTERRUPTED)


def _replay_logs(logs: list[Path | Source], rules: Rules, as_json: bool) -> None:
    from inline.web.logs.replay import replay_log

    warnings: list[str] = []
    result = replay_log(join_logs(logs, warnings), rules)
    if as_json:
        print_json(result.to_json())
    else:
        print(result.render())
    for warning in warnings:
        warn(warning)
