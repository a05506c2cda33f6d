"""The options of `inline decisions`, and its dealings with the rules file, the daemon and the kernel."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from inline.cli._common import option_value, warn
from inline.daemon.control_client import NotRunningError, ask, running_daemon
from inline.daemon.find_daemon import find_state_dir
from inline.decisions import ipset_sync
from inline.decisions.editor import Editor, EditResult, Selection
from inline.decisions.host import own_addresses, ssh_client
from inline.decisions.model import Decision, DecisionType, session_id, site_name
from inline.decisions.needed_hosts import dependencies
from inline.decisions.prefix import Prefix
from inline.decisions.safeguards import Safeguards
from inline.errors import BadInputError, InlineError
from inline.rules import Rules, find_rules, parse_rules, read_rules_text
from inline.rules.values import parse_network
from inline.text import decode, printable, read_bytes
from inline.times import parse_duration

MAX_LIST_MIB = 256
MOST_WARNINGS = 10

TypeOption = Annotated[DecisionType, typer.Option("--type", case_sensitive=False, help="What they get.")]
DurationOption = Annotated[str, typer.Option(metavar="TIME", help="Such as 90s, 30m, 4h or 7d.")]
ReasonOption = Annotated[str, typer.Option(metavar="TEXT", help="Shown by `list` and `inline why`.")]
SiteOption = Annotated[str, typer.Option(metavar="HOST", help="For this site only, at the web gate.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Even if it blocks your own SSH connection.")]
OnlyType = Annotated[
    DecisionType | None, typer.Option("--type", case_sensitive=False, help="Only this type.")
]
OnlyOrigin = Annotated[str, typer.Option(help="Only this origin, such as manual, import or log.")]
OnlySite = Annotated[str, typer.Option(metavar="HOST", help="Only decisions for this one site.")]
OnlySession = Annotated[str, typer.Option(metavar="ID", help="Only this web session.")]


@contextmanager
def _as_bad_input() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise BadInputError(str(error)) from None


def selection_of(
    addresses: list[str] | None,
    session: str,
    kind: DecisionType | None = None,
    origin: str = "",
    site: str = "",
) -> Selection:
    with _as_bad_input():
        prefixes = tuple(Prefix.parse(address.strip()) for address in addresses or ())
        return Selection(prefixes, session_id(session), kind, origin, site_name(site))


def template_of(
    kind: DecisionType, duration: str, origin: str, reason: str, site: str, session: str = ""
) -> Decision:
    """A decision whose address, unless it is about a session, is still to be replaced."""
    seconds = option_value("--duration", duration, parse_duration)
    with _as_bad_input():
        return Decision.make(
            None if session else "::",
            kind,
            now=time.time(),
            seconds=seconds,
            origin=origin,
            reason=reason,
            site=site,
            session=session,
        )


def open_editor(given: Path | None, force: bool = False) -> Editor:
    return Editor(daemon_rules(given), warn, None if force else ssh_client())


def daemon_rules(given: Path | None) -> Rules:
    """The rules in force: those of the daemon that uses the store, or else those of the file."""
    daemon, state_dir = running_daemon(), find_state_dir(given)
    path = given or (daemon and daemon.rules_file) or find_rules(None)
    is_daemons = bool(daemon and daemon.rules_file and path and path.resolve() == daemon.rules_file.resolve())
    rules, text = Rules(), ""
    try:
        if path:
            rules = parse_rules(text := read_rules_text(path), str(path))
    except BadInputError as error:
        # A file that a reload has just refused must not stop an operator from lifting a block.
        if not is_daemons:
            raise
        warn(f"{str(error).splitlines()[0]}; going on without that file")
    if daemon and daemon.state_dir == state_dir:
        with suppress(InlineError):
            rules = _as_in_force(rules, text, ask(state_dir, "rules"))
    return rules.but(gateway=rules.gateway.but(state_dir=state_dir))


def _as_in_force(rules: Rules, text: str, in_force: dict[str, Any]) -> Rules:
    if in_force["text"] != text:
        rules = parse_rules(in_force["text"])
    if servers := tuple(map(parse_network, in_force["servers"])):
        rules = rules.with_servers(servers)
    return rules.reporting_only() if in_force["report_only"] else rules


def safeguards_of(rules: Rules, *, look_up: bool) -> Safeguards:
    needed = dependencies(rules, look_up=look_up)
    with suppress(OSError):
        return Safeguards(rules, own_addresses(), needed)
    return Safeguards(rules, (), needed)


def list_text(file: Path) -> tuple[str, str]:
    """The text and its name. A comment in a legacy encoding is no reason to refuse a list."""
    is_piped = str(file) == "-"
    source = "standard input" if is_piped else str(file)
    raw = read_bytes(sys.stdin.buffer if is_piped else file, source, MAX_LIST_MIB)
    return decode(raw, source, errors="replace"), source


def announce(editor: Editor, outcome: EditResult) -> None:
    """Put a stored change into effect: through the daemon, or in the sets that a dead one left."""
    changed = outcome.added + outcome.removed
    if not changed:
        return
    state_dir = editor.rules.gateway.state_dir
    try:
        status = ask(state_dir, "decisions_changed")
    except NotRunningError:
        if running_daemon():
            warn(f"the running Inline does not use {state_dir}, so it will not see this change")
        elif not _update_kernel(changed, outcome):
            warn("Inline is not running; the change is stored, and takes effect when it starts")
    except InlineError as error:
        warn(f"the change is stored, but {error}")
        _update_kernel(changed, outcome)
    else:
        if fault := status.get("store_fault") or status.get("kernel_fault"):
            warn(f"the change is stored, but may not be in force yet: {printable(fault, 400)}")


def _update_kernel(changed: list[Decision], outcome: EditResult) -> bool:
    with suppress(InlineError):
        if os.geteuid() == 0 and ipset_sync.update_if_present(changed, outcome.index, time.time()):
            warn("the daemon is not answering, so the kernel's sets were changed directly")
            return True
    return False


def warn_of_some(messages: list[str]) -> None:
    for message in messages[:MOST_WARNINGS]:
        warn(message)
    if len(messages) > MOST_WARNINGS:
        warn(f"and {len(messages) - MOST_WARNINGS:,} more like those")
