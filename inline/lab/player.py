"""Sends a script through the lab's gateway on the capture's own schedule, and sees what comes out."""

import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from socket import IPPROTO_TCP, IPPROTO_UDP

from inline.engine.outcome import ACCEPT, DROP, SLIP
from inline.errors import InlineError
from inline.kernel.nfqueue.counters import QUEUES_FILE
from inline.lab.gateway import VERDICTS, Inline
from inline.lab.link import Link, parts
from inline.lab.network import Lab
from inline.lab.script import MTU, Scheduled, Script
from inline.units import SECOND

# No capture is mapped here, so real clients can use these while one plays.
BYSTANDERS = "203.0.113.0/24"
LEAD_IN = SECOND // 20
SHORTEST_SLEEP = SECOND // 5000
LONGEST_VERDICT = 30 * SECOND
# A packet from a second's last instant cannot help being judged in the next.
GRACE = SECOND // 200
TAKE_EVERY = 256
LISTED_FAULTS = 3
TRUNCATED_RESPONSE = 0x82

# Both ends, and the DNS id.
_Exchange = tuple[frozenset[bytes], bytes]


@dataclass
class Playback:
    """Each list has one entry for each packet."""

    verdicts: list[int]
    sizes: list[int]  # of what arrived: the packet, its slip or nothing
    late: int  # packets that may have been judged in a later second than the capture's
    reasons: dict[str, int]
    faults: list[str]  # Inline fails open, so unless they are told they look like rules that stop nothing


@contextmanager
def silent_lab(script: Script, *, protected: bool) -> Iterator[tuple[Lab, Inline | None]]:
    """A lab whose hosts answer nothing in the script, since the capture already holds the answers."""
    with Lab(mtu=MTU) as lab:
        for host, end in ((lab.client, "-d"), (lab.server, "-s")):
            host.run(f"iptables -w -t raw -A PREROUTING ! {end} {BYSTANDERS} -j DROP")
            host.run("ip6tables -w -t raw -A PREROUTING -j DROP")
        yield lab, Inline(lab.gateway, script.lab_rules()).start() if protected else None


def play(lab: Lab, inline: Inline | None, packets: Sequence[Scheduled]) -> Playback:
    with (
        Link(lab.client) as client,
        Link(lab.server) as server,
        closing(_Schedule(lab, packets[0])) as schedule,
    ):
        arrivals = _Arrivals(packets)
        for index, packet in enumerate(packets):
            schedule.wait_for_turn(packet)
            arrivals.expect(index)
            (server if packet.from_server else client).send(packet.data)
            if index % TAKE_EVERY == 0:
                arrivals.note(client.take() + server.take())
        schedule.settle()
        # Workers answer for their counters between batches, so the last verdicts are out by then.
        reasons = _reasons(inline) if inline else {}
        time.sleep(LEAD_IN / SECOND)
        arrivals.note(client.take() + server.take())
    faults = re.findall(r"^\S+ error: (.*)", inline.process.log, re.MULTILINE) if inline else []
    return Playback(*arrivals.outcomes(), schedule.late, reasons, faults[:LISTED_FAULTS])


class _Schedule:
    """Keeps the capture's timing, and its order: no TCP segment overtakes one that waits for a verdict."""

    def __init__(self, lab: Lab, first: Scheduled) -> None:
        # Whole seconds only: an account's seconds must begin where they did in the capture.
        self._shift = ((time.monotonic_ns() + LEAD_IN - first.time) // SECOND + 1) * SECOND
        self._queues: int | None = None
        with lab.gateway.entered(), suppress(FileNotFoundError):  # No queue has been made since boot.
            self._queues = os.open(QUEUES_FILE, os.O_RDONLY)
        self._connections: set[frozenset[bytes]] = set()
        self._unsettled = self._second = 0
        self.late = 0

    def close(self) -> None:
        if self._queues is not None:
            os.close(self._queues)

    def wait_for_turn(self, packet: Scheduled) -> None:
        due = packet.time + self._shift
        protocol, ends, _ = parts(packet.data)
        if due // SECOND != self._second or ends in self._connections or self._unsettled >= TAKE_EVERY:
            self.settle()
        while (left := due - time.monotonic_ns()) > 0:
            time.sleep(max(left, SHORTEST_SLEEP) / SECOND)
        self._second = due // SECOND
        self._unsettled += 1
        if protocol == IPPROTO_TCP:
            self._connections.add(ends)

    def settle(self) -> None:
        """Wait until every packet so far has its verdict."""
        deadline = time.monotonic_ns() + LONGEST_VERDICT
        while self._is_queueing():
            if time.monotonic_ns() > deadline:
                raise InlineError(f"a packet in the lab had no verdict after {LONGEST_VERDICT // SECOND} s")
            time.sleep(0.00005)
        if time.monotonic_ns() - GRACE >= (self._second + 1) * SECOND:
            self.late += self._unsettled
        self._unsettled = 0
        self._connections.clear()

    def _is_queueing(self) -> bool:
        rows = os.pread(self._queues, 1 << 16, 0).splitlines() if self._queues is not None else []
        return any(row.split()[2] != b"0" for row in rows)


class _Arrivals:
    """Matches what comes out of the gateway with what went in."""

    def __init__(self, packets: Sequence[Scheduled]) -> None:
        self._packets = packets
        self._missing: dict[tuple[bytes, int], list[int]] = defaultdict(list)
        self._slips: list[bytes] = []

    def expect(self, index: int) -> None:
        self._missing[_identity(self._packets[index].data)].append(index)

    def note(self, packets: list[bytes]) -> None:
        for packet in packets:
            if indexes := self._missing.get(_identity(packet)):
                indexes.pop()
            elif _is_slip(packet):
                self._slips.append(packet)

    def outcomes(self) -> tuple[list[int], list[int]]:
        verdicts, sizes = [ACCEPT] * len(self._packets), [len(packet.data) for packet in self._packets]
        limited: dict[_Exchange, list[int]] = defaultdict(list)
        for index in sorted(index for indexes in self._missing.values() for index in indexes):
            verdicts[index], sizes[index] = DROP, 0
            limited[_exchange(self._packets[index].data)].append(index)
        for slip in self._slips:
            if candidates := limited[_exchange(slip)]:
                # A slip may have kept the tag of the response that it replaces.
                tagged = (each for each in candidates if _tag(self._packets[each].data) == _tag(slip))
                index = next(tagged, candidates[0])
                candidates.remove(index)
                verdicts[index], sizes[index] = SLIP, len(slip)
        return verdicts, sizes


def _tag(packet: bytes) -> bytes:
    return packet[4:6] if packet[0] >> 4 == 4 else packet[2:4]


def _identity(packet: bytes) -> tuple[bytes, int]:
    """All but what forwarding changes."""
    return _tag(packet), hash(packet[12:] if packet[0] >> 4 == 4 else packet[8:])


def _exchange(packet: bytes) -> _Exchange:
    _, ends, segment = parts(packet)
    return ends, segment[8:10]


def _is_slip(packet: bytes) -> bool:
    protocol, _, segment = parts(packet)
    is_dns_sized = protocol == IPPROTO_UDP and len(segment) >= 20
    return is_dns_sized and segment[10] & TRUNCATED_RESPONSE == TRUNCATED_RESPONSE


def _reasons(inline: Inline) -> dict[str, int]:
    reasons: Counter[str] = Counter()
    for sample in inline.samples():
        if sample.name in VERDICTS and sample.labels["reason"] and sample.value:
            reasons[sample.labels["reason"]] += int(sample.value)
    return dict(reasons.most_common())
