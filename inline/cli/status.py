"""`inline status`."""

import time

from inline.cli._common import JsonOption, RulesOption, print_json
from inline.cli._control import ask_daemon
from inline.cli._render import status_lines


def command(rules: RulesOption = None, as_json: JsonOption = False) -> None:
    """Show what the running daemon is doing."""
    status = ask_daemon(rules, "status")
    if as_json:
        print_json(status)
    else:
        print(*status_lines(status, time.time()), sep="\n")
