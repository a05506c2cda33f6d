"""`inline tune`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from inline.capture.writer import STANDARD_OUTPUT, check_outputs
from inline.cli._common import JsonOption, print_json, server_network, warn
from inline.cli._outputs import has_content, hide_like, write_rules_file
from inline.cli._progress import Progress
from inline.errors import BadInputError
from inline.rules import parse_rules, read_rules_text
from inline.tune.document import write_rules
from inline.tune.render import findings, to_json, warnings
from inline.tune.tuner import Options, tune


def command(
    captures: Annotated[
        list[Path], typer.Argument(metavar="CAPTURE...", help="Ordinary traffic, ideally a whole busy day.")
    ],
    rules: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep this file's other settings and its comments.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write the rules here, or tune those that are."),
    ] = None,
    attack: Annotated[
        list[Path] | None, typer.Option(metavar="CAPTURE", help="Report how much of this would be stopped.")
    ] = None,
    server: Annotated[
        list[str] | None, typer.Option(metavar="NET", help="Protect this, rather than the servers found.")
    ] = None,
    headroom: Annotated[
        float, typer.Option(metavar="TIMES", help="Each limit is at least this many times its peak.")
    ] = Options.headroom,
    strict: Annotated[
        bool, typer.Option("--strict", help="Also set the limits that can hold up real clients in a flood.")
    ] = False,
    fit_all: Annotated[bool, typer.Option("--fit-all", help="Take nothing for an attack.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Print rules fitted to the ordinary traffic in captures. Needs no root and sends nothing."""
    if not 1 <= headroom <= 1000:
        raise BadInputError(f"--headroom must be from 1 to 1000, not {headroom:g}")
    output = None if output == STANDARD_OUTPUT else output
    check_outputs([output] if output else [], [*captures, *(attack or ())])
    if output and not rules and has_content(output):
        rules = output
    original = _read_rules(rules) if rules else ""
    base = parse_rules(original, str(rules))
    options = Options(headroom, strict, fit_all, tuple(map(server_network, server or ())), attack or ())
    with Progress() as progress:
        tuning = tune(captures, base, options, progress)

    text = write_rules(tuning, original)
    if as_json:
        hide_like(rules)
        print_json(to_json(tuning, text))
    if output or not as_json:
        write_rules_file(output, text, rules)
    for line in findings(tuning):
        print(line, file=sys.stderr)
    for line in (*tuning.capture.warnings, *warnings(tuning)):
        warn(line)
    if tuning.lost:
        raise typer.Exit(1)


def _read_rules(path: Path) -> str:
    text = read_rules_text(path)
    if path.is_file() and os.path.samestat(path.stat(), os.fstat(sys.stdout.fileno())):
        raise BadInputError(
            f"{path}: is also standard output, and `>` empties a file before tuning can read it;"
            " use --output to rewrite a file in place"
        )
    return text
