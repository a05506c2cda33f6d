"""UDP services, and those who call them or send to them."""

import math
from collections import Counter

from tests.network.network import Capacity, port_unreachable, steady, udp

# The seconds between one try and the next.
RETRIES = {
    "never": (),
    "as a game does": (0.2,) * 20,
    "as SIP does": (0.5, 1, 2, 4),
    "as QUIC does": (1, 2, 4),
    "as WireGuard does": (5, 5),
    "after 14 s": (14,),
}
TUNNEL_PORTS = 16


class Service:
    """It `answers`, is `silent`, or is one end of a `tunnel`, whose other end listens on the same port.

    While it is `down`, between two times, its host refuses packets, unless it `is_mute`. Its answers have
    `gain` times the payload, in so many `packets`. It ignores a client that it never `takes`.
    """

    def __init__(
        self,
        network,
        end,
        conduct="answers",
        *,
        capacity=None,
        down=(0, 0),
        is_mute=False,
        is_one_way=False,
        gain=1,
        packets=1,
        takes=None,
    ):
        self.end = end
        self.answered = Counter()  # by the client's address
        self.gain, self.packets, self._takes = gain, packets, takes
        self._network = network
        self._conduct = conduct
        self._capacity = capacity and Capacity(network, capacity)
        self._down = down
        self._errors = None if is_mute or is_one_way else Capacity(network, steady(1000))
        self._is_one_way = is_one_way

    def serves(self, client, size, payload=b""):
        """Without a `payload`, nothing shows whether a request is a repeat."""
        network, packet = self._network, udp(client, self.end, size, payload)
        if not network.passes(packet):
            return False
        if self._down[0] <= network.seconds < self._down[1]:
            if self._errors and self._errors.takes():
                network.judge(port_unreachable(self.end[0], client[0], packet))
            return False
        if (self._takes and not self._takes(client)) or (self._capacity and not self._capacity.takes()):
            return False
        if self._conduct == "silent" or self._is_one_way:
            return True
        if self._conduct == "tunnel":
            own_port = 50_000 + client[1] % TUNNEL_PORTS
            return network.passes(udp((self.end[0], own_port), (client[0], self.end[1]), size))
        self.answered[client[0]] += 1
        answer = udp(self.end, client, self.gain * size // self.packets)
        return sum(network.passes(answer) for _ in range(self.packets)) == self.packets


def callers(network, name, service, load, *, hosts, retries="never", size=48, address=None):
    """Each request is from a new port of one of so many hosts, which are few behind NAT."""
    random = network.random(name)
    first = random.randrange(2**26)

    def call():
        network.tried[name] += 1
        host = address or network.client(first + 263 * random.randrange(hosts))
        attempt((host, random.randrange(1024, 65536)), RETRIES[retries])

    def attempt(client, waits):
        if service.serves(client, size):
            network.served[name] += 1
        elif waits:
            network.after(waits[0], attempt, client, waits[1:])

    network.keep_calling(load, call)


def waiters(network, name, service, *, threads, start, end, round_trip=0.02, timeout=1):
    """Each thread of one host asks from a new port as soon as it has an answer, or has given up on one."""
    random = network.random(name)

    def call():
        if network.seconds < end:
            is_served = service.serves((network.client(7), random.randrange(1024, 65536)), 48, b"the same")
            network.tried[name] += 1
            network.served[name] += is_served
            network.after(round_trip if is_served else timeout, call)

    for _ in range(threads):
        network.after(start, call)


def senders(network, name, service, load, *, flows, hosts=None, size=200, repeats=False, counted_as=None):
    """Steady flows, each of whose packets counts. More load is more flows, up to so many.

    Each packet is unlike the last, unless the sender only `repeats` a keep-alive.
    """
    random, name = network.random(name), counted_as or name
    first, peak = random.randrange(2**26), max(load.before, load.after)
    ends = [(network.client(first + 263 * (n % (hosts or flows))), 20_000 + n) for n in range(flows)]

    def send():
        active = max(1, math.ceil(flows * load.at(network.seconds) / peak))
        network.tried[name] += 1
        payload = (0 if repeats else network.tried[name]).to_bytes(8)
        network.served[name] += service.serves(ends[network.tried[name] % active], size, payload)

    network.keep_calling(load, send)
