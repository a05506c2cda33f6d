"""The `[tcp]` table and its timeouts."""

import re
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import Annotated, Any, Self

from pydantic import field_serializer, model_validator

from inline.rules.filters import Span, parse_span
from inline.rules.section import Section, key
from inline.rules.values import Flag, Kind, one_of, seconds, whole

MAX_ENTRIES = 50_000_000
MAX_RATE = 10_000_000
EVERY_PORT = Span(1, 65535)


class Mode(IntEnum):
    """IPVS's four modes, which every defence takes."""

    OFF = 0
    AUTO = 1
    TRIGGERED = 2  # automatic, and on now
    ALWAYS = 3


def spans_of(ports: Iterable[int]) -> list[Span]:
    """The fewest ranges that hold just these ports."""
    listed = bytearray(EVERY_PORT.last + 1)
    for port in ports:
        listed[port] = 1
    return [Span(run.start(), run.end() - 1) for run in re.finditer(b"\1+", listed)]


def written_ports(ports: Iterable[int]) -> str | list[int | str]:
    """As a rules file spells them."""
    written: list[int | str] = []
    for span in spans_of(ports):
        if span == EVERY_PORT:
            return "all"
        written += [str(span)] if span.last - span.first > 1 else sorted(set(span))
    return written


def _ports(value: Any) -> tuple[int, ...]:
    ports: list[int] = []
    for first, last in sorted(map(_port_span, value if isinstance(value, list | tuple) else [value])):
        ports += range(max(first, ports[-1] + 1) if ports else first, last + 1)
    return tuple(ports)


def _port_span(value: Any) -> Span:
    if isinstance(value, str) and value.strip().lower() == "all":
        return EVERY_PORT
    try:
        span = parse_span(int(value) if isinstance(value, float) and value.is_integer() else value)
    except ValueError as error:
        raise ValueError(str(error) or f"{value!r:.20} is neither") from None
    if span.first == 0:
        raise ValueError("0 is no port")
    return span


Ports = Annotated[
    tuple[int, ...],
    Kind(
        '"all", or a list of ports from 1 to 65535 and of ranges such as "27000-27100"',
        _ports,
        {"type": ["array", "string", "integer"], "items": {"type": ["integer", "string"]}},
    ),
]
Defence = Annotated[Mode, one_of(Mode)]
Timeout = Annotated[int, seconds(1, 7 * 86400)]
Size = Annotated[int, whole(16, MAX_ENTRIES)]
Count = Annotated[int, whole(1, MAX_ENTRIES)]
Rate = Annotated[int, whole(0, MAX_RATE)]


class Timeouts(Section):
    """How long an entry lasts in each state. Losing an entry never drops a packet."""

    synrecv: Timeout = key(10, "After the client's SYN.")
    synack: Timeout = key(10, "After the server's SYN-ACK, under `secure_tcp`.")
    synsent: Timeout = key(120, "After a SYN from the server.")
    established: Timeout = key(900, "After the handshake.")
    finwait: Timeout = key(120, "After the server closed its half.")
    closewait: Timeout = key(60, "After the client closed its half.")
    lastack: Timeout = key(30, "Does nothing: IPVS's tables never enter LAST_ACK.")
    timewait: Timeout = key(120, "After both halves closed.")
    close: Timeout = key(10, "After a reset.")
    listen: Timeout = key(120, "Does nothing: IPVS's tables never enter LISTEN.")
    udp: Timeout = key(300, "Does nothing: UDP is not tracked.")
    icmp: Timeout = key(60, "Does nothing: ICMP is not tracked.")

    def warnings(self) -> Iterator[str]:
        for name in ("lastack", "listen", "udp", "icmp"):
            if name in self.model_fields_set:
                yield f"tcp.timeouts.{name} has no effect, because no entry is ever in that state"


