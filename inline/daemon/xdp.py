"""`[xdp]`: keeps the program attached, and its maps in step with the decisions and the leases.

The chains hold everything that the program does. So whatever goes wrong here, it is enough to detach it.
"""

import asyncio
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from inline.daemon.saved_state import Entry, SavedState
from inline.decisions.ipset_sync import Expiries
from inline.decisions.model import DecisionType
from inline.decisions.prefix import Prefix
from inline.engine.dns.known import PROVEN_TOPIC
from inline.engine.events import Saved
from inline.engine.leases import Action, Lease
from inline.engine.tcp.clients import KNOWN_GOOD_TOPIC
from inline.errors import InlineError
from inline.kernel.enforcer import Dropped, Held
from inline.kernel.firewall import conntrack
from inline.kernel.xdp import layout, loader
from inline.kernel.xdp.filter_rows import Host, rows_for
from inline.kernel.xdp.links import Links
from inline.kernel.xdp.maps import REASONS, SERVICE_REASONS, Maps
from inline.metrics import MetricSample, counter, gauge
from inline.rules import Rules
from inline.rules.tcp import TcpRules
from inline.wire.nat64 import LOCAL_USE

WAITING = "the decisions are still being loaded"
INHERITED = "it was so before the last restart, and the log of that start says why"
ATTACHED = gauge("inline_xdp_attached", "1 while the XDP program is on this interface.", "interface")
DROPPED = counter(
    "inline_xdp_dropped_packets_total",
    "Packets that the XDP program dropped, or answered in place of a server.",
    "reason",
)

log = logging.getLogger(__name__)


