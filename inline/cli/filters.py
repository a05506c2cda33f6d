"""`inline filters`."""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from inline.cli._common import JsonOption, RulesOption, print_json, warn
from inline.cli._decisions import DurationOption, ReasonOption, daemon_rules
from inline.daemon.control_client import NotRunningError, ask, find_beacon
from inline.decisions.host import ssh_connection
from inline.engine.floods.filter import Match, filter_of
from inline.errors import BadInputError, InlineError
from inline.filters.lines import described, filter_lines
from inline.filters.safeguards import covers_ssh, warnings_about
from inline.filters.store import FilterStore, ManualFilter, operators_filters
from inline.kernel.firewall.filter_writer import FilterWriter
from inline.rules import Rules
from inline.rules.filters import MAX_FILTERS
from inline.rules.values import seconds
from inline.text import printable

LONGEST_SECONDS = 3650 * 86400
# The option for each key of a filter that is not spelt as the key is.
OPTIONS = {
    "ports": "--port",
    "source_ports": "--source-port",
    "tcp_flags": "--tcp-flags",
    "icmp_types": "--icmp-type",
}

app = typer.Typer(help="Drop or limit kinds of packet in the kernel.", no_args_is_help=True)
To = Annotated[str | None, typer.Option(metavar="NETWORK", help="The destination address or network.")]
From = Annotated[str | None, typer.Option("--from", metavar="NETWORK", help="The source.")]
Protocol = Annotated[str | None, typer.Option(metavar="NAME", help="Such as udp, tcp, icmp, gre or 47.")]
Ports = Annotated[
    list[str] | None, typer.Option("--port", "--ports", metavar="PORTS", help="Such as 80,27000-27100.")
]
SourcePorts = Annotated[
    list[str] | None, typer.Option("--source-port", "--source-ports", metavar="PORTS", help="Likewise.")
]
Length = Annotated[list[str] | None, typer.Option(metavar="BYTES", help="Of the IP datagram, such as 60-90.")]
TcpFlags = Annotated[list[str] | None, typer.Option(metavar="FLAGS", help="Such as 'syn,!ack'.")]
IcmpTypes = Annotated[list[str] | None, typer.Option("--icmp-type", metavar="TYPES", help="Such as 8.")]
Fragments = Annotated[bool, typer.Option("--fragments", help="Only fragments.")]


