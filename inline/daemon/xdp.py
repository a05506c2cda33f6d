"""The fast path: keeps the BPF program attached, and its maps in step with the decisions and the leases.

It is at tc while there is something for it to drop, and at XDP for as long as `[xdp]` says. The chains and
the workers can do everything that it does. So whatever goes wrong here, it is enough to detach it.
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
from inline.kernel.firewall.install import blocked_so_far
from inline.kernel.xdp import layout, loader, peers, tc
from inline.kernel.xdp.filter_rows import rows_for
from inline.kernel.xdp.hooks import Hooks
from inline.kernel.xdp.links import Links
from inline.kernel.xdp.maps import REASONS, SERVICE_REASONS, Maps
from inline.kernel.xdp.places import hosts_apart, places_for
from inline.kernel.xdp.tc import Hook
from inline.metrics import MetricSample, counter, gauge
from inline.rules import Rules
from inline.rules.values import IPNetwork
from inline.wire.nat64 import LOCAL_USE

ATTENDED_SECONDS = 5  # after so long with no word from the daemon, the program passes everything
LINGER_SECONDS = 10  # at tc, after the last need
BLOCKED_FLOOD = 200  # packets in a second; fewer are not worth what the program costs all the others

WAITING = "the decisions are still being loaded"
INHERITED = "it was so before the last restart, and the log of that start says why"
ATTACHED = gauge("inline_xdp_attached", "1 while the XDP program is on this interface.", "interface")
DROPPED = counter(
    "inline_xdp_dropped_packets_total",
    "Packets that the BPF program dropped, or answered in place of a server, at tc or as XDP.",
    "reason",
)

log = logging.getLogger(__name__)


class FastPath:
    def __init__(self) -> None:
        self.links = Links()
        self.maps: Maps | None = None
        self.dropped = Counter(dict.fromkeys(REASONS, 0))
        self.is_wanted = asyncio.Event()  # `keep_attached` should not wait for its turn
        self.is_attached = asyncio.Event()
        self._hooks = Hooks()
        self._rules = Rules()
        self._apart: list[IPNetwork] = []
        self._host = conntrack.Outlook(has_nat=True, has_dnat=True, follows_every_flow=False)
        self._has_lists = False
        self._is_swept = False  # of the filters that an earlier daemon left
        self._needed_until = dict.fromkeys(Hook, 0.0)
        self._peers_due = 0.0
        self._peers_problem = ""
        self._blocked = 0  # by the chains and the program, at the last look
        self._fault = ""  # why no interface has the program
        self._logged: list[str] = []
        self._lock = threading.Lock()  # of the threads that change the lists or the attachments

    async def apply(self, rules: Rules, saved: SavedState) -> None:
        """The program is attached once `set_lists` has had the whole lists."""
        self._rules, self._apart = rules, hosts_apart(rules)
        if self._fault:
            await self.stop()
        if self.maps is None:
            try:
                self.maps = Maps(await asyncio.to_thread(loader.load, rules), self.dropped, saved.seed)
            except InlineError as error:
                self._fail(str(error))
            self.learn(each for kind in ("tcp", "dns") for each in saved.entries(kind, time.monotonic()))
        self._change(lambda maps: maps.set_settings(rules))
        self._change(lambda maps: maps.attend(ATTENDED_SECONDS))
        await asyncio.to_thread(self._attach_xdp)

    def fit(self, rules: Rules) -> None:
        """The host's own rules decide what the program may take."""
        if self.maps:
            self._host = conntrack.outlook()

    def pause(self, seconds: int) -> None:
        """For a restart. The chains take the filters back, so that the new flood guard sees their floods."""
        self._change(lambda maps: maps.attend(seconds))
        self._change(lambda maps: maps.set_filters((), 0))

    async def stop(self, *, is_replaced: bool = False) -> None:
        maps, self.maps, self._fault, self._has_lists = self.maps, None, "", False

        def close() -> None:
            with self._lock:
                if is_replaced:
                    self._hooks.abandon()
                self._detach()
                if maps:
                    maps.close()

        await asyncio.to_thread(close)

    async def keep_attached(self) -> None:
        if self.maps and self._has_lists and not self._fault:
            self.maps.attend(ATTENDED_SECONDS)
            self._note_needs(self.maps)
            if self.links.is_stale(self._interfaces()):
                await asyncio.to_thread(self._attach_xdp)
        if not (self._is_swept and self._hooks.is_idle()) or self._is_needed(Hook.INGRESS):
            await asyncio.to_thread(self._attach_tc)
        (self.is_attached.set if self.links.held or self._hooks.names else self.is_attached.clear)()
        if self._has_lists or self._fault:
            self._log_changes()

    def set_lists(self, expiries: Expiries, now: float, is_whole: bool) -> None:
        """Called in a thread, with what the ipsets are about to be given."""
        with self._lock:
            if is_whole or self._has_lists:
                self._change(partial(self._set_lists, expiries, now, is_whole))
        if is_whole:
            self._attach_xdp()

    def takes(self, lease: Lease) -> bool:
        return self.maps is not None and (lease.action is Action.FILTER or lease.action in SERVICE_REASONS)

    def sync(self, held: Sequence[Held], now: float) -> list[Dropped]:
        dropped: list[Dropped] = []

        def change(maps: Maps) -> None:
            filters = [each for each in held if each.lease.action is Action.FILTER]
            services = [each for each in held if each.lease.action is not Action.FILTER]
            in_use = maps.set_filters(rows_for(filters, self._rules, self._host), now)
            places = places_for(services, self._rules.gateway.servers, self._apart, self._host.has_dnat)
            in_use |= maps.set_services(places, now)
            dropped.extend(maps.counters.take(in_use))
            if any(is_needed and not self._is_needed(hook) for hook, is_needed in maps.needs().items()):
                self.is_wanted.set()

        self._change(change)
        return dropped

    def learn(self, saved: Iterable[Saved | Entry]) -> None:
        """Take the clients that have proven their address from what a worker has saved."""
        clients = ((each[1][0], each[2]) for each in saved if each[0] in (KNOWN_GOOD_TOPIC, PROVEN_TOPIC))
        self._change(lambda maps: maps.add_known_good(clients))

    def metrics(self) -> list[MetricSample]:
        if self.maps:
            self.maps.counters.read()
        return [
            *(ATTACHED.sample(name in self.links.held, name) for name in self._interfaces()),
            *(DROPPED.sample(count, reason) for reason, count in self.dropped.items()),
        ]

    def status(self) -> dict[str, Any]:
        return {"interfaces": self._hooks.names, "problems": self._problems(), "dropped": dict(self.dropped)}

    def xdp_status(self) -> dict[str, Any] | None:
        """`asks_conntrack` is a key of 0.2.0's, whose program could."""
        status = {"interfaces": self._states(), "asks_conntrack": False, "dropped": dict(self.dropped)}
        return status if self._rules.xdp else None

    def _note_needs(self, maps: Maps) -> None:
        needs = maps.needs()
        if maps.has_blocks():
            maps.counters.read()
            before, self._blocked = self._blocked, blocked_so_far() + self.dropped["blocked"]
            needs[Hook.INGRESS] |= self._blocked - before >= BLOCKED_FLOOD
        for hook in (hook for hook, is_needed in needs.items() if is_needed):
            self._needed_until[hook] = time.monotonic() + LINGER_SECONDS

    def _is_needed(self, hook: Hook) -> bool:
        return not self._fault and time.monotonic() < self._needed_until[hook]

    def _attach_xdp(self) -> None:
        with self._lock:
            if self.maps and self._has_lists and not self._fault:
                self.links.fit(self.maps.xdp, self._interfaces())

    def _attach_tc(self) -> None:
        with self._lock:
            if not self._is_swept:
                self._is_swept = True
                tc.remove_filters()
            self._change(self._fit_hooks)
            if self._fault:
                self._detach()

    def _fit_hooks(self, maps: Maps) -> None:
        if self._is_needed(Hook.INGRESS):
            self._hooks.fit_ingress(maps.ingress, list(self.links.held))
        else:
            self._hooks.detach(Hook.INGRESS)
        if not self._is_needed(Hook.EGRESS):
            maps.forget_peers()
            self._hooks.detach(Hook.EGRESS)
            return
        if not self._hooks.fit_egress(maps.egress):
            maps.forget_peers()
            self._peers_due = 0
        if time.monotonic() >= self._peers_due and not self._hooks.problems[Hook.EGRESS]:
            self._peers_due, self._peers_problem = time.monotonic() + peers.RENEWAL_SECONDS, ""
            try:
                maps.mark_peers()
            except OSError as error:
                self._peers_problem = f"conntrack cannot be listed: {error.strerror}"

    def _detach(self) -> None:
        self.links.close()
        for hook in Hook:
            self._hooks.detach(hook)

    def _problems(self) -> list[str]:
        if self._fault:
            return [f"the chains and the workers do it all, at more cost: {self._fault}"]
        arriving, leaving = (self._hooks.problems[hook].items() for hook in Hook)
        unknown = [f"it cannot watch what leaves by {name}: {why}" for name, why in leaving]
        return [
            *(f"{name} is left to the chains and the workers: {why}" for name, why in arriving),
            *(f"reflections are left to the chains: {why}" for why in (*unknown, self._peers_problem) if why),
        ]

    def _log_changes(self) -> None:
        lines = {_line(each): bool(each["mode"]) for each in self._states()}
        lines |= {f"the fast path is on {name}, at tc": True for name in self._hooks.names}
        lines |= {f"the fast path: {each}": False for each in self._problems()}
        for line in (each for each in lines if each not in self._logged):
            log.log(logging.INFO if lines[line] else logging.WARNING, "%s", line)
        self._logged = list(lines)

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

    def _set_lists(self, expiries: Expiries, now: float, is_whole: bool, maps: Maps) -> None:
        rules = self._rules
        spared, blocked = (
            {layout.prefix(*each): ends - now for (of, each), ends in expiries.items() if of is kind}
            for kind in (DecisionType.ALLOW, DecisionType.BLOCK)
        )
        # The chains treat the servers' own packets apart, and workers know NAT64's clients by IPv4.
        exempt = [network for each in rules.variants("dns") if each.dns for network in each.dns.exempt]
        for network in (*rules.gateway.servers, *rules.gateway.nat64().prefixes, LOCAL_USE, *exempt):
            spared[layout.prefix(*Prefix.of(network))] = math.inf
        # The program does not ask whom a blocked packet is for, so it leaves that to the chains.
        spares_any = rules.only_reports(rules.decisions) or any(host.report_only for host in rules.host)
        maps.set_lists(spared, {} if spares_any else blocked, is_whole)
        self._has_lists = True

    def _change(self, change: Callable[[Maps], object]) -> None:
        try:
            if self.maps and not self._fault:
                change(self.maps)
        except OSError as error:
            self._fail(f"the kernel refused a change: {error.strerror}; a reload tries again")

    def _fail(self, fault: str) -> None:
        """The program passes everything from now on, and `keep_attached` takes it off."""
        self._fault = fault
        if self.maps:
            self.maps.attend(0)
        self.links.close()


def _line(interface: dict[str, Any]) -> str:
    if interface["mode"]:
        why = f": {interface['why_generic']}" if interface["why_generic"] else ""
        return f"XDP is on {interface['name']}, in {interface['mode']} mode{why}"
    return f"XDP is not on {interface['name']}: {interface['problem']}"
