"""Keeps the kernel's allow and block sets in step with the decisions.

A member of a set stands for every decision of its type about that network, and for the static
list's entry if there is one. It lapses in the kernel when the last of them ends, so a dead daemon
blocks nobody for longer than was decided. An IPv4 network is also a member as NAT64 shows it, and a /0,
which a set cannot hold, is its two halves. A few changes are made one by one. After many, after a
failure, or when another tool has emptied a set, the sets are replaced whole.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain

from inline.decisions.clock import Clock
from inline.decisions.index import DecisionIndex
from inline.decisions.model import Decision, DecisionType
from inline.decisions.paused_gc import few_collections, slices
from inline.decisions.prefix import Prefix
from inline.decisions.table import Changes
from inline.errors import InlineError
from inline.kernel.firewall import address_sets
from inline.tasks import Attempts

MOST_TO_UPDATE = 20_000  # beyond this, replacing the sets is quicker
RENEWAL_SECONDS = 86400  # well inside the longest timeout that the kernel takes
# Allows go in first, so that an allowed address inside a blocked network is never cut off.
SETS: dict[DecisionType, address_sets.Kind] = {DecisionType.ALLOW: "allow", DecisionType.BLOCK: "block"}
EVERYTHING = [Prefix(4, 0, 0), Prefix(6, 0, 0)]
HALVES = {
    whole: [whole._replace(length=1), Prefix(whole.version, whole.last // 2 + 1, 1)] for whole in EVERYTHING
}
WIDEST = [*EVERYTHING, *(half for halves in HALVES.values() for half in halves)]  # these share members

Member = tuple[DecisionType, Prefix]
Expiries = dict[Member, float]  # infinite for a static member; in the past for one that must go
LastExpiries = dict[address_sets.SetId, float]  # when each set's last member goes
Mirror = Callable[[Expiries, float, bool], None]  # also given the time, and whether these are all


class IpsetSync:
    def __init__(self, index: DecisionIndex, clock: Clock) -> None:
        self.wanted = asyncio.Event()
        self.busy = asyncio.Lock()
        self.attempts = Attempts("ipsets")
        self.repairs = 0
        self.mirror: Mirror = lambda *_: None
        self._index = index
        self._now = clock.now
        self._last_expiries: LastExpiries = {}
        self._stale: set[Member] = set()
        self._refill_at = 0.0

    def note(self, changes: Changes) -> None:
        if self._refill_at:
            self._stale |= _members_of([*changes.added.values(), *changes.removed.values()], self._index)
            if self._stale:
                self.wanted.set()
            if len(self._stale) > MOST_TO_UPDATE:
                self.forget_kernel()

    def forget_kernel(self) -> None:
        """Assume nothing about what the sets hold, so that the next push replaces it all."""
        self._refill_at = 0.0
        self._last_expiries = {}

    async def fill_early(self, blocks: Callable[[], Awaitable[Sequence[address_sets.Entry]]]) -> None:
        """Put some blocks in force ahead of the first push, unless an earlier daemon has left its own."""
        async with self.busy:
            with few_collections, suppress(InlineError):  # the push reports what is wrong
                if await asyncio.to_thread(address_sets.holds_nothing, "block") and (
                    entries := await blocks()
                ):
                    await asyncio.to_thread(address_sets.add, "block", entries)

    async def push(self) -> None:
        async with self.busy:
            with few_collections:
                await self._push()

    async def _push(self) -> None:
        stale, self._stale = list(self._stale), set()
        try:
            emptied = await self._emptied()
            if emptied or self._now() >= self._refill_at:
                await self._refill()
            elif stale:
                await self._update(stale)
        except InlineError as error:
            self.forget_kernel()
            self.attempts.failed(error)
            return
        self.attempts.succeeded()
        if any(self._last_expiries.get(each, 0) > self._now() for each in emptied):
            self.repairs += 1
            name = min(map(address_sets.name_of, emptied))
            self.attempts.warn("emptied", f"another tool emptied {name}; filled it again")

    async def _emptied(self) -> set[address_sets.SetId]:
        """The sets that are empty before their time."""
        expected = {each for each, expires in self._last_expiries.items() if expires > self._now() + 1}
        return expected and expected & await asyncio.to_thread(address_sets.empty)

    async def _refill(self) -> None:
        self._refill_at = self._now() + RENEWAL_SECONDS
        expiries = await asyncio.to_thread(_all_expiries, self._index, self._index)
        await asyncio.to_thread(self.mirror, expiries, self._now(), True)
        await asyncio.to_thread(_replace, expiries, self._now())
        self._last_expiries = await asyncio.to_thread(_last_expiries, expiries, {})

    async def _update(self, stale: list[Member]) -> None:
        expiries: Expiries = {}
        for members in slices(stale):
            expiries |= _expiries_of(members, self._index, self._now())
            await asyncio.sleep(0)
        await asyncio.to_thread(self.mirror, expiries, self._now(), False)
        await asyncio.to_thread(_change, expiries, self._now())
        self._last_expiries = await asyncio.to_thread(_last_expiries, expiries, dict(self._last_expiries))
        if min(expiries.values()) == 0:
            # These sets were emptied by our own removals, which is no cause for alarm at the next push.
            for each in await self._emptied():
                self._last_expiries.pop(each, None)


def update_if_present(changed: Iterable[Decision], index: DecisionIndex, now: float) -> bool:
    """Change the sets that a dead daemon left behind. False if there are none."""
    members = _members_of(changed, index)
    if not members or not address_sets.add("block", []):
        return False
    _change(_expiries_of(members, index, now), now)
    return True


def allow_entries(
    lists: DecisionIndex, decisions: Iterable[Decision], now: float
) -> list[address_sets.Entry]:
    """What the allow sets should hold."""
    return _entries(_all_expiries(lists, decisions, [DecisionType.ALLOW]), DecisionType.ALLOW, now)


def _in_kernel(address: Prefix, index: DecisionIndex) -> list[Prefix]:
    return [*(HALVES[address] if address.length == 0 else [address]), *index.translations.outer(address)]


def _members_of(decisions: Iterable[Decision], index: DecisionIndex) -> set[Member]:
    return {
        (each.type, address)
        for each in decisions
        if each.address and each.for_packets
        for address in _in_kernel(each.address, index)
    }


def _all_expiries(
    lists: DecisionIndex, decisions: Iterable[Decision], kinds: Iterable[DecisionType] = SETS
) -> Expiries:
    listed = ((kind, address, math.inf) for kind in kinds for address in lists.global_lists.listed[kind])
    decided = (
        (each.type, each.address, each.expires) for each in decisions if each.address and each.for_packets
    )
    expiries: Expiries = {}
    for kind, network, expires in chain(decided, listed):
        for address in _in_kernel(network, lists):
            if expires > expiries.get(member := (kind, address), 0):
                expiries[member] = expires
    return expiries


def _expiries_of(members: Iterable[Member], index: DecisionIndex, now: float) -> Expiries:
    expiries: Expiries = {}
    for kind, address in members:
        whole = [address.widened(0)] if address.length == 1 else []
        networks = [address, *whole, *index.translations.inner(address)]
        held = (each for network in networks for each in index.exactly(network, now))
        last = max((each.expires for each in held if each.type is kind and each.for_packets), default=0)
        expiries[kind, address] = last if index.global_lists.listed[kind].isdisjoint(networks) else math.inf
    return expiries


def _last_expiries(expiries: Expiries, last: LastExpiries) -> LastExpiries:
    for (kind, address), expires in expiries.items():
        if expires > last.get((SETS[kind], address.version), 0):
            last[SETS[kind], address.version] = expires
    return last


def _replace(expiries: Expiries, now: float) -> None:
    for kind, name in SETS.items():
        address_sets.replace(name, _entries(expiries, kind, now))


def _change(expiries: Expiries, now: float) -> None:
    for kind, name in SETS.items():
        if entries := _entries(expiries, kind, now):
            address_sets.add(name, entries)
    for kind, name in reversed(SETS.items()):
        ended = [address for (of, address), expires in expiries.items() if of is kind and expires <= now]
        if ended:
            address_sets.remove(name, ended)


def _entries(expiries: Expiries, kind: DecisionType, now: float) -> list[address_sets.Entry]:
    return [(address, ends - now) for (of, address), ends in expiries.items() if of is kind and ends > now]
