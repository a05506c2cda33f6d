"""Every guard, registered once. The engine, the workers, the queue numbers and `status` follow this table."""

from collections.abc import Callable
from typing import Final, NamedTuple

from inline.engine.dns.guard import DnsGuard
from inline.engine.floods.guard import FloodGuard
from inline.engine.guard import ANY_PROTOCOL, Context, Guard
from inline.engine.tcp.guard import TcpGuard
from inline.rules import Rules
from inline.wire.packet import TCP, UDP


class GuardType(NamedTuple):
    make: Callable[[Context, Rules], Guard]
    protocol: int  # of the packets that it is shown


# By the rules' table that switches each on. A new one goes last: the order gives the queue numbers.
GUARDS: Final = {
    "dns": GuardType(DnsGuard, UDP),
    "tcp": GuardType(TcpGuard, TCP),
    "floods": GuardType(FloodGuard, ANY_PROTOCOL),
}


def guards_in(rules: Rules) -> list[str]:
    """The names of the guards that these rules switch on."""
    return [name for name in GUARDS if getattr(rules, name)]