class XdpService:
    def __init__(self) -> None:
        self.links = Links()
        self.maps: Maps | None = None
        self.dropped = Counter(dict.fromkeys(REASONS, 0))
        self._rules = Rules()
        self._host = Host(has_nat=True, knows_flows=False)
        self._has_lists = False
        self._fault = ""  # why no interface has the program
        self._logged: list[str] = []
        self._lock = threading.Lock()  # of the threads that change the lists or the links

    async def apply(self, rules: Rules, saved: SavedState) -> None:
        """The program is attached once `set_lists` has had the whole lists."""
        self._rules, tcp = rules, rules.tcp or TcpRules()
        if rules.xdp is None or self._fault:
            await self.stop()
        if rules.xdp and self.maps is None:
            try:
                self.maps = Maps(await asyncio.to_thread(loader.load, rules), self.dropped)
            except InlineError as error:
                self._fail(str(error))
            self.learn(each for kind in ("tcp", "dns") for each in saved.entries(kind, time.monotonic()))
        self._change(lambda maps: maps.set_settings(saved.seed, tcp.challenges_per_second))

    def fit(self, rules: Rules) -> None:
        """The host's own rules decide which filters the program may take."""
        if maps := self.maps:
            has_nat, follows_every_flow = conntrack.outlook()
            self._host = Host(has_nat, follows_every_flow and maps.asks_conntrack)

    async def stop(self) -> None:
        maps, self.maps, self._fault, self._has_lists = self.maps, None, "", False

        def close() -> None:
            with self._lock:
                self.links.close()
                if maps:
                    maps.close()

        await asyncio.to_thread(close)

    async def keep_attached(self) -> None:
        if self._has_lists and not self._fault and self.links.is_stale(self._interfaces()):
            await asyncio.to_thread(self._attach)
        if self._has_lists or self._fault:
            lines = [_line(each) for each in self._states()]
            if self.maps and not self.maps.asks_conntrack and self._rules.floods:
                lines.append(f"XDP: {loader.NO_CONNTRACK}")
            for line in (each for each in lines if each not in self._logged):
                log.log(logging.INFO if line.startswith("XDP is on") else logging.WARNING, "%s", line)
            self._logged = lines

    def set_lists(self, expiries: Expiries, now: float, is_whole: bool) -> None:
        """Called in a thread, with what the ipsets are about to be given."""
        with self._lock:
            if is_whole or self._has_lists:
                self._change(partial(self._set_lists, expiries, now, is_whole))
        if is_whole:
            self._attach()

    def takes(self, lease: Lease) -> bool:
        return lease.action is Action.FILTER or lease.action in SERVICE_REASONS

    def sync(self, held: Sequence[Held], now: float) -> list[Dropped]:
        dropped: list[Dropped] = []

        def change(maps: Maps) -> None:
            filters = [each for each in held if each.lease.action is Action.FILTER]
            in_use = maps.set_filters(rows_for(filters, self._rules, self._host), now)
            in_use |= maps.set_services(
                [each for each in held if each.lease.action is not Action.FILTER], now
            )
            dropped.extend(maps.counters.take(in_use))

        self._change(change)
        return dropped

    def learn(self, saved: Iterable[Saved | Entry]) -> None:
        """Take the clients that have proven their address from what a worker has saved."""
        clients = ((each[1][0], each[2]) for each in saved if each[0] in (KNOWN_GOOD_TOPIC, PROVEN_TOPIC))
        self._change(lambda maps: maps.add_known_good(clients))

    def metrics(self) -> list[MetricSample]:
        if self.maps:
            self.maps.counters.read()
        elif self._rules.xdp is None and not self.dropped.total():
            return []
        return [
            *(ATTACHED.sample(name in self.links.held, name) for name in self._interfaces()),
            *(DROPPED.sample(count, reason) for reason, count in self.dropped.items()),
        ]

    def status(self) -> dict[str, Any] | None:
        if self._rules.xdp is None:
            return None
        asks_conntrack = self.maps is not None and self.maps.asks_conntrack
        return {"interfaces": self._states(), "asks_conntrack": asks_conntrack, "dropped": dict(self.dropped)}

    def _interfaces(self) -> tuple[str, ...]:
        return self._rules.xdp.interfaces if self._rules.xdp else ()

    def _states(self) -> list[dict[str, Any]]:
        modes = {name: mode for name, (_, mode) in list(self.links.held.items())}
        why_generic = self.links.why_generic
        problems = {
            name: self._fault or self.links.problems.get(name, WAITING) for name in self._interfaces()
        }
        return [
            {
                "name": name,
                "mode": modes.get(name),
                "problem": None if name in modes else problem,
                "why_generic": why_generic.get(name, INHERITED) if modes.get(name) == "generic" else None,
            }
            for name, problem in problems.items()
        ]

    def _attach(self) -> None:
        with self._lock:
            if self.maps and self._has_lists and not self._fault:
                self.links.fit(self.maps.program, self._interfaces())

    def _set_lists(self, expiries: Expiries, now: float, is_whole: bool, maps: Maps) -> None:
        rules = self._rules
        spared, blocked = (
            {layout.prefix(*each): ends - now for (of, each), ends in expiries.items() if of is kind}
            for kind in (DecisionType.ALLOW, DecisionType.BLOCK)
        )
        # The chains treat the servers' own packets apart, and workers know NAT64's clients by IPv4.
        exempt = rules.dns.exempt if rules.dns else ()
        for network in (*rules.gateway.servers, *rules.gateway.nat64().prefixes, LOCAL_USE, *exempt):
            spared[layout.prefix(*Prefix.of(network))] = math.inf
        maps.set_lists(spared, {} if rules.only_reports(rules.decisions) else blocked, is_whole)
        self._has_lists = True

    def _change(self, change: Callable[[Maps], None]) -> None:
        try:
            if self.maps and not self._fault:
                change(self.maps)
        except OSError as error:
            self._fail(
                f"the kernel refused a change to the program's maps: {error.strerror}; a reload tries again"
            )

    def _fail(self, fault: str) -> None:
        self._fault = fault
        self.links.close()


def _line(interface: dict[str, Any]) -> str:
    if interface["mode"]:
        why = f": {interface['why_generic']}" if interface["why_generic"] else ""
        return f"XDP is on {interface['name']}, in {interface['mode']} mode{why}"
    return (
        f"XDP is not on {interface['name']}, so the chains and the workers do it all: {interface['problem']}"
    )
