"""What the daemon adds to the guards' reports of a new attack: the public address, and packets."""

import asyncio
import base64
import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial

from inline.attacks.record import Attack
from inline.child import ChildGoneError
from inline.daemon.evidence import ALLOWED_FLOOD, Copies, Evidence, Sample, part_of
from inline.daemon.worker_messages import GetPackets
from inline.daemon.worker_slot import WorkerSlot
from inline.engine.floods.vectors import kind_of
from inline.engine.floods.watch import AMPLIFICATION, REQUEST_FLOOD
from inline.errors import InlineError
from inline.kernel.drop_log import DropLog
from inline.kernel.firewall.steering import SAMPLING_GUARD
from inline.kernel.public_address import public_address
from inline.rules import Rules
from inline.units import SECOND

SAMPLE_SECONDS = 5
SHORTEST_SECONDS = 1.5  # time for the kernel to begin its own dropping
DELIVERY_SECONDS = 30
MAX_CAPTURES_AT_ONCE = 4
MAX_CAPTURES_OF_ONE_ATTACK = 3
MAX_DROPS = 20_000
RATIONED = (kind_of(REQUEST_FLOOD), kind_of(AMPLIFICATION))

log = logging.getLogger(__name__)


class EvidenceCollector:
    def __init__(self) -> None:
        self._drop_log: DropLog | None = None
        self._drops: dict[object, Copies] = {}  # for each capture under way

    async def add_evidence(self, attack: Attack, slot: WorkerSlot, rules: Rules) -> None:
        await asyncio.gather(_find_public_address(attack), self._capture(attack, slot, rules))

    async def _capture(self, attack: Attack, slot: WorkerSlot, rules: Rules) -> None:
        wanted = rules.evidence.packets
        has_room = (
            len(self._drops) < MAX_CAPTURES_AT_ONCE and len(attack.evidence) < MAX_CAPTURES_OF_ONE_ATTACK
        )
        if not (wanted and has_room):
            return
        is_flood = slot.kind == SAMPLING_GUARD and attack.kind not in RATIONED
        # A queue also carries the server's honest traffic. The attack is the part that Inline limits.
        only_limited = not is_flood and attack.kind != ALLOWED_FLOOD
        with self._kernel_drops() as drops:
            copies = _queued(slot, wanted, only_limited)
            queued, _ = await asyncio.gather(copies, asyncio.sleep(SHORTEST_SECONDS))
        # The thread must not read an attack that the event loop goes on changing.
        select = partial(part_of, deepcopy(attack), is_unsolicited=is_flood, allowed=rules.decisions.allow)
        subject = f"{attack.kind}-{attack.target}"
        if path := await asyncio.to_thread(_save, subject, select, queued, drops, rules):
            attack.evidence.append(path)
            log.info("saved a sample of attack %s in %s", attack.id, path)

    @contextlib.contextmanager
    def _kernel_drops(self) -> Iterator[Copies]:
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


async def _queued(slot: WorkerSlot, wanted: int, only_limited: bool) -> list[tuple[int, str, int]]:
    with contextlib.suppress(ChildGoneError):
        if slot.process:
            deadline = time.monotonic_ns() + SAMPLE_SECONDS * SECOND
            return list(await slot.process.ask(GetPackets(wanted, deadline, only_limited), DELIVERY_SECONDS))
    return []


def _save(
    subject: str,
    select: Callable[[Copies], Sample],
    queued: list[tuple[int, str, int]],
    drops: Copies,
    rules: Rules,
) -> str | None:
    """Where both have enough, the worker's packets and the kernel's drops get half of the room each."""
    judged = select([(at, base64.b64decode(datagram)) for at, datagram, _ in queued])
    dropped, wanted = select(drops), rules.evidence.packets
    dropped = dropped[: max(wanted // 2, wanted - len(judged))]
    path = Evidence(rules).save(subject, sorted([*judged[: wanted - len(dropped)], *dropped]))
    return str(path.absolute()) if path else None
