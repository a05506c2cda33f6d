"""Holds every lease in force, hands each to the enforcers that take it, and counts what they drop.

Each enforcer is kept up by a task of its own, so a lease for a set never waits while iptables writes a
filter. There is one counter for each lease. `status` and the metrics read it, and the worker that asked for
the lease is sent its growth twice a second, for its accounts and its attack's record.
"""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from ipaddress import ip_network
from typing import Any, Protocol

from inline.daemon.faults import Faults
from inline.engine.leases import COUNTED_EVERY, Action, Count, Lease
from inline.errors import InlineError
from inline.kernel.enforcer import TRAITS, Dropped, Endpoint, Enforcer, Held, offered
from inline.kernel.public_address import public_endpoints
from inline.metrics import MetricSample, counter, gauge
from inline.rules import Rules
from inline.rules.filters import MAX_FILTERS
from inline.tasks import repeat
from inline.units import SECOND

MAX_LEASES = 65536
MAX_ENDPOINTS = 16  # of one service
LOOK_UP_SECONDS = 10
REST_SECONDS = 0.02  # each change runs a program, so a flood of them gathers into batches

FILTER_DROPS = {"static": "filter", "manual": "filter", "automatic": "flood_filter"}

FILTERS = gauge("inline_filters", "Filters in force.", "origin")
FILTERED_PACKETS = counter(
    "inline_filtered_packets_total",
    "Packets that filters dropped, or only counted under report-only.",
    "origin",
    "action",
)
FILTERED_BYTES = counter(
    "inline_filtered_bytes_total",
    "Bytes that filters dropped, or only counted under report-only.",
    "origin",
    "action",
)


class Asker(Protocol):
    def charge(self, counts: list[Count]) -> None: ...


@dataclass(eq=False)
class CountedLease:
    """A lease and its counter."""

    held: Held
    asker: Asker | None = None  # None for the operator
    lapses: float = float("inf")  # on the steady clock
    packets: int = 0
    size: int = 0
    looked_up: float = -LOOK_UP_SECONDS


@dataclass(eq=False)
class EnforcerState:
    """An enforcer, and what it was last given."""

    enforcer: Enforcer
    runs_programs: bool
    given: dict[str, tuple[CountedLease, Held]] = field(default_factory=dict)
    has_synced: bool = False  # what it finds at first was counted by an earlier daemon
    fault: str = ""
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    writing: asyncio.Lock = field(default_factory=asyncio.Lock)


