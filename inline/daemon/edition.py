"""One reading of the rules file, as `inline run` uses it."""

import hashlib
import time
from dataclasses import dataclass
from pathlib import Path

from inline.errors import BadInputError
from inline.rules import Rules, parse_rules
from inline.rules.load import MAX_MIB
from inline.rules.values import IPNetwork
from inline.text import read_text

VERSION_DIGITS = 12


@dataclass(frozen=True)
class Overrides:
    """What the command line said. It holds across reloads."""

    servers: tuple[IPNetwork, ...] = ()
    report_only: bool = False


@dataclass(frozen=True)
class LoadedRules:
    rules: Rules
    file: Path
    version: str  # the start of the text's SHA-256, so equal files have equal versions across a fleet
    read_at: float

    def warnings(self) -> list[str]:
        return [f"{self.file}: {warning}" for warning in self.rules.all_warnings()]


def load_rules_file(file: Path, overrides: Overrides) -> LoadedRules:
    text = read_text(file, limit_mib=MAX_MIB)
    rules = parse_rules(text, str(file))
    if overrides.servers:
        rules = rules.but(gateway=rules.gateway.but(servers=overrides.servers))
    if overrides.report_only:
        # Failing closed would drop packets under overload, and the flag promises that all pass.
        rules = rules.reporting_only().but(gateway=rules.gateway.but(fail_open=True))
    if (rules.dns or rules.tcp) and not rules.gateway.servers:
        raise BadInputError(
            f"{file}: gateway.servers: is required; list what to protect there, or run with --server NETWORK"
        )
    version = hashlib.sha256(text.encode()).hexdigest()[:VERSION_DIGITS]
    return LoadedRules(rules, file.absolute(), version, time.time())
