"""`inline why`."""

import time
from contextlib import suppress
from typing import Annotated

import typer

from inline.cli._common import JsonOption, RulesOption, print_json
from inline.cli._control import ask_daemon
from inline.cli._render import why_lines
from inline.errors import BadInputError
from inline.rules.values import parse_network
from inline.text import printable
from inline.web.denial_references import Reference


def command(
    address: Annotated[
        str,
        typer.Argument(
            metavar="ADDRESS", help="An IPv4 or IPv6 address, or the reference that a denied visitor quotes."
        ),
    ],
    rules: RulesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show an address's decisions, and when and why it was limited."""
    denial = None
    with suppress(ValueError):
        address, denial = (
            str(Reference.parse(address).address),
            ask_daemon(rules, "explain", reference=address),
        )
    try:
        network = parse_network(address)
    except ValueError as error:
        cause = str(error) or "is not an IPv4 or IPv6 address, nor a denied visitor's reference"
        raise BadInputError(f"{printable(address)}: {cause}") from None
    plain = network.network_address if network.num_addresses == 1 else network
    why = ask_daemon(rules, "why", address=str(plain))
    if as_json:
        print_json(why | ({"denial": denial} if denial else {}))
        return
    if denial:
        explanation = printable(denial["explanation"], 600)
        print(f"At {denial['time']} the gate denied {address} ({denial['decision']}): {explanation}.")
    print(*why_lines(why, time.time()), sep="\n")
