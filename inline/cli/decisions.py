"""`inline decisions`."""

import dataclasses
import json
import sys
import time
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from inline.cli._common import JsonOption, RulesOption, SinceOption, print_json, since_time, warn
from inline.cli._decision_lines import described, is_overruled, log_table, table
from inline.cli._decisions import (
    DurationOption,
    ForceOption,
    OnlyOrigin,
    OnlySession,
    OnlySite,
    OnlyType,
    ReasonOption,
    SiteOption,
    TypeOption,
    announce,
    list_text,
    open_editor,
    safeguards_of,
    selection_of,
    template_of,
    warn_of_some,
)
from inline.decisions.editor import Editor, Selection
from inline.decisions.index import DecisionIndex
from inline.decisions.lists.reader import MAX_FAULTS, Given, read_list
from inline.decisions.log import LogEntry
from inline.decisions.model import IMPORT, MANUAL, Decision, DecisionType
from inline.decisions.nat64 import Translations
from inline.decisions.paused_gc import few_collections
from inline.decisions.safeguards import Refusal
from inline.errors import BadInputError, InlineError
from inline.rules.decisions import allow_is_for_clients
from inline.rules.filters import filter_instead_of_block

app = typer.Typer(no_args_is_help=True)
Addresses = Annotated[
    list[str] | None, typer.Argument(metavar="[ADDRESS]...", help="IPv4 or IPv6 addresses or networks.")
]
MOST_LINES = 10
MOST_FAULTS = 1000  # more than anybody would fix by hand


@app.callback()
def _prepare(context: typer.Context) -> None:
    """Allow, challenge, deny or block addresses at run time."""
    context.with_resource(few_collections)


@app.command()
def add(
    addresses: Addresses = None,
    kind: TypeOption = DecisionType.BLOCK,
    duration: DurationOption = "4h",
    reason: ReasonOption = "",
    site: SiteOption = "",
    session: Annotated[str, typer.Option(metavar="ID", help="A web session, instead of an address.")] = "",
    force: ForceOption = False,
    rules: RulesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make a decision. An allow also lifts the decisions inside it."""
    named = selection_of(addresses, session)
    if bool(named.addresses) == bool(session):
        raise BadInputError("name an address or a network, or else a --session")
    template = template_of(kind, duration, MANUAL, reason, site, session)
    wanted = [template._replace(address=address) for address in named.addresses] or [template]
    editor = open_editor(rules, force)
    outcome = editor.add(wanted)
    announce(editor, outcome)
    now, safeguards = time.time(), safeguards_of(editor.rules, look_up=False)
    for decision in outcome.added:
        if is_overruled(decision, outcome.index, now):
            warn(f"{decision.subject} is allowed, so this has no effect until that allow is gone")
        elif safeguards.allows_a_server(decision):
            warn(allow_is_for_clients(decision.subject))
        elif harm := safeguards.harm(decision):
            warn(f"{decision.subject} {safeguards.explain(decision)}")
            if harm is Refusal.SERVER and decision.type is DecisionType.BLOCK and decision.for_packets:
                warn(filter_instead_of_block(decision.subject))
    if kind is not DecisionType.ALLOW and not (editor.rules.http or wanted[0].for_packets):
        warn("only the web gate acts on this decision, and the rules have no [http]")
    elif kind is DecisionType.BLOCK and editor.rules.only_reports(editor.rules.decisions):
        warn("report_only is on, so the kernel counts this block's packets and lets them pass")
    if as_json:
        _print_objects(outcome.added)
    else:
        _print_lines("Added", outcome.added)
        _print_lines("Lifted", outcome.removed)


@app.command("list")
def list_(
    addresses: Addresses = None,
    kind: OnlyType = None,
    origin: OnlyOrigin = "",
    site: OnlySite = "",
    session: OnlySession = "",
    rules: RulesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the run-time decisions in force, or those that touch some addresses."""
    index, found = _find(open_editor(rules), selection_of(addresses, session, kind, origin, site))
    if as_json:
        _print_objects(found)
    else:
        print("\n".join(table(found, index, time.time())) if found else "No run-time decisions.")


@app.command()
def delete(
    addresses: Addresses = None,
    kind: OnlyType = None,
    origin: OnlyOrigin = "",
    site: OnlySite = "",
    session: OnlySession = "",
    everything: Annotated[bool, typer.Option("--all", help="Every run-time decision.")] = False,
    force: ForceOption = False,
    rules: RulesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove the decisions for, or inside, some addresses, or all that match the options."""
    selection = selection_of(addresses, session, kind, origin, site)
    if selection == Selection() and not everything:
        raise BadInputError("name an address, or give --type, --origin, --site, --session or --all")
    editor = open_editor(rules, force)
    outcome = editor.delete(selection)
    announce(editor, outcome)
    now = time.time()
    for address in selection.addresses:
        for left in outcome.index.about(address, now):
            warn(f"{address} is still under: {described(left, now)}, from {left.origin}")
        if listed := outcome.index.global_lists.type_of(address):
            warn(f"{address} is still under decisions.{listed} in the rules file")
    for origin in sorted({each.origin for each in outcome.removed if each.is_from_feed}):
        warn(f"{origin} puts back what it still lists at its next refresh; an allow would last")
    if as_json:
        _print_objects(outcome.removed)
    else:
        _print_lines("Deleted", outcome.removed)
    if not outcome.removed and not everything:
        raise InlineError("no run-time decision matches")


@app.command("import")
def import_(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A list or an export; - is standard input.")],
    kind: Annotated[
        DecisionType | None,
        typer.Option("--type", case_sensitive=False, help="Default: what the list says, or else block."),
    ] = None,
    duration: Annotated[
        str, typer.Option(metavar="TIME", help="Such as 4h or 7d. Default: what the list says, or else 4h.")
    ] = "",
    reason: ReasonOption = "",
    site: SiteOption = "",
    name: Annotated[str, typer.Option(help="Names the list: its origin becomes import:NAME.")] = "",
    replace: Annotated[bool, typer.Option("--replace", help="Delete what this list no longer has.")] = False,
    skip_invalid: Annotated[bool, typer.Option("--skip-invalid", help="Only warn of bad lines.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Even against you, a server, or what this gateway needs.")
    ] = False,
    rules: RulesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make decisions from a list of addresses, all or nothing."""
    origin = f"{IMPORT}:{name}" if name else IMPORT
    template = template_of(kind or DecisionType.BLOCK, duration or "4h", origin, reason, site)
    terms = {Given.NAME: name, Given.TYPE: kind, Given.DURATION: duration, Given.SITE: site}
    given = Given(sum(term.value for term, value in terms.items() if value))
    editor = open_editor(rules, force)
    text, source = list_text(file)
    found = read_list(text, source, template, given, MAX_FAULTS if skip_invalid else MOST_FAULTS)
    if found.faults and not skip_invalid:
        summary = f"nothing was imported; fix the {len(found.faults):,} bad, or add --skip-invalid"
        raise BadInputError("\n".join([*found.faults[:MOST_LINES], summary]))
    warn_of_some(found.notes + found.faults)
    listed = found.decisions
    if not listed and (replace or text.strip() != "[]"):
        raise BadInputError(f"{source}: holds no address; nothing was changed")
    safeguards = safeguards_of(editor.rules, look_up=True)
    harmful = {} if force else dict.fromkeys(filter(safeguards.harm, listed))
    warn_of_some([f"skipped {each.subject}, which {safeguards.explain(each)}" for each in harmful])
    warn_of_some([allow_is_for_clients(each.subject) for each in listed if safeguards.allows_a_server(each)])
    harmless = [each for each in listed if each not in harmful]
    outcome = editor.add(harmless, replacing=template.origin if replace else "", action="imported")
    announce(editor, outcome)
    skipped = len(listed) - len(outcome.added)
    counts = {"imported": len(outcome.added), "skipped": skipped, "removed": len(outcome.removed)}
    if as_json:
        print_json(counts | {"invalid": len(found.faults)})
    else:
        print(", ".join(f"{what} {count:,}" for what, count in counts.items()).capitalize() + ".")


@app.command()
def export(
    kind: OnlyType = None,
    origin: OnlyOrigin = "",
    site: OnlySite = "",
    plain: Annotated[
        bool, typer.Option("--plain", help="Only addresses, one a line; of blocks, unless --type is given.")
    ] = False,
    rules: RulesOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="The default, which loses nothing.")] = False,
) -> None:
    """Print the run-time decisions in a form that `import` reads."""
    if plain and as_json:
        raise BadInputError("give --plain or --json, not both")
    kind = kind or (DecisionType.BLOCK if plain else None)
    _, found = _find(open_editor(rules), selection_of(None, "", kind, origin, site))
    if plain:
        # A site's decision must not come back as one for every site.
        addresses = {each.address for each in found if each.address and (site or not each.site)}
        sys.stdout.writelines(f"{address}\n" for address in sorted(addresses))
    else:
        _print_objects(found)


