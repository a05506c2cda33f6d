"""Options and output that the commands share."""

import json
import sys
import time
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from rich.console import Console

from inline.errors import BadInputError
from inline.rules import Rules, find_rules, load_rules
from inline.rules.values import NETWORK, IPNetwork
from inline.text import printable
from inline.times import parse_time

T = TypeVar("T")


class Parser(StrEnum):
    FAST = "fast"
    SCAPY = "scapy"


RulesOption = Annotated[
    Path | None,
    typer.Option("--rules", metavar="FILE", help="Default: ./rules.toml, then /etc/inline/rules.toml."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
SinceOption = Annotated[
    str | None, typer.Option(metavar="WHEN", help="Such as 12h, yesterday, 22:00 or 2026-01-31T22:00Z.")
]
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


def option_value(option: str, text: str, read: Callable[[str], T]) -> T:
    """`read` raises ValueError, and its message becomes the error."""
    try:
        return read(text)
    except ValueError as error:
        raise BadInputError(f"{option} {printable(text, 60)}: {error}") from None


def server_network(text: str) -> IPNetwork:
    network: IPNetwork = option_value("--server", text, NETWORK.check)
    return network


def since_time(text: str | None) -> float:
    """In seconds since 1970."""
    return 0 if text is None else max(0, option_value("--since", text, partial(parse_time, now=time.time())))


def warn(message: str) -> None:
    print(f"warning: {printable(message, len(message))}", file=sys.stderr)


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2 if sys.stdout.isatty() else None))
