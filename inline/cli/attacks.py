"""`inline attacks`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from inline.attacks import words
from inline.attacks.record import Attack, Json
from inline.attacks.store import AttackStore, from_stored_form
from inline.attacks.why import Subject
from inline.cli._common import (
    JsonOption,
    RulesOption,
    SinceOption,
    optional_rules,
    print_json,
    since_time,
    warn,
)
from inline.cli._outputs import write_output
from inline.cli._render import headed
from inline.columns import columns
from inline.daemon.control_client import NotRunningError, ask
from inline.daemon.find_daemon import find_state_dir
from inline.errors import BadInputError
from inline.html.figures import compact, percent, size
from inline.rules import Rules
from inline.text import counted, printable
from inline.units import time_text

app = typer.Typer()


@app.callback(invoke_without_command=True)
def list_(
    context: typer.Context,
    since: SinceOption = None,
    target: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Only those on an address, a network or a host, by its name."),
    ] = None,
    rules: RulesOption = None,
    as_json: JsonOption = False,
) -> None:
    """List attacks, the oldest first. It works with the daemon down."""
    if context.invoked_subcommand:
        context.obj = rules, as_json
        return
    earliest = since_time(since)
    subject = None if target is None else _subject(target, rules)
    found = _attacks(rules, since=earliest)
    attacks = [
        each.to_json()
        for each in found
        if subject is None or subject.is_aimed_at_by(each) or subject.touches(each.target)
    ]
    if as_json:
        print_json(attacks)
    elif attacks:
        headings = ("Id", "Started", "Lasted", "Target", "Vector", "Peak/s", "Bits/s", "Stopped")
        print(*columns(headings, [_row(each) for each in attacks]), sep="\n")
    else:
        on = f" on {subject.text}" if subject else ""
        print(f"No attack{on} is on record" + (f" since {time_text(earliest)}." if since else "."))


@app.command()
def show(
    context: typer.Context,
    attack_id: Annotated[str, typer.Argument(metavar="ID", help="From the list; its beginning will do.")],
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="For --html. Default: the pipe, or else ID.html.")
    ] = None,
    html: Annotated[bool, typer.Option("--html", help="Write a page for a customer or an upstream.")] = False,
    rules: RulesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Tell one attack's story."""
    if file and not html:
        raise BadInputError(f"{printable(str(file))}: give one ID, and a FILE only with --html")
    found = _attacks(rules or context.obj[0], attack_id.strip().lower())
    if len(found) != 1:
        problem = f"{len(found)} attacks have an id that begins so" if found else "no attack has this id"
        raise BadInputError(f"{printable(attack_id)}: {problem}; `inline attacks` lists them")
    attack = found[0].to_json(with_timeline=True)
    if html:
        _write_page(attack, file)
    elif as_json or context.obj[1]:
        print_json(attack)
    else:
        print(*_story(attack), sep="\n")


def _subject(text: str, rules: Path | None) -> Subject:
    """Only a name needs the rules, which may be broken."""
    with suppress(BadInputError):
        return Subject.parse(text, Rules())
    return Subject.parse(text, optional_rules(rules))


def _attacks(rules: Path | None, prefix: str = "", since: float = 0) -> list[Attack]:
    state_dir, unsaved = find_state_dir(rules), None
    with suppress(NotRunningError):
        unsaved = ask(state_dir, "attacks")["attacks"]
    newer = None if unsaved is None else map(from_stored_form, unsaved)
    return AttackStore(state_dir).history(warn, newer, prefix=prefix, since=since)


def _row(attack: Json) -> tuple[str, ...]:
    stopped = percent(attack["dropped"] or attack["would_drop"], attack["packets"])
    by = "report-only" if attack["would_drop"] and not attack["dropped"] else ", ".join(attack["stopped_by"])
    return (
        attack["id"],
        time_text(attack["started"]),
        words.length(attack) + (" so far" if attack["ended"] is None else ""),
        words.victim(attack),
        attack["vector"],
        f"{attack['peak_packets_per_second']:,}",
        compact(attack["peak_bits_per_second"]),
        f"{stopped} ({by})" if by else stopped,
    )


def _story(attack: Json) -> Iterator[str]:
    yield printable(f"Attack {attack['id']}: {words.title(attack)}", 400)
    unit = words.unit(attack)
    blocks = {
        "Started": [f"{time_text(attack['started'])}; {words.detection(attack)}"],
        "Ended": [words.ending(attack)],
        "Lasted": [words.length(attack)],
        "Peak": [words.peak(attack)],
        "In all": [f"{counted(attack['packets'], unit)}, {size(attack['bytes'])}; {words.stopped(attack)}"],
        "Stopped by": [f"{reason} {count:,}" for reason, count in attack["stopped_by"].items()],
        "Service": words.health(attack) or ["how it fared was not measured"],
        "Clients": words.honest_cost(attack),
        "Senders": list(filter(None, [*words.senders(attack), words.senders_caveat(attack)]))
        if attack["senders"]
        else [],
        "Vectors": [
            f"{each['name']} on {words.vector_target(each)}, {counted(each['packets'], unit)}"
            + f": {each['detail']}" * bool(each["detail"])
            for each in attack["vectors"]
        ],
        "Filters": [words.filter_text(each) + " (in force)" * each["in_force"] for each in attack["filters"]],
        "Evidence": [path + " (since deleted)" * (not Path(path).exists()) for path in attack["evidence"]],
    }
    yield from headed(blocks)


def _write_page(attack: Json, path: Path | None) -> None:
    from inline.attacks.page import attack_page

    page = attack_page(attack)
    if path is None and not sys.stdout.isatty():
        typer.echo(page.encode())
        return
    path = path or Path(f"{attack['id']}.html")
    write_output(path, page)
    print(f"Wrote {path}.")
