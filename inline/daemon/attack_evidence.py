"""What the daemon adds to the guards' reports of a new attack: the public address, and packets."""

import asyncio
import base64
import contextlib
import logging
import time
from collections.abc import Iterator

from inline.attacks.record import Attack, network_of
from inline.child import ChildGoneError
from inline.daemon.evidence import Evidence, Sample
from inline.daemon.worker_messages import GetPackets
from inline.daemon.worker_slot import WorkerSlot
from inline.errors import InlineError
from inline.kernel.drop_log import DropLog
from inline.kernel.public_address import public_address
from inline.rules import Rules
from inline.units import SECOND
from inline.wire.address import ip_of
from inline.wire.fast import FastReader
from inline.wire.packet import Packet

SAMPLE_SECONDS = 5
SHORTEST_SECONDS = 1.5  # time for the kernel to begin its own dropping
DELIVERY_SECONDS = 30
MAX_CAPTURES_AT_ONCE = 4
MAX_CAPTURES_OF_ONE_ATTACK = 3
MAX_DROPS = 20_000

log = logging.getLogger(__name__)


class Investigator:
    def __init__(self) -> None:
        self._drop_log: DropLog | None = None
        self._drops: dict[object, list[tuple[int, bytes]]] = {}  # for each capture under way

    async def investigate(self, attack: Attack, slot: WorkerSlot, rules: Rules) -> None:
        await asyncio.gather(_find_public_address(attack), self._capture(attack, slot, rules))

    async def _capture(self, attack: Attack, slot: WorkerSlot, rules: Rules) -> None:
        wanted = rules.evidence.packets
        has_room = (
            len(self._drops) < MAX_CAPTURES_AT_ONCE and len(attack.evidence) < MAX_CAPTURES_OF_ONE_ATTACK
        )
        if not (wanted and has_room):
            return
        with self._kernel_drops() as drops:
            queued, _ = await asyncio.gather(_queued(slot, wanted), asyncio.sleep(SHORTEST_SECONDS))
        if path := await asyncio.to_thread(_save, attack, queued, drops, rules):
            attack.evidence.append(path)
            log.info("saved a sample of the %s on %s in %s", attack.kind, attack.target, path)

    @contextlib.contextmanager
    def _kernel_drops(self) -> Iterator[list[tuple[int, bytes]]]:
        loop, capture = asyncio.get_running_loop(), object()
        if not self._drops:
            try:
                self._drop_log = DropLog()
                loop.add_reader(self._drop_log, self._read_drops, self._drop_log)
            except InlineError as error:
                log.warning("the evidence will lack what the kernel drops: %s", error)
        try:
            yield self._drops.setdefault(capture, [])
        finally:
            del self._drops[capture]
            if self._drop_log and not self._drops:
                loop.remove_reader(self._drop_log)
                self._drop_log.close()
                self._drop_log = None

    def _read_drops(self, drop_log: DropLog) -> None:
        batch = drop_log.read()
        for drops in self._drops.values():
            drops += batch[: MAX_DROPS - len(drops)]


async def _find_public_address(attack: Attack) -> None:
    """The queues see packets after DNAT. Only the flood guard is shown them before it."""
    vector, network = attack.vectors[0], attack.network
    if network and network.num_addresses == 1 and not vector.public_address:
        with contextlib.suppress(OSError):
            found = await asyncio.to_thread(public_address, network.network_address)
            if found and found != network.network_address:
                vector.public_address = vector.public_address or str(found)


async def _queued(slot: WorkerSlot, wanted: int) -> list[tuple[int, str, int]]:
    with contextlib.suppress(ChildGoneError):
        if slot.process:
            deadline = time.monotonic_ns() + SAMPLE_SECONDS * SECOND
            return list(await slot.process.ask(GetPackets(wanted, deadline), DELIVERY_SECONDS))
    return []


def _save(
    attack: Attack, queued: list[tuple[int, str, int]], drops: list[tuple[int, bytes]], rules: Rules
) -> str | None:
    """Where both have enough, the worker's packets and the kernel's drops get half of the room each."""
    judged = _about(attack, [(at, base64.b64decode(datagram)) for at, datagram, _ in queued])
    dropped, wanted = _about(attack, drops), rules.evidence.packets
    dropped = dropped[: max(wanted // 2, wanted - len(judged))]
    path = Evidence(rules).save(
        f"{attack.kind}-{attack.target}", sorted([*judged[: wanted - len(dropped)], *dropped])
    )
    return str(path.absolute()) if path else None


def _about(attack: Attack, packets: list[tuple[int, bytes]]) -> Sample:
    """A capture may be sent to the victim, so it holds no other server's traffic."""
    targets = (attack.target, *(each.public_address or "" for each in attack.vectors))
    networks = set(filter(None, map(network_of, targets)))
    reader, packet, sample = FastReader(), Packet(), []
    for at, datagram in packets:
        reader.read(packet, datagram, 0, len(datagram))
        ends = ip_of(packet.source), ip_of(packet.destination)
        if not networks or any(end in network for end in ends for network in networks):
            sample.append((at, datagram, packet.size))
    return sample
