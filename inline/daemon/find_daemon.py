"""Where the daemon is, for a command that must reach it even when the rules file is broken."""

from pathlib import Path

import tomli

from inline.daemon.control_client import running_daemon
from inline.rules import find_rules, read_rules_text
from inline.rules.gateway import GatewayRules


def find_state_dir(given: Path | None) -> Path:
    """The running daemon's own word, unless a rules file is given that names another folder."""
    daemon, path = running_daemon(), find_rules(given)
    if daemon and daemon.state_dir and (given is None or given.absolute() == daemon.rules_file):
        return daemon.state_dir
    named = _named_in(read_rules_text(path)) if path else None
    return named or (daemon and daemon.state_dir) or GatewayRules().state_dir


def _named_in(text: str) -> Path | None:
    """Only this key is checked, so a wrong value anywhere else in the file does not matter."""
    try:
        gateway = tomli.loads(text)["gateway"]
        keys = {name: gateway[name] for name in ("state_dir", "state-dir") if name in gateway}
        return GatewayRules.model_validate(keys).state_dir if keys else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
