"""Sample captures of attacks: which packets belong in one, and the folder that keeps them within a quota."""

import contextlib
import re
import shutil
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from ipaddress import ip_network
from pathlib import Path

from inline.attacks.record import Attack, Vector, network_of, split_target
from inline.capture.decap import RAW
from inline.capture.writer import pcap_header, pcap_record
from inline.decisions.prefix import Prefix
from inline.engine.floods import sampling, vectors
from inline.engine.floods.filter import filter_of
from inline.engine.floods.matcher import Matcher
from inline.errors import InlineError
from inline.files import write_atomically
from inline.rules import Rules
from inline.rules.filters import FilterRules
from inline.rules.values import IPNetwork
from inline.units import MEBIBYTE
from inline.wire.address import ip_of
from inline.wire.fast import FastReader
from inline.wire.names import FOLD, label_count, last_labels, name_from_text
from inline.wire.packet import ACK, SYN, UDP, Packet

# For each packet: the wall time in nanoseconds, the IP datagram as far as it was copied, and its size.
Sample = Sequence[tuple[int, bytes, int]]
Copies = list[tuple[int, bytes]]

MAX_FILES = 1000
# The decisions' database is on the same disk, and matters more.
SPARE_DISK_BYTES = 64 * MEBIBYTE
# An operator keeps a capture by renaming it: no other name is counted or deleted.
OUR_NAME = re.compile(r"\d{8}T\d{6}\.\d{6}Z-[\w.-]+\.pcap", re.ASCII)
UNFINISHED = ".unfinished"
ALLOWED_FLOOD = "allowed_syn_flood"

_one_writer = threading.Lock()


def part_of(
    attack: Attack, copies: Copies, *, is_unsolicited: bool, allowed: Iterable[IPNetwork] = ()
) -> Sample:
    """The copies that are of the attack. A capture is meant to be sent on, so it must hold nobody else's."""
    reader, packet, sample = FastReader(), Packet(), []
    tables = (FilterRules.model_validate(_match_of(each)) for each in attack.filters)
    matchers = [Matcher(filter_of(table, "automatic").match) for table in tables]
    for at, datagram in copies:
        reader.read(packet, datagram, 0, len(datagram))
        if packet.protocol == UDP:
            reader.read_dns(packet)
        aimed = [each for each in attack.vectors if _is_aimed_as(each, packet)]
        if aimed and (
            _is_of_flood(packet, aimed, matchers) if is_unsolicited else _is_limited_as(packet, aimed)
        ):
            sample.append((at, datagram, packet.size))
    return _from_busiest(sample, allowed) if attack.kind == ALLOWED_FLOOD else sample


def _from_busiest(sample: Sample, allowed: Iterable[IPNetwork]) -> Sample:
    """Nothing in this flood is limited. It is the SYNs from the entry of the allow list that sent most."""
    reader, packet, entries = FastReader(), Packet(), set(map(Prefix.of, allowed))
    lengths = sorted({(each.version, each.length) for each in entries}, reverse=True)
    by_entry = defaultdict(list)
    for copy in sample:
        reader.read(packet, copy[1], 0, len(copy[1]))
        source = Prefix.of(ip_network(ip_of(packet.source)))
        wider = (source.widened(length) for version, length in lengths if version == source.version)
        if packet.flags & (SYN | ACK) == SYN and (entry := next(filter(entries.__contains__, wider), None)):
            by_entry[entry].append(copy)
    return max(by_entry.values(), key=len, default=[])


def _match_of(record: dict[str, object]) -> dict[str, object]:
    others = ("limit", "origin", "reason", "in_force")
    return {key: value for key, value in record.items() if key not in others}


def _is_aimed_as(vector: Vector, packet: Packet) -> bool:
    network, port = split_target(vector.target)
    if network is None:
        zone = name_from_text(vector.target)
        name = packet.dns.name.translate(FOLD) if packet.dns_is_read else b""
        return last_labels(name, label_count(zone)) == zone
    networks = [network, *filter(None, [network_of(vector.public_address or "")])]
    ends = (packet.source, packet.source_port), (packet.destination, packet.destination_port)
    return any(ip_of(end) in each and port in (None, number) for end, number in ends for each in networks)


def _is_limited_as(packet: Packet, aimed: list[Vector]) -> bool:
    return any(each.protocol == vectors.protocol_word(packet.ip_protocol) for each in aimed)


def _is_of_flood(packet: Packet, aimed: list[Vector], matchers: list[Matcher]) -> bool:
    """Honest first packets are unsolicited too. Filters tell them apart best, and else the vector's name."""
    sample = sampling.Sample(packet, 1, 0)
    if matchers:
        return any(each.fits(sample) for each in matchers)
    is_lookup = packet.dns_is_read and packet.dns.name and not packet.dns.is_response
    return vectors.vector_of(sample) in (each.name for each in aimed) and not is_lookup


class Evidence:
    def __init__(self, rules: Rules) -> None:
        self.folder = rules.gateway.state_dir / "evidence"
        self._packets = rules.evidence.packets
        self._quota = rules.evidence.quota_mib * MEBIBYTE

    def save(self, subject: str, sample: Sample) -> Path | None:
        """Write the sample as a capture, unless it is empty. Blocks on the disk; safe in any thread."""
        sample = sample[: self._packets]
        if not sample:
            return None
        capture = _capture(sample, self._quota // 4)
        path = self.folder / _file_name(subject, sample[0][0])
        try:
            with _one_writer:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._check_disk(len(capture))
                self._make_room(len(capture))
                write_atomically(path, capture, draft_name=UNFINISHED)
        except OSError as error:
            raise InlineError(f"{self.folder}: evidence not saved: {error.strerror}") from None
        return path

    def _check_disk(self, size: int) -> None:
        if shutil.disk_usage(self.folder).free < size + SPARE_DISK_BYTES:
            raise InlineError(
                f"{self.folder}: evidence not saved: under {SPARE_DISK_BYTES // MEBIBYTE} MiB would be free"
            )

    def _make_room(self, size: int) -> None:
        ours = [path for path in self.folder.iterdir() if OUR_NAME.fullmatch(path.name)]
        for newer, path in enumerate(sorted(ours, reverse=True), start=1):
            with contextlib.suppress(FileNotFoundError):
                size += path.stat().st_size
                if size > self._quota or newer >= MAX_FILES:
                    path.unlink()


def _file_name(subject: str, wall_ns: int) -> str:
    # A target can be a zone's name, which an attacker chose.
    about = re.sub(r"[^\w.]+", "-", subject, flags=re.ASCII)[:100].strip("-.")
    return f"{datetime.fromtimestamp(wall_ns / 1e9, UTC):%Y%m%dT%H%M%S.%fZ}-{about or 'attack'}.pcap"


def _capture(sample: Sample, limit: int) -> bytes:
    capture = bytearray(pcap_header(RAW))
    for wall_ns, datagram, size in sample:
        record = pcap_record(wall_ns, datagram, size)
        if len(capture) + len(record) > limit:
            break
        capture += record
    return bytes(capture)