class TcpRules(Section):
    report_only: Flag | None = key(None, "Overrides the top-level key for TCP.")
    ports: Ports = key((53, 80, 443), "The protected TCP ports.")

    max_half_open: Count = key(
        1024,
        "Unfinished handshakes at one service, host or network that switch its defences on."
        " Use half of the server's backlog.",
    )
    calm_half_open: Count | None = key(
        None, "They switch off below this many. Default: half of `max_half_open`."
    )
    hold: Annotated[int, seconds(1, 3600)] = key(10, "How long a service must stay calm before they do.")
    syn_retry: Defence = key(Mode.AUTO, "An unknown client must repeat its SYN.")
    syn_challenge: Defence = key(
        Mode.AUTO,
        "An unknown client can also prove itself by answering a challenge, which takes one round trip."
        " Left out, it is off if `syn_retry` is.",
    )
    challenges_per_second: Rate = key(5000, "Challenges to the first SYNs of strangers; 0 is none.")
    spare_syns_per_second: Rate = key(
        10_000, "Repeats that may pass beyond `max_half_open`, while the server answers them all; 0 is none."
    )
    syn_retry_table_size: Size = key(
        1_048_576, "Dropped SYNs remembered, at 8 bytes each. Allow for two seconds of flood.", restart=True
    )
    known_good_size: Size = key(65_536, "Sources remembered for a proven handshake.", restart=True)
    known_good_timeout: Timeout = key(86_400, "How long a proven handshake makes its source known-good.")
    known_good_budget: Rate = key(
        64, "Handshakes that a known-good source may leave unfinished; 0 trusts nobody."
    )
    syn_proxy: Defence = key(Mode.OFF, "The kernel answers SYNs with cookies, in the server's place.")
    syn_proxy_mss: Annotated[int, whole(536, 65495)] = key(
        1460, "The servers' segment size over IPv4; IPv6 gets 20 less."
    )
    syn_proxy_window_scale: Annotated[int, whole(0, 14)] = key(7, "The servers' window scale.")

    symmetric: Flag = key(False, "Replies always cross this gateway, so no handshake is taken on trust.")
    drop_strays: Flag = key(True, "During an attack, drop packets that belong to no connection.")
    strays_per_second: Rate = key(500, "Such packets, at one service, that are an attack; 0 is no limit.")
    max_open_per_client: Rate = key(0, "Open connections from one address or /64; 0 is no cap.")
    connections_per_second: Rate = key(0, "Finished handshakes from one prefix; 0 is no limit.")
    connection_burst: Count = key(
        32, "Connections that a prefix may open at once, if that is more than a second's worth."
    )
    ipv4_prefix_length: Annotated[int, whole(1, 32)] = key(24, "IPv4 clients in one prefix share that limit.")
    ipv6_prefix_length: Annotated[int, whole(1, 128)] = key(56, "IPv6 clients in one prefix share it too.")

    max_table_size: Size = key(262_144, "Connections tracked.", restart=True)
    amemthresh: Annotated[int, whole(0, MAX_ENTRIES)] | None = key(
        None,
        "The table is under pressure when half-open entries leave fewer than this many."
        " Default: a quarter of it.",
    )
    am_droprate: Rate = key(10, "`drop_packet` in mode 3 drops one new connection in this many.")
    drop_entry: Defence = key(Mode.AUTO, "Under pressure, forget half-open and idle entries at random.")
    drop_packet: Defence = key(Mode.AUTO, "Under pressure, drop a share of new connections.")
    secure_tcp: Defence = key(Mode.AUTO, "Under pressure, only a proven handshake establishes an entry.")
    timeouts: Timeouts = key(Timeouts(), "IPVS's twelve timeouts, without `timeout_`.")

    @field_serializer("ports")
    def _written_ports(self, ports: tuple[int, ...]) -> str | list[int | str]:
        return written_ports(ports)

    def overridden(self, changes: dict[str, Any]) -> Self:
        if "max_half_open" in changes:  # the table's own calm level was meant for another limit
            changes = {"calm_half_open": None} | changes
        return self.but(**changes)._settled()

    @model_validator(mode="after")
    def _keys_fit_together(self) -> Self:
        return self._settled()

    def _settled(self) -> Self:
        """A file that switches `syn_retry` off, and names no challenge, means that no SYN is dropped."""
        if "syn_challenge" not in self.model_fields_set:
            object.__setattr__(self, "syn_challenge", Mode.OFF if self.syn_retry is Mode.OFF else Mode.AUTO)
        if (self.calm_half_open or 0) > self.max_half_open:
            raise ValueError(
                f"has calm_half_open = {self.calm_half_open}, above max_half_open = {self.max_half_open};"
                " the level that ends a defence cannot be above the one that starts it"
            )
        return self

    def warnings(self) -> Iterator[str]:
        if (self.amemthresh or 0) > self.max_table_size:
            yield "tcp.amemthresh is above max_table_size, so the table is under pressure even when empty"
        if self.drop_packet is Mode.ALWAYS and self.am_droprate == 1:
            yield "tcp.drop_packet = 3 with am_droprate = 1 refuses every new connection"
