"""`inline import`."""

from pathlib import Path
from typing import Annotated

import typer

from inline.capture.writer import check_outputs
from inline.cli._common import warn
from inline.cli._outputs import write_rules_file
from inline.text import printable, read_text

MAX_MIB = 8


def command(
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="Banjax's YAML, a Corefile or named.conf; - is standard input."),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the rules here.")
    ] = None,
    rules: Annotated[Path | None, typer.Option(hidden=True, help="Every command takes it.")] = None,
) -> None:
    """Print rules converted from Banjax, CoreDNS's rrl or BIND's rate-limit, and warn of what differs."""
    from inline.importer.convert import convert

    path = Path("/dev/stdin") if str(file) == "-" else file
    conversion = convert(read_text(path, limit_mib=MAX_MIB), str(path))
    check_outputs([output] if output else [], [path])
    write_rules_file(output, conversion.rules, path)
    for warning in conversion.warnings:
        warn(printable(warning, 600))
