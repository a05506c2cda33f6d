"""Raw IP packets on a host's link: sending them exactly as given, and seeing what arrives."""

import itertools
import pickle
import signal
import socket
import struct
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from ipaddress import ip_address, ip_network
from pathlib import Path
from typing import Self

from inline.errors import InlineError
from inline.lab import plan
from inline.lab.host import Host

ETH_P_ALL, ETH_P_IP, ETH_P_IPV6 = 0x0003, 0x0800, 0x86DD
SOL_PACKET, PACKET_STATISTICS, PACKET_IGNORE_OUTGOING = 263, 6, 23
SO_RCVBUFFORCE = 33
TAP_BYTES = 256 << 20
LONGEST_FLOOD_SECONDS = 3600
ICMP_OF = {4: socket.IPPROTO_ICMP, 6: socket.IPPROTO_ICMPV6}
ICMP_ERRORS = {4: (3, 4, 5, 11, 12), 6: (1, 2, 3, 4)}

_GATEWAY = bytes.fromhex(plan.GATEWAY_MAC.replace(":", ""))
_TO_GATEWAY = {4: ("eth0", ETH_P_IP, 0, 0, _GATEWAY), 6: ("eth0", ETH_P_IPV6, 0, 0, _GATEWAY)}
_HELD = [
    (int(network.network_address), int(network.broadcast_address))
    for network in map(ip_network, (*plan.CLIENT_RANGES, *plan.SERVER_RANGES))
]


def addresses(packet: bytes) -> tuple[bytes, bytes]:
    """The source and the destination."""
    return (packet[12:16], packet[16:20]) if packet[0] >> 4 == 4 else (packet[8:24], packet[24:40])


def parts(packet: bytes) -> tuple[int, frozenset[bytes], bytes]:
    """The protocol, both ends in no order, and the segment, of a packet with a plain IP header."""
    protocol, segment = (packet[9], packet[20:]) if packet[0] >> 4 == 4 else (packet[6], packet[40:])
    source, destination = addresses(packet)
    return protocol, frozenset((source + segment[:2], destination + segment[2:4])), segment


def quoted(packet: bytes) -> bytes:
    """What an ICMP error with a plain IP header quotes, if that holds a whole IP header."""
    version = packet[0] >> 4
    protocol, at = (packet[9], 20) if version == 4 else (packet[6], 40)
    if protocol != ICMP_OF[version] or len(packet) < 2 * at + 8 or packet[at] not in ICMP_ERRORS[version]:
        return b""
    return packet[at + 8 :] if packet[at + 8] >> 4 == version else b""


def require_lab_addresses(packet: bytes) -> None:
    """Also in the packet that an ICMP error quotes."""
    quote = quoted(packet)
    for address in (*addresses(packet), *(addresses(quote) if quote else ())):
        number = int.from_bytes(address)
        if not any(first <= number <= last for first, last in _HELD):
            raise InlineError(f"refusing to send a packet with {ip_address(address)}: no lab host holds it")


class Link:
    """The client's or the server's link to the gateway. It keeps what arrives until `take` is called."""

    def __init__(self, host: Host, *, listening: bool = True) -> None:
        with host.entered():
            self._socket = _packet_socket()
        if listening:
            self._socket.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, TAP_BYTES)
            self._socket.setsockopt(SOL_PACKET, PACKET_IGNORE_OUTGOING, 1)
            self._socket.bind(("eth0", ETH_P_ALL))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def send(self, packet: bytes) -> None:
        require_lab_addresses(packet)
        self._socket.sendto(packet, _TO_GATEWAY[packet[0] >> 4])

    def take(self) -> list[bytes]:
        """The IP packets that have arrived since the last call, without the link's own multicast."""
        arrived = []
        try:
            while True:
                packet, (_, _, kind, _, _) = self._socket.recvfrom(1 << 16, socket.MSG_DONTWAIT)
                if kind == socket.PACKET_HOST:
                    arrived.append(packet)
        except BlockingIOError:
            _, missed = struct.unpack("II", self._socket.getsockopt(SOL_PACKET, PACKET_STATISTICS, 8))
        if missed:
            raise InlineError(f"the lab's tap overflowed and missed {missed} packets")
        return arrived


def send(host: Host, packets: Iterable[bytes], *, rate: float | None = None, seconds: float = 60) -> int:
    """Send each packet once, stopping after `seconds`. Returns how many were sent."""
    sent = 0
    with Link(host, listening=False) as link:
        for packet in _paced(packets, rate, seconds):
            link.send(packet)
            sent += 1
    return sent


class Flood:
    """A process that sends `packets` round and round, `rate` a second, for `seconds` at most."""

    def __init__(self, host: Host, packets: Sequence[bytes], *, rate: float, seconds: float) -> None:
        if not 0 < seconds <= LONGEST_FLOOD_SECONDS or rate <= 0 or not packets:
            raise ValueError(f"a flood needs packets, a rate and at most {LONGEST_FLOOD_SECONDS} seconds")
        for packet in packets:
            require_lab_addresses(packet)
        job = host.folder / f"{host.name}-{len(host.processes)}.flood"
        job.write_bytes(pickle.dumps((list(packets), rate, seconds)))
        self.sent = 0
        self._seconds = seconds
        self._process = host.start(sys.executable, "-m", __name__, job)
        self._process.wait_until(lambda: "flooding" in self._process.log, "the flood to start")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def wait(self) -> int:
        """Let the flood run its course. Returns how many packets it sent."""
        if self._process.wait(self._seconds + 30):
            raise InlineError(f"the flood failed: {self._process.log}")
        self.sent = int(self._process.log.split()[-1])
        return self.sent

    def stop(self) -> int:
        self._process.terminate()
        return self.wait()


def _packet_socket() -> socket.socket:
    return socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, 0)


def _paced(packets: Iterable[bytes], rate: float | None, seconds: float) -> Iterator[bytes]:
    start = time.monotonic()
    for count, packet in enumerate(packets):
        elapsed = time.monotonic() - start
        due = count / rate if rate else 0
        if max(elapsed, due) >= seconds:
            return
        if due > elapsed:
            time.sleep(max(due - elapsed, 0.0005))  # Shorter sleeps would cost more than the packets.
        yield packet


def _flood(job: Path) -> None:
    packets, rate, seconds = pickle.loads(job.read_bytes())
    stopped: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stopped.append(number))
    sent = 0
    with _packet_socket() as sock:
        print("flooding", flush=True)
        for packet in _paced(itertools.cycle(packets), rate, seconds):
            if stopped:
                break
            sock.sendto(packet, _TO_GATEWAY[packet[0] >> 4])
            sent += 1
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Python restores the default as it exits.
    print(sent)


if __name__ == "__main__":
    _flood(Path(sys.argv[1]))
