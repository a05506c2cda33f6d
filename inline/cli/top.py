"""`inline top`."""

import sys
from typing import Annotated

import typer
from rich.console import Console

from inline.cli._common import JsonOption, RulesOption, print_json
from inline.daemon.find_daemon import find_state_dir
from inline.errors import BadInputError
from inline.top.terminal import View, follow, snapshot


def command(
    rules: RulesOption = None,
    interval: Annotated[float, typer.Option(metavar="SECONDS", help="Between readings.")] = 1,
    once: Annotated[bool, typer.Option("--once", help="Print one frame, as it does into a pipe.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Watch rates, verdicts, attacks and top talkers live. q quits."""
    if not 0.5 <= interval <= 3600:
        raise BadInputError(f"--interval must be from 0.5 to 3600 seconds, not {interval:g}")
    state_dir, console = find_state_dir(rules), Console()
    if as_json:
        print_json(snapshot(state_dir, interval).to_json())
    elif once or not sys.stdout.isatty() or console.is_dumb_terminal:
        console.print(View(snapshot(state_dir, interval), is_live=False))
    else:
        follow(state_dir, interval, console)
