"""Where the daemon is, for a command that must reach it even when the rules file is broken."""

import re
from pathlib import Path

import tomli

from inline.daemon.control_client import find_beacon
from inline.rules import find_rules
from inline.rules.gateway import GatewayRules
from inline.rules.load import MAX_MIB
from inline.text import read_text

STATE_DIR_LINE = re.compile(r"""^[ \t]*(?:gateway\.)?state[-_]dir[ \t]*=[ \t]*(".*"|'.*')""", re.MULTILINE)


def find_state_dir(given: Path | None) -> Path:
    """The running daemon's own word, unless a rules file is given that names another folder."""
    beacon, path = find_beacon(), find_rules(given)
    if beacon and beacon.state_dir and (given is None or given.absolute() == beacon.rules_file):
        return beacon.state_dir
    named = _named_in(read_text(path, limit_mib=MAX_MIB)) if path else None
    return named or (beacon and beacon.state_dir) or GatewayRules().state_dir


def _named_in(text: str) -> Path | None:
    """Only this key is read, so a fault anywhere else in the file does not matter."""
    line = STATE_DIR_LINE.search(text)
    for candidate in (text, f"gateway.state_dir = {line[1]}" if line else ""):
        try:
            gateway = tomli.loads(candidate)["gateway"]
            keys = {name: gateway[name] for name in ("state_dir", "state-dir") if name in gateway}
            return GatewayRules.model_validate(keys).state_dir if keys else None
        except (ValueError, KeyError, TypeError, RecursionError):
            continue
    return None
