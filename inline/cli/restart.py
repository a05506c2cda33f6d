"""`inline restart`."""

import time
from pathlib import Path
from typing import Any

from inline.cli._common import JsonOption, RulesOption, print_json
from inline.daemon.control_client import ask
from inline.daemon.find_daemon import find_state_dir
from inline.errors import BadInputError, InlineError

# A little more than any daemon gives the new version.
PATIENCE_SECONDS = 330
POLL_SECONDS = 0.1


def command(rules: RulesOption = None, as_json: JsonOption = False) -> None:
    """Replace the running daemon with the installed version, with no gap in protection."""
    state_dir = find_state_dir(rules)
    try:
        before = ask(state_dir, "restart", patience=PATIENCE_SECONDS)
    except BadInputError:
        raise InlineError("the running daemon is too old to restart itself; stop it, and start it") from None
    status = _wait_for_new_daemon(state_dir, before["pid"])
    version, rules_version = status["version"], status["rules"]["version"]
    if as_json:
        print_json({"version": version, "previous_version": before["version"], "rules": rules_version})
    else:
        print(f"Restarted: Inline {version} (was {before['version']}), rules {rules_version}.")


def _wait_for_new_daemon(state_dir: Path, pid: int) -> dict[str, Any]:
    """0.2.0 answers first, and only then becomes the new version, under the same process id."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return ask(state_dir, "restarted", patience=PATIENCE_SECONDS)
        except InlineError:
            if _has_ended(pid):
                raise InlineError("the new version has ended; its log says why, so start Inline") from None
            if time.monotonic() > deadline:
                raise
        time.sleep(POLL_SECONDS)


def _has_ended(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"Z"
    except OSError:
        return True
