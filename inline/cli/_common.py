"""Options and output that the commands share."""

import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from inline.errors import BadInputError
from inline.rules import Rules, find_rules, load_rules
from inline.rules.values import IPNetwork, parse_network
from inline.text import printable


class Parser(StrEnum):
    FAST = "fast"
    SCAPY = "scapy"


RulesOption = Annotated[
    Path | None,
    typer.Option("--rules", metavar="FILE", help="Default: ./rules.toml, then /etc/inline/rules.toml."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
ParserOption = Annotated[Parser, typer.Option(help="Scapy gives the same verdicts, far more slowly.")]

# No markup, so that text from packets, logs and files stays text.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def rules_path(given: Path | None) -> Path:
    path = find_rules(given)
    if path is None:
        raise BadInputError("found neither ./rules.toml nor /etc/inline/rules.toml; name a file with --rules")
    return path


def required_rules(given: Path | None) -> Rules:
    """The rules, with their warnings printed."""
    path = rules_path(given)
    rules = load_rules(path)
    for warning in rules.all_warnings():
        warn(f"{path}: {warning}")
    return rules


def optional_rules(given: Path | None) -> Rules:
    """The rules if there is a file, and otherwise the defaults."""
    path = find_rules(given)
    return load_rules(path) if path else Rules()


def server_network(text: str) -> IPNetwork:
    try:
        return parse_network(text)
    except ValueError:
        raise BadInputError(
            f"--server {printable(text)}: must be an address or a network, such as 192.0.2.0/24"
        ) from None


def warn(message: str) -> None:
    print(f"warning: {printable(message, len(message))}", file=sys.stderr)


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2 if sys.stdout.isatty() else None))
