"""Carries the workers' set updates to the kernel, and the kernel's counts back to whoever asked."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import ip_network
from typing import NamedTuple

from inline.daemon.worker_messages import Charge
from inline.daemon.worker_slot import WorkerSlot
from inline.daemon.xdp import XdpService
from inline.engine.events import SYN_HANDOVERS, XDP_ACTIONS, Action, SetUpdate
from inline.kernel.firewall.set_updates import COUNTING, OFFLOADS, SetWriter
from inline.kernel.public_address import public_endpoints
from inline.wire.packet import TCP, UDP

MAX_UPDATES = 65536
# An entry's last packets are counted a little after it has lapsed.
GRACE_SECONDS = 1
LOOK_UP_SECONDS = 10
MAX_ENDPOINTS = 16  # of one service

Key = tuple[Action, str, int]
Endpoint = tuple[str, int]
Service = tuple[str, int, int]  # an endpoint, and the protocol


class Request(NamedTuple):
    slot: WorkerSlot
    update: SetUpdate
    until: float


class SetUpdates:
    def __init__(self, xdp: XdpService) -> None:
        self._writer = SetWriter()
        self._xdp = xdp
        self._waiting: dict[Key, Request] = {}
        self._arrived = asyncio.Event()
        self._carried_out = asyncio.Event()
        self._counted: dict[Key, Request] = {}  # by what the kernel holds, which may be a public address
        self._defences: dict[Key, Request] = {}
        self._public: dict[Service, tuple[list[Endpoint], float]] = {}  # and when they were looked up

    def receive(self, slot: WorkerSlot, updates: Iterable[SetUpdate]) -> None:
        for update in updates:
            request = Request(slot, update, time.monotonic() + update.seconds)
            if len(self._waiting) < MAX_UPDATES:
                self._waiting[_key(update)] = request
            if update.action not in (*OFFLOADS, Action.XDP_QUESTION) and len(self._defences) < MAX_UPDATES:
                self._defences[_key(update)] = request
            self._arrived.set()

    async def prolong(self, seconds: int) -> None:
        """Keep the defences on while nobody renews them. If an offload lapses, a worker takes over."""
        live = [each for each in self._defences.values() if each.until > time.monotonic()]
        await self._carry_out([each._replace(update=each.update._replace(seconds=seconds)) for each in live])

    async def apply(self) -> None:
        """Wait for updates, and apply all that have come, in one call to the kernel."""
        await self._arrived.wait()
        self._arrived.clear()
        requests, self._waiting = list(self._waiting.values()), {}
        await self._carry_out(requests)

    async def charge_offloads(self) -> None:
        """While the kernel holds nothing that a worker asked for, this waits."""
        now = time.monotonic()
        self._defences = {key: each for key, each in self._defences.items() if each.until > now}
        self._counted = {key: each for key, each in self._counted.items() if each.until + GRACE_SECONDS > now}
        if not self._counted:
            self._public.clear()
            if not self._defences:
                self._carried_out.clear()
                await self._carried_out.wait()
            return
        charges = defaultdict(list)
        for dropped in (*await asyncio.to_thread(self._writer.take_counts), *self._xdp.take_service_counts()):
            if asked := self._counted.get((dropped.action, dropped.prefix, dropped.port)):
                charges[asked.slot].append(
                    dropped._replace(prefix=asked.update.prefix, port=asked.update.port)
                )
        for slot, counts in charges.items():
            if slot.process:
                slot.process.offer(Charge(counts))

    async def _carry_out(self, requests: list[Request]) -> None:
        for_sets, for_xdp = [], []
        for request in requests:
            for update in await self._as_the_kernel_sees(request.update):
                if update.action in (*COUNTING, *XDP_ACTIONS) and len(self._counted) < MAX_UPDATES:
                    self._counted[_key(update)] = request
                if update.action in XDP_ACTIONS:
                    for_xdp.append((update, request.update.prefix))
                else:
                    for_sets.append(update)
        self._carried_out.set()
        self._xdp.set_services(for_xdp)
        if for_sets:
            await asyncio.to_thread(self._writer.apply, for_sets)

    async def _as_the_kernel_sees(self, update: SetUpdate) -> list[SetUpdate]:
        """XDP and the SYNs' chain come before DNAT, so they need each address that leads to the service."""
        if what := update.interception:
            endpoints = await self._endpoints_of((what.server, update.port, UDP))
            return [
                update._replace(port=port, interception=what._replace(server=at)) for at, port in endpoints
            ]
        if update.action in SYN_HANDOVERS:
            endpoints = await self._endpoints_of((update.prefix, update.port, TCP))
            return [update._replace(prefix=at, port=port) for at, port in endpoints]
        return [update]

    async def _endpoints_of(self, service: Service) -> list[Endpoint]:
        server, now = ip_network(service[0]), time.monotonic()
        endpoints, looked_up = self._public.get(service, ([(str(server), service[1])], -LOOK_UP_SECONDS))
        if now - looked_up >= LOOK_UP_SECONDS and len(self._public) < MAX_UPDATES:
            with suppress(OSError):
                found = await asyncio.to_thread(public_endpoints, server[0], *service[1:])
                endpoints = endpoints + [(str(ip_network(address)), port) for address, port in found]
            endpoints = list(dict.fromkeys(endpoints))[:MAX_ENDPOINTS]
            self._public[service] = endpoints, now
        return endpoints


def _key(update: SetUpdate) -> Key:
    return update.action, update.prefix, update.port
