"""What the commands that control the daemon share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from inline.cli._common import option_value
from inline.daemon.control_client import ask
from inline.daemon.find_daemon import find_state_dir
from inline.rules.values import seconds
from inline.times import DAY

ConfirmOption = Annotated[
    str | None,
    typer.Option(metavar="DURATION", help="Undo this unless `inline confirm` follows in time, such as 120s."),
]


def ask_daemon(rules: Path | None, command: str, **arguments: Any) -> dict[str, Any]:
    return ask(find_state_dir(rules), command, **arguments)


def trial_seconds(confirm: str | None) -> int | None:
    return None if confirm is None else int(option_value("--confirm", confirm, seconds(1, DAY).check))
