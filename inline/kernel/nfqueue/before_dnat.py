"""Each service's address before DNAT, where the kernel does not give it with each packet.

That takes NETFILTER_NETLINK_GLUE_CT. Without it, the service's other connections must tell. Looking for them
walks conntrack's table, so it is done seldom, and in a thread that the verdict loop hardly waits for.
"""

import threading
import time
from contextlib import suppress
from socket import IPPROTO_TCP

from inline.kernel.public_address import public_endpoints
from inline.wire.address import Address, address_of, ip_of

Endpoint = tuple[Address, int]

MAX_SERVICES = 4096
KEEP_SECONDS = 60
PAUSE_SECONDS = 0.05
LONG_PAUSE_SECONDS = 0.5  # after a walk that found no DNAT
PATIENCE_SECONDS = 0.005


class PublicServices:
    def __init__(self) -> None:
        self._found: dict[Endpoint, tuple[Endpoint, float]] = {}  # and until when it holds
        self._next_lookup = 0.0

    def get(self, service: Endpoint) -> Endpoint:
        """Until more is known, the service's own address."""
        now = time.monotonic()
        if now >= self._next_lookup and now >= self._found.get(service, (service, 0))[1]:
            self._next_lookup = float("inf")
            thread = threading.Thread(target=self._look_up, args=[service], daemon=True)
            thread.start()
            thread.join(PATIENCE_SECONDS)
        return self._found.get(service, (service, 0))[0]

    def _look_up(self, service: Endpoint) -> None:
        with suppress(OSError):
            if found := public_endpoints(ip_of(service[0]), service[1], IPPROTO_TCP):
                address, port = found[0]
                if len(self._found) >= MAX_SERVICES:
                    self._found = {}
                self._found[service] = (address_of(address), port), time.monotonic() + KEEP_SECONDS
        is_translated = self._found.get(service, (service, 0))[0] != service
        self._next_lookup = time.monotonic() + (PAUSE_SECONDS if is_translated else LONG_PAUSE_SECONDS)