@app.command()
def add(
    to: To = None,
    source: From = None,
    protocol: Protocol = None,
    ports: Ports = None,
    source_ports: SourcePorts = None,
    length: Length = None,
    tcp_flags: TcpFlags = None,
    icmp_types: IcmpTypes = None,
    fragments: Fragments = False,
    limit: Annotated[int, typer.Option(metavar="RATE", help="Packets a second that still pass.")] = 0,
    duration: DurationOption = "4h",
    reason: ReasonOption = "",
    force: Annotated[bool, typer.Option("--force", help="Even if it covers your SSH connection.")] = False,
    rules: RulesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Add a manual filter, or give one with the same match a new limit and duration."""
    try:
        expires = math.ceil(time.time()) + seconds(1, LONGEST_SECONDS).check(duration)
    except ValueError as error:
        raise BadInputError(f"--duration {printable(duration, 40)}: {error}") from None
    keys = _keys(to, source, protocol, ports, source_ports, length, tcp_flags, icmp_types, fragments)
    table = _checked(keys | {"limit": limit, "reason": reason, "expires": expires})
    loaded = daemon_rules(rules)
    added = table.in_kernel(loaded.report_only)
    if not force and covers_ssh(added.filter.match, ssh_connection(), loaded.gateway.servers):
        raise BadInputError(
            "that filter covers your own SSH connection; nothing was changed. Add --force if you mean it"
        )

    def with_it(held: list[ManualFilter]) -> list[ManualFilter]:
        others = [each for each in held if each.in_kernel().id != added.id]
        if len(others) >= MAX_FILTERS:
            raise BadInputError(
                f"there are {MAX_FILTERS} manual filters, which is the most; delete one first"
            )
        return [*others, table]

    _change(loaded, with_it)
    for warning in warnings_about(added.filter, loaded):
        warn(warning)
    _report("Added", [added.to_json()], as_json)


@app.command("list")
def list_(rules: RulesOption = None, as_json: JsonOption = False) -> None:
    """Show the static, manual and automatic filters, and what each has dropped."""
    loaded = daemon_rules(rules)
    try:
        answer = ask(loaded.gateway.state_dir, "filters")
    except NotRunningError:
        manual = FilterStore(loaded.gateway.state_dir).read()
        found = [each.to_json() for each in operators_filters(loaded, manual, time.time())]
        warn("Inline is not running; these are the filters that it will start with")
    else:
        found = answer["filters"]
        if answer["store_fault"]:
            warn(printable(answer["store_fault"], 400))
    if as_json:
        print_json(found)
    else:
        print("\n".join(filter_lines(found, time.time()) or ["No filters."]))


@app.command()
def delete(
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="As `list` shows them.")] = None,
    to: To = None,
    source: From = None,
    protocol: Protocol = None,
    ports: Ports = None,
    source_ports: SourcePorts = None,
    length: Length = None,
    tcp_flags: TcpFlags = None,
    icmp_types: IcmpTypes = None,
    fragments: Fragments = False,
    everything: Annotated[bool, typer.Option("--all", help="Every manual filter.")] = False,
    rules: RulesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove manual filters: by id, or all that were added with these options, among others."""
    keys = _keys(to, source, protocol, ports, source_ports, length, tcp_flags, icmp_types, fragments)
    if not (ids or keys or everything):
        raise BadInputError("name a filter by its id or by options such as --to, or give --all")
    given = (filter_of(_checked(keys | {"expires": 0}), "manual").match if keys else Match()).to_json()

    def is_named(table: ManualFilter) -> bool:
        held = table.in_kernel()
        fields = held.filter.match.to_json()
        return (not ids or held.id in ids) and all(fields.get(name) == given[name] for name in given)

    def without_them(held: list[ManualFilter]) -> list[ManualFilter]:
        unknown = set(ids or ()) - {each.in_kernel().id for each in held}
        if unknown or not (everything or any(map(is_named, held))):
            which = f"has the id {printable(min(unknown), 40)}" if unknown else "matches"
            raise InlineError(
                f"no manual filter {which}; nothing was changed."
                " A static one is changed in the rules file, and an automatic one ends with its flood"
            )
        return [each for each in held if not is_named(each)]

    removed = _change(daemon_rules(rules), without_them)
    _report("Deleted", [each.in_kernel().to_json() for each in removed], as_json)


def _keys(
    to: str | None,
    source: str | None,
    protocol: str | None,
    ports: list[str] | None,
    source_ports: list[str] | None,
    length: list[str] | None,
    tcp_flags: list[str] | None,
    icmp_types: list[str] | None,
    fragments: bool,
) -> dict[str, Any]:
    """The options that were given, as a `[[filter]]` table has them."""
    lists = {
        "ports": ports,
        "source_ports": source_ports,
        "length": length,
        "tcp_flags": tcp_flags,
        "icmp_types": icmp_types,
    }
    keys: dict[str, Any] = {"to": to, "from": source, "protocol": protocol, "fragments": fragments or None}
    keys |= {name: ",".join(values).split(",") for name, values in lists.items() if values}
    return {name: value for name, value in keys.items() if value is not None}


def _checked(keys: dict[str, Any]) -> ManualFilter:
    try:
        return ManualFilter.model_validate(keys)
    except ValidationError as error:
        fault = error.errors()[0]
        subject = "that filter"
        if fault["loc"]:
            name = str(fault["loc"][0])
            subject = f"{OPTIONS.get(name, f'--{name}')} {printable(str(fault['input']), 60)}:"
        raise BadInputError(f"{subject} {fault['msg'].removeprefix('Value error, ')}") from None


def _change(rules: Rules, edit: Callable[[list[ManualFilter]], list[ManualFilter]]) -> list[ManualFilter]:
    """Store the edited list and put it into effect, or else change nothing. Returns the filters that went."""
    store, now = FilterStore(rules.gateway.state_dir), time.time()
    with store.locked():
        before = [each for each in store.read() if each.expires > now]
        after = edit(before)
        store.write(after)
        try:
            _put_into_effect(rules, after)
        except InlineError as error:
            if all(each in before for each in after):
                warn(f"the change is stored, but may not be in force yet: {error}")
            else:
                # A filter that the kernel refuses would keep every later one out too.
                store.write(before)
                with suppress(InlineError):
                    _put_into_effect(rules, before)
                raise InlineError(f"{error}; the filter was not added") from None
    return [each for each in before if each not in after]


def _put_into_effect(rules: Rules, manual: list[ManualFilter]) -> None:
    """Through the daemon, or in the chains that a dead one left."""
    state_dir = rules.gateway.state_dir
    try:
        ask(state_dir, "filters_changed")
    except NotRunningError:
        if find_beacon():
            warn(f"the running Inline does not use {state_dir}, so it will not see this change")
        elif _write_directly(rules, manual):
            warn("Inline is not running, so the chains that it left were changed directly")
        else:
            warn("Inline is not running; the change is stored, and takes effect when it starts")


def _write_directly(rules: Rules, manual: list[ManualFilter]) -> bool:
    writer = FilterWriter()
    with suppress(InlineError):
        if os.geteuid() == 0 and writer.finds_chains():
            writer.fit(rules.gateway.servers)
            return writer.sync(operators_filters(rules, manual, time.time()))
    return False


def _report(verb: str, filters: list[dict[str, Any]], as_json: bool) -> None:
    if as_json:
        print_json(filters)
        return
    for each in filters:
        print(f"{verb}: {described(each, time.time())}")