class Enforcement:
    def __init__(
        self, rules: Rules, faults: Faults, writers: Iterable[Enforcer], caches: Iterable[Enforcer]
    ) -> None:
        """The `writers` run programs, and so are called in a thread. The `caches` return at once."""
        verdicts = [each for traits in TRAITS.values() for each in (traits.drops, traits.answers) if each]
        verdicts += [("accept", "filter"), *(("drop", reason) for reason in FILTER_DROPS.values())]
        self.verdicts = Counter(dict.fromkeys(verdicts, 0))
        self.is_writing = True  # false while an old daemon's leases are to stay in the kernel
        # It is told a lease, a verdict, a reason and a number of packets.
        self.on_drops: Callable[[Lease, str, str, int], None] = lambda *_: None
        self._offered = offered(rules)
        self._faults = faults
        self._states = [
            *(EnforcerState(each, False) for each in caches),
            *(EnforcerState(each, True) for each in writers),
        ]
        self._operators: dict[str, CountedLease] = {}
        self._asked: dict[str, CountedLease] = {}
        self._owed: dict[CountedLease, Count] = {}
        self._has_counts = asyncio.Event()
        self._filtered_packets = Counter[tuple[str, str]]()
        self._filtered_bytes = Counter[tuple[str, str]]()

    def start_tasks(self) -> list[asyncio.Task[None]]:
        keepers = [
            repeat(partial(self._keep_up, each), 1, each.changed, REST_SECONDS) for each in self._states
        ]
        return [*keepers, repeat(self._charge_back, COUNTED_EVERY / SECOND)]

    async def apply(self, rules: Rules, operators: Sequence[Held]) -> None:
        """Call once the chains that these rules and the operator's filters need are in the kernel."""
        self._offered, before = offered(rules), self._operators
        self._operators = {each.id: before.get(each.id) or CountedLease(each) for each in operators}
        for each in operators:
            self._operators[each.id].held = each
        for state in self._states:
            await self.refit(state.enforcer, rules)

    async def refit(self, enforcer: Enforcer, rules: Rules) -> None:
        for state in [each for each in self._states if each.enforcer is enforcer]:
            async with state.writing:
                await asyncio.to_thread(enforcer.fit, rules)
            await self._sync(state)

    def receive(self, asker: Asker, leases: Sequence[Lease]) -> None:
        filters = (
            sum(each.held.lease.action is Action.FILTER for each in self._asked.values()) if leases else 0
        )
        for lease in leases:
            held = Held(lease, time.time() + lease.seconds)
            entry, is_filter = self._asked.get(held.id), lease.action is Action.FILTER
            if lease.seconds <= 0:
                if entry and entry.held.filter == lease.filter:  # and not its successor, with another limit
                    del self._asked[held.id]
            elif entry or (len(self._asked) < MAX_LEASES and not (is_filter and filters >= MAX_FILTERS)):
                filters += is_filter and not entry
                entry = self._asked.setdefault(held.id, CountedLease(held))
                entry.held = held._replace(endpoints=entry.held.endpoints)
                entry.asker, entry.lapses = asker, time.monotonic() + lease.seconds
            for state in self._states:
                if state.enforcer.takes(lease):
                    state.changed.set()
            if _can_drop(lease):
                self._has_counts.set()

    async def prolong(self, seconds: int) -> None:
        """Keep the defences on while nobody renews them."""
        for entry in self._in_force():
            if entry.asker and not TRAITS[entry.held.lease.action].is_for_a_debt:
                self.receive(entry.asker, [entry.held.lease._replace(seconds=seconds)])
        await self.count()

    async def count(self) -> None:
        """Bring the enforcers, and every counter, up to date."""
        for state in self._states:
            if state.given or self._taken_by(state):
                await self._sync(state)

    async def stop(self) -> None:
        """A write that is under way must not put back what is about to be removed."""
        states, self._states = self._states, []
        for state in states:
            await state.writing.acquire()

    def filters(self) -> list[dict[str, Any]]:
        return [each.held.to_json(each.packets, each.size) for each in self._filters()]

    def metrics(self) -> list[MetricSample]:
        in_force = Counter[str](each.held.lease.origin for each in self._filters())
        labels = [(origin, action) for origin in FILTER_DROPS for action in ("drop", "report")]
        return [
            *(FILTERS.sample(in_force[origin], origin) for origin in FILTER_DROPS),
            *(FILTERED_PACKETS.sample(self._filtered_packets[each], *each) for each in labels),
            *(FILTERED_BYTES.sample(self._filtered_bytes[each], *each) for each in labels),
        ]

    def _in_force(self) -> list[CountedLease]:
        now, steady = time.time(), time.monotonic()
        self._asked = {
            name: each
            for name, each in self._asked.items()
            if each.lapses > steady and each.held.lease.action in self._offered
        }
        current = (each for each in self._operators.values() if (each.held.expires or float("inf")) > now)
        return [*current, *self._asked.values()]

    def _filters(self) -> list[CountedLease]:
        return [each for each in self._in_force() if each.held.lease.action is Action.FILTER]

    def _taken_by(self, state: EnforcerState) -> list[CountedLease]:
        return [each for each in self._in_force() if state.enforcer.takes(each.held.lease)]

    async def _keep_up(self, state: EnforcerState) -> None:
        if state.fault or [each.held for each in self._taken_by(state)] != [
            held for _, held in state.given.values()
        ]:
            await self._sync(state)

    async def _sync(self, state: EnforcerState) -> None:
        # Shielded, since a write that is cancelled would go on in its thread with the lock let go.
        if self.is_writing:
            await asyncio.shield(self._write(state))

    async def _write(self, state: EnforcerState) -> None:
        async with state.writing:
            entries = self._taken_by(state)
            for entry in entries:
                await _find_endpoints(entry)
            given = {each.held.id: (each, each.held) for each in entries}
            sync = partial(state.enforcer.sync, [held for _, held in given.values()], time.time())
            try:
                dropped = await asyncio.to_thread(sync) if state.runs_programs else sync()
            except InlineError as error:
                self._note_fault(state, str(error))
                raise
            known, state.given = state.given | given, given
            self._note_fault(state, "")
            for each in dropped:
                if each.id in known and state.has_synced:
                    self._add(known[each.id][0], each)
            state.has_synced = True

    def _note_fault(self, state: EnforcerState, fault: str) -> None:
        state.fault = fault
        if faults := ". ".join(each.fault for each in self._states if each.fault):
            self._faults.report(
                "filters_refused", f"the kernel does not hold the filters that it should: {faults}"
            )
        else:
            self._faults.clear("filters_refused")

    def _add(self, entry: CountedLease, dropped: Dropped) -> None:
        lease, only_reports = entry.held.lease, entry.held.only_reports
        drops, answers, *_ = TRAITS[lease.action]
        entry.packets += dropped.packets
        entry.size += dropped.size
        if lease.action is Action.FILTER:
            labels = lease.origin, "report" if only_reports else "drop"
            self._filtered_packets[labels] += dropped.packets
            self._filtered_bytes[labels] += dropped.size
            drops = "accept" if only_reports else "drop", FILTER_DROPS[lease.origin]
        for verdict, packets in ((drops, dropped.packets - dropped.answered), (answers, dropped.answered)):
            if verdict:
                self.verdicts[verdict] += packets
                self.on_drops(lease, *verdict, packets)
        if only_reports:
            return
        self._has_counts.set()
        owed = self._owed.get(entry, Count(lease, 0, 0))
        # The chains are read after the fast path. Their few drops must not move the time of its many.
        read_at = time.monotonic_ns() if dropped.packets >= owed.packets // 4 else owed.read_at
        self._owed[entry] = Count(lease, owed.packets + dropped.packets, owed.size + dropped.size, read_at)

    async def _charge_back(self) -> None:
        """While nothing that a worker has asked for can drop a packet, this waits."""
        await self._has_counts.wait()
        self._has_counts.clear()
        for state in self._states:
            if any(each.asker and _can_drop(each.held.lease) for each in self._taken_by(state)):
                self._has_counts.set()
                await self._sync(state)
        charges: defaultdict[Asker | None, list[Count]] = defaultdict(list)
        while self._owed:
            entry, count = self._owed.popitem()
            # An operator's filter may take the packets of a flood before the automatic one meets them.
            for asker in [entry.asker] if entry.asker else {each.asker for each in self._filters()}:
                charges[asker].append(count)
        for asker, counts in charges.items():
            if asker:
                asker.charge(counts)


def _can_drop(lease: Lease) -> bool:
    return lease.action is Action.FILTER or TRAITS[lease.action].drops is not None


async def _find_endpoints(entry: CountedLease) -> None:
    """What acts before DNAT needs each address that leads to its service. Conntrack's flows show them."""
    lease, match = entry.held.lease, entry.held.lease.match
    is_due = time.monotonic() - entry.looked_up >= LOOK_UP_SECONDS
    if not (is_due and TRAITS[lease.action].is_before_dnat and lease.is_for_one_service):
        return
    assert match.to is not None and match.protocol is not None
    port, entry.looked_up = match.ports[0][0], time.monotonic()
    endpoints: list[Endpoint] = [(match.to, port), *entry.held.endpoints]
    with contextlib.suppress(OSError):
        found = await asyncio.to_thread(public_endpoints, match.to[0], port, match.protocol)
        endpoints += [(ip_network(address), public_port) for address, public_port in found]
    entry.held = entry.held._replace(endpoints=tuple(dict.fromkeys(endpoints))[:MAX_ENDPOINTS])
