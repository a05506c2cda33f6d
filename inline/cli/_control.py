"""What the commands that control the daemon share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from inline.daemon.control_client import ask
from inline.daemon.find_daemon import find_state_dir
from inline.errors import BadInputError
from inline.rules.values import seconds
from inline.text import printable

ConfirmOption = Annotated[
    str | None,
    typer.Option(metavar="DURATION", help="Undo this unless `inline confirm` follows in time, such as 120s."),
]


def ask_daemon(rules: Path | None, command: str, **arguments: Any) -> dict[str, Any]:
    return ask(find_state_dir(rules), command, **arguments)


def trial_seconds(confirm: str | None) -> int | None:
    try:
        return None if confirm is None else int(seconds(1, 86400).check(confirm))
    except ValueError as error:
        raise BadInputError(f"--confirm {printable(confirm or '')}: {error}") from None
