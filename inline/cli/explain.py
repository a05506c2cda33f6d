"""`inline explain`."""

from pathlib import Path
from typing import Annotated

import typer

from inline.capture.merge import Captures
from inline.cli._common import JsonOption, Parser, ParserOption, RulesOption, print_json
from inline.cli._progress import Progress
from inline.cli.replay import rules_for_replay
from inline.replay.explain import explain


def command(
    captures: Annotated[list[Path], typer.Argument(metavar="CAPTURE", help="As for `inline replay`.")],
    frame: Annotated[int, typer.Argument(metavar="FRAME", min=1, help="The frame's number, from 1.")],
    rules: RulesOption = None,
    as_json: JsonOption = False,
    parser: ParserOption = Parser.FAST,
) -> None:
    """Show one frame of a capture, the account or connection that it touched, and its verdict."""
    loaded = rules_for_replay(rules)
    with Progress() as progress:
        explanation = explain(Captures(captures), frame, loaded, parser.value, progress)
    if as_json:
        print_json(explanation.to_json())
    else:
        print(explanation.render())
