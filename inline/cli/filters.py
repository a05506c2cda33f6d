"""`inline filters`."""

import functools
import inspect
import math
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from inline.cli._common import JsonOption, RulesOption, option_value, print_json, warn
from inline.cli._decisions import DurationOption, ReasonOption, daemon_rules
from inline.daemon.control_client import NotRunningError, ask, running_daemon
from inline.decisions.host import ssh_connection
from inline.engine.floods.filter import filter_of
from inline.errors import BadInputError, InlineError
from inline.filters.lines import described, filter_lines
from inline.filters.safeguards import covers_ssh, warnings_about
from inline.filters.store import LONGEST_SECONDS, FilterStore, ManualFilter, operators_filters
from inline.kernel.firewall.filter_writer import finds_chains, write_filters
from inline.rules import Rules
from inline.rules.filters import FilterRules
from inline.rules.values import seconds
from inline.text import printable

# The option for each key of a filter that is not spelt as the key is.
OPTIONS = {
    "ports": "--port",
    "source_ports": "--source-port",
    "tcp_flags": "--tcp-flags",
    "icmp_types": "--icmp-type",
}
LIST_COMMA = re.compile(r",(?!0\d)")  # 27,015 is no list of two

app = typer.Typer(help="Drop or limit kinds of packet in the kernel.", no_args_is_help=True)
Several = list[str] | None


