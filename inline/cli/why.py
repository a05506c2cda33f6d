"""`inline why`."""

import time
from typing import Annotated

import typer

from inline.cli._common import JsonOption, RulesOption, print_json
from inline.cli._control import ask_daemon
from inline.cli._render import why_lines
from inline.errors import BadInputError
from inline.rules.values import parse_network
from inline.text import printable


def command(
    address: Annotated[str, typer.Argument(metavar="ADDRESS", help="A client's IPv4 or IPv6 address.")],
    rules: RulesOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show an address's decisions, and when and why it was limited."""
    try:
        network = parse_network(address)
    except ValueError:
        raise BadInputError(f"{printable(address)} is not an IPv4 or IPv6 address") from None
    plain = network.network_address if network.num_addresses == 1 else network
    why = ask_daemon(rules, "why", address=str(plain))
    if as_json:
        print_json(why)
    else:
        print(*why_lines(why, time.time()), sep="\n")
