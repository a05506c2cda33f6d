"""Reads the kernel's sample of packets from nfnetlink_log. No packet waits for this reader.

A copy's log prefix is its weight and its role. Behind DNAT a copy shows only the inner address, and not every
kernel can attach conntrack's view of it. So a few new flows are also logged twice, before and after DNAT, and
the two copies, which have the same source, give the public address of an inner one.
"""

import errno
import socket
import struct
import time
from contextlib import suppress

from inline.engine.engine import Engine
from inline.engine.floods.guard import FloodGuard
from inline.engine.floods.sampling import AGAIN, DROPPED, FIRST, SAMPLED_BYTES
from inline.errors import InlineError
from inline.kernel.link_speed import megabits_of
from inline.kernel.netlink import MESSAGE, attribute, message, parts
from inline.kernel.nfqueue.messages import ABSENT, HEADER_SIZE, find_attribute, host16, host32
from inline.kernel.xdp.layout import Sample
from inline.throttle import Throttle
from inline.wire.address import Address
from inline.wire.packet import Packet

GROUP = 5500
BEFORE_DNAT = "public"
AFTER_DNAT = "inner"

NETLINK_NETFILTER = 12
SO_RCVBUFFORCE = 33
REQUEST_WITH_ANSWER = 5
# Message types, the attributes of a packet, and those of a configuration.
PACKET = 0x400
CONFIG = 0x401
OUT_INTERFACE = 5
PAYLOAD = 9
PREFIX = 10
COMMAND = 1
MODE = 2
BATCH_SIZE = 3
BATCH_TIMEOUT = 4
BIND = 1
COPY_PACKET = 2

BATCH_BYTES = 1 << 14
BATCH_CENTISECONDS = 2
# A second or so of the fullest sample. Older copies would only make the estimates late.
BUFFER_BYTES = 1 << 20
BATCHES_PER_TURN = 4
MAX_ADDRESSES = 4096
MAX_LINKS = 256
SPEED_SECONDS = 60  # a link may be renegotiated
UNKNOWN: Address = (0, 0)


def label(role: int, weight: int) -> str:
    return str(weight) if role == FIRST else f"{weight}:{role}"