def _match_keys(
    to: Annotated[str | None, typer.Option(metavar="NETWORK", help="The destination.")] = None,
    source: Annotated[str | None, typer.Option("--from", metavar="NETWORK", help="The source.")] = None,
    protocol: Annotated[str | None, typer.Option(metavar="NAME", help="Such as udp, tcp, gre or 47.")] = None,
    ports: Annotated[
        Several, typer.Option("--port", "--ports", metavar="PORTS", help="Such as 80,27000-27100.")
    ] = None,
    source_ports: Annotated[
        Several, typer.Option("--source-port", "--source-ports", metavar="PORTS", help="Likewise.")
    ] = None,
    length: Annotated[Several, typer.Option(metavar="BYTES", help="Of the IP datagram, as 60-90.")] = None,
    tcp_flags: Annotated[Several, typer.Option(metavar="FLAGS", help="Such as 'syn,!ack'.")] = None,
    icmp_types: Annotated[Several, typer.Option("--icmp-type", metavar="TYPES", help="Such as 8.")] = None,
    fragments: Annotated[bool, typer.Option("--fragments", help="Only fragments.")] = False,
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
    keys |= {name: LIST_COMMA.split(",".join(values)) for name, values in lists.items() if values}
    return {name: value for name, value in keys.items() if value is not None}


def _with_match_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options of `_match_keys` in place of its first parameter, which gets the result."""
    shared = inspect.signature(_match_keys).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def joined(**given: Any) -> None:
        command(_match_keys(**{name: given.pop(name) for name in shared}), **given)

    # Typer reads both.
    joined.__signature__ = inspect.Signature([*shared.values(), *own])  # type: ignore[attr-defined]
    joined.__annotations__ = _match_keys.__annotations__ | command.__annotations__
    return joined


@app.command()
@_with_match_options
def add(
    keys: dict[str, Any],
    limit: Annotated[int, typer.Option(metavar="RATE", help="Packets a second that still pass.")] = 0,
    duration: DurationOption = "4h",
    reason: ReasonOption = "",
    force: Annotated[bool, typer.Option("--force", help="Even if it covers your SSH connection.")] = False,
    rules: RulesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Add a manual filter, or give one with the same match a new limit and duration."""
    now = time.time()
    expires = math.ceil(now) + option_value("--duration", duration, seconds(1, LONGEST_SECONDS).check)
    manual = ManualFilter(
        _checked(keys | {"limit": limit, "reason": printable(reason, len(reason))}), expires
    )
    loaded = daemon_rules(rules)
    added = manual.in_kernel(loaded.report_only)
    if not force and covers_ssh(added.filter.match, ssh_connection(), loaded.gateway.servers):
        raise BadInputError(
            "that filter covers your own SSH connection; nothing was changed. Add --force if you mean it"
        )
    store = FilterStore(loaded.gateway.state_dir, warn)
    replaced = store.add(manual)
    try:
        _put_into_effect(loaded, store)
    except InlineError as error:
        # A filter that the kernel refuses would keep every later one out too.
        store.delete(lambda each: each.id == manual.id)
        for each in replaced:
            store.add(each)
        with suppress(InlineError):
            _put_into_effect(loaded, store)
        raise InlineError(f"{error}; the filter was not added") from None
    for warning in warnings_about(added.filter, loaded):
        warn(warning)
    _report("Added", [added.to_json()], now, as_json)


@app.command("list")
def list_(rules: RulesOption = None, as_json: JsonOption = False) -> None:
    """Show the static, manual and automatic filters, and what each has dropped."""
    loaded = daemon_rules(rules)
    try:
        answer = ask(loaded.gateway.state_dir, "filters")
    except NotRunningError:
        manual = FilterStore(loaded.gateway.state_dir, warn).read()
        found = [each.to_json() for each in operators_filters(loaded, manual)]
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
@_with_match_options
def delete(
    keys: dict[str, Any],
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="As `list` shows them.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every manual filter.")] = False,
    rules: RulesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove manual filters: by id, or all that were added with these options, among others."""
    if not (ids or keys or everything):
        raise BadInputError("name a filter by its id or by options such as --to, or give --all")
    given = filter_of(_checked(keys), "manual").match.to_json() if keys else {}

    def is_named(held: ManualFilter) -> bool:
        fields = held.in_kernel().filter.match.to_json()
        return (not ids or held.id in ids) and all(fields.get(name) == given[name] for name in given)

    loaded = daemon_rules(rules)
    store = FilterStore(loaded.gateway.state_dir, warn)
    unknown = set(ids or ()) - {each.id for each in store.read()}
    removed = [] if unknown else store.delete(is_named)
    if not (removed or everything) or unknown:
        which = f"has the id {printable(min(unknown), 40)}" if unknown else "matches"
        raise InlineError(
            f"no manual filter {which}; nothing was changed."
            " A static one is changed in the rules file, and an automatic one ends with its flood"
        )
    try:
        _put_into_effect(loaded, store)
    except InlineError as error:
        warn(f"the change is stored, but may not be in force yet: {error}")
    _report("Deleted", [each.in_kernel().to_json() for each in removed], time.time(), as_json)


def _checked(keys: dict[str, Any]) -> FilterRules:
    try:
        return FilterRules.model_validate(keys)
    except ValidationError as error:
        fault = error.errors()[0]
        subject = "that filter"
        if fault["loc"]:
            name = str(fault["loc"][0])
            subject = f"{OPTIONS.get(name, f'--{name}')} {printable(str(fault['input']), 60)}:"
        raise BadInputError(f"{subject} {fault['msg'].removeprefix('Value error, ')}") from None


def _put_into_effect(rules: Rules, store: FilterStore) -> None:
    """Through the daemon, or in the chains that a dead one left."""
    state_dir = rules.gateway.state_dir
    try:
        ask(state_dir, "filters_changed")
    except NotRunningError:
        if running_daemon():
            warn(f"the running Inline does not use {state_dir}, so it will not see this change")
        elif _write_directly(rules, store.read()):
            warn("Inline is not running, so the chains that it left were changed directly")
        else:
            warn("Inline is not running; the change is stored, and takes effect when it starts")


def _write_directly(rules: Rules, manual: list[ManualFilter]) -> bool:
    with suppress(InlineError):
        if os.geteuid() == 0 and finds_chains():
            write_filters(rules, operators_filters(rules, manual))
            return True
    return False


def _report(verb: str, filters: list[dict[str, Any]], now: float, as_json: bool) -> None:
    if as_json:
        print_json(filters)
        return
    for each in filters:
        print(f"{verb}: {described(each, now)}")
