"""`inline why`."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from inline.attacks.drops import DropStore
from inline.attacks.record import Json
from inline.attacks.store import AttackStore
from inline.attacks.why import USUAL_SECONDS, Subject, recorded
from inline.cli._common import (
    JsonOption,
    RulesOption,
    SinceOption,
    optional_rules,
    print_json,
    since_time,
    warn,
)
from inline.cli._control import ask_daemon
from inline.cli._why_lines import why_lines
from inline.daemon.control_client import NotRunningError
from inline.daemon.find_daemon import find_state_dir
from inline.text import printable
from inline.web.denial_references import Reference


def command(
    address: Annotated[
        str,
        typer.Argument(
            metavar="ADDRESS",
            help="An address, a network, a host's name, or the reference that a denied visitor quotes.",
        ),
    ],
    since: SinceOption = None,
    rules: RulesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what was dropped for a server or a client, and why. By default, in the last week."""
    denial, now = None, time.time()
    earliest = now - USUAL_SECONDS if since is None else since_time(since)
    with suppress(ValueError):
        address, denial = (
            str(Reference.parse(address).address),
            ask_daemon(rules, "explain", reference=address),
        )
    try:
        why = ask_daemon(rules, "why", address=address, since=earliest)
    except NotRunningError:
        why = _from_disk(address, earliest, rules)
    if as_json:
        print_json(why | ({"denial": denial} if denial else {}))
        return
    if denial:
        explanation = printable(denial["explanation"], 600)
        print(f"At {denial['time']} the gate denied {address} ({denial['decision']}): {explanation}.")
    print(*why_lines(why, now), sep="\n")


def _from_disk(address: str, since: float, rules_file: Path | None) -> Json:
    rules, state_dir = optional_rules(rules_file), find_state_dir(rules_file)
    subject = Subject.parse(address, rules)
    if not state_dir.is_dir():
        raise NotRunningError(f"Inline is not running, and has saved nothing in {state_dir}")
    hours, oldest = DropStore(state_dir).read(warn, since)
    attacks = AttackStore(state_dir).history(warn, None, since=since)
    unknown = dict.fromkeys(("decisions", "silent_workers", "defences", "filters"), ())
    limits = {
        "is_running": False,
        "kept_since": oldest,
        "remembered_since": time.time(),
        "evicted_until": None,
    }
    return recorded(subject, rules, since, attacks, hours) | unknown | limits