@app.command()
def log(
    addresses: Addresses = None,
    kind: OnlyType = None,
    origin: OnlyOrigin = "",
    site: OnlySite = "",
    session: OnlySession = "",
    since: SinceOption = None,
    last: Annotated[int | None, typer.Option(min=1, metavar="COUNT", help="Only the latest so many.")] = None,
    rules: RulesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show who added, imported or deleted which decision or filter, and when."""
    selection, now = selection_of(addresses, session, kind, origin, site), time.time()
    entries = open_editor(rules).read_log(selection, since_time(since), last)
    if as_json:
        _print_objects(entries)
    else:
        print("\n".join(log_table(entries, now)) if entries else "The log has no such entry.")


def _find(editor: Editor, selection: Selection) -> tuple[DecisionIndex, list[Decision]]:
    clients = map(Translations(editor.rules).inner, selection.addresses)
    selection = dataclasses.replace(
        selection, addresses=[*selection.addresses, *chain.from_iterable(clients)]
    )
    index = editor.read(() if selection.session else selection.addresses)
    found = [decision for decision in index if selection.holds(decision, or_wider=True)]
    return index, sorted(found, key=lambda each: (each.address or (), *each.key[1:]))


def _print_objects(objects: list[Decision] | list[LogEntry]) -> None:
    """One to a line, so that grep works as well as jq."""
    print("[" + ",\n ".join(json.dumps(each.to_json()) for each in objects) + "]")


def _print_lines(verb: str, decisions: list[Decision]) -> None:
    now = time.time()
    for decision in decisions[:MOST_LINES]:
        print(f"{verb}: {described(decision, now)}")
    if len(decisions) > MOST_LINES:
        print(f"{verb}: {len(decisions) - MOST_LINES:,} more")