class PacketLog:
    """Stands where the other workers have a `Queue`."""

    def __init__(self) -> None:
        self.received = 0
        self._socket = bind(GROUP, SAMPLED_BYTES)
        self._packet = Packet()
        self._untranslated: dict[tuple[Address, int], Address] = {}  # by the source and its port
        self._public: dict[Address, Address] = {}  # by the inner address
        self._copies: list[tuple[int, bytes, int, bool]] = []
        self._copies_wanted = 0
        self._speeds: dict[int, int] = {}  # of the links that lead to the hosts, by their indexes
        self._speed_checks = Throttle(SPEED_SECONDS)

    def fileno(self) -> int:
        return self._socket.fileno()

    def attach(self) -> None:
        self._socket = bind(GROUP, SAMPLED_BYTES)

    def detach(self) -> None:
        """Only one socket can have the group."""
        self._socket.close()

    def drain(self, engine: Engine) -> int:
        """Show the engine what is waiting, for one short turn, and return how much of it was unsolicited."""
        before = self.received
        now = time.monotonic_ns()
        engine.context.epoch = time.time_ns() - now
        for _ in range(BATCHES_PER_TURN):
            try:
                self._read_batch(engine, self._socket.recv(2 * BATCH_BYTES), now)
            except BlockingIOError:
                break
            except OSError as error:
                if error.errno != errno.ENOBUFS:  # after an overflow, what the buffer holds is still good
                    raise
        return self.received - before

    def read_dropped(self, engine: Engine, sample: Sample) -> None:
        """Take in the BPF program's copy of a packet that it dropped, which is as it came from the wire."""
        engine.reader.read(self._packet, sample.datagram, 0, len(sample.datagram))
        self._show(engine, sample.after_dnat(), sample.weight, self._packet.destination, sample.at, DROPPED)

    def start_sample(self, count: int) -> None:
        """Keep a copy of the next packets."""
        self._copies, self._copies_wanted = [], count

    def take_sample(self) -> list[tuple[int, bytes, int, bool]]:
        """Each packet's Unix time in nanoseconds, its first bytes, its size, and if it was dropped."""
        copies, self._copies, self._copies_wanted = self._copies, [], 0
        return copies

    def close(self) -> None:
        self._socket.close()

    def _read_batch(self, engine: Engine, data: bytes, now: int) -> None:
        at, received, has_link = 0, self.received, False
        while at + HEADER_SIZE <= len(data):
            end = at + max(host32(data, at), HEADER_SIZE)
            if host16(data, at + 4) == PACKET:
                prefix = find_attribute(data, at + HEADER_SIZE, end, PREFIX)
                payload = find_attribute(data, at + HEADER_SIZE, end, PAYLOAD)
                if prefix != ABSENT and payload != ABSENT:
                    text = data[prefix + 4 : prefix + host16(data, prefix) - 1].decode(errors="replace")
                    self._read_copy(engine, text, data[payload + 4 : payload + host16(data, payload)], now)
                    if self.received > received and not has_link:  # it was on its way to a host
                        self._note_link(
                            engine, data, find_attribute(data, at + HEADER_SIZE, end, OUT_INTERFACE)
                        )
                        has_link = True
            at = (end + 3) & ~3

    def _note_link(self, engine: Engine, data: bytes, attribute: int) -> None:
        index = 0 if attribute == ABSENT else int.from_bytes(data[attribute + 4 : attribute + 8])
        if index and len(self._speeds) < MAX_LINKS and self._speed_checks.allows(str(index)):
            self._speeds[index] = megabits_of(index)
            speeds = self._speeds.values()
            _guard_of(engine).set_link_speed(sum(speeds) if all(speeds) else 0)

    def _read_copy(self, engine: Engine, text: str, datagram: bytes, now: int) -> None:
        weight, _, role = text.partition(":")
        if weight.isdecimal() and role.isdecimal() and int(role) != AGAIN:
            # Of what is solicited, nothing is kept as evidence, and no public address is needed.
            engine.sample(datagram, 0, len(datagram), int(weight), UNKNOWN, now, int(role))
            return
        packet = self._packet
        engine.reader.read(packet, datagram, 0, len(datagram))
        if text == BEFORE_DNAT:
            if len(self._untranslated) >= MAX_ADDRESSES:
                self._untranslated.clear()
            self._untranslated[packet.source, packet.source_port] = packet.destination
        elif text == AFTER_DNAT:
            if len(self._public) >= MAX_ADDRESSES:
                self._public.clear()
            source = packet.source, packet.source_port
            if source in self._untranslated:
                self._public[packet.destination] = self._untranslated[source]
        elif weight.isdecimal():
            public = self._public.get(packet.destination, UNKNOWN)
            self._show(engine, datagram, int(weight), public, now, AGAIN if role else FIRST)

    def _show(
        self, engine: Engine, datagram: bytes, weight: int, public: Address, at: int, role: int
    ) -> None:
        self.received += 1
        engine.sample(datagram, 0, len(datagram), weight, public, at, role)
        # A name server's queries are its clients' business, and no evidence of a flood of another kind.
        if len(self._copies) < self._copies_wanted and not _guard_of(engine).is_query(self._packet):
            wall = at + time.time_ns() - time.monotonic_ns()
            self._copies.append((wall, datagram, self._packet.size, role == DROPPED))


def _guard_of(engine: Engine) -> FloodGuard:
    guard = engine.guards["floods"]
    assert isinstance(guard, FloodGuard)
    return guard


def bind(group: int, copied_bytes: int) -> socket.socket:
    settings = (
        attribute(COMMAND, bytes([BIND])),
        attribute(MODE, struct.pack("!IBx", copied_bytes, COPY_PACKET)),
        attribute(BATCH_SIZE, struct.pack("!I", BATCH_BYTES)),
        attribute(BATCH_TIMEOUT, struct.pack("!I", BATCH_CENTISECONDS)),
    )
    link = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER)
    with suppress(PermissionError):  # in a user namespace, where the usual buffer must do
        link.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, BUFFER_BYTES)
    link.send(message(CONFIG, REQUEST_WITH_ANSWER, struct.pack("!I", group) + b"".join(settings)))
    _, answer = next(parts(link.recv(2 * BATCH_BYTES), MESSAGE))
    if code := -struct.unpack_from("=i", answer)[0]:
        link.close()
        raise InlineError(
            f"NFLOG group {group} is in use by another program, or this one lacks CAP_NET_ADMIN"
            if code in (errno.EPERM, errno.EBUSY)
            else f"the kernel refused NFLOG group {group}; is the nfnetlink_log module available?"
        )
    link.setblocking(False)
    return link
