"""A name server, and the resolvers that ask it."""

import struct

from inline.engine.outcome import ACCEPT, SLIP
from inline.wire.packet import ACK, RST, SYN
from tests.network.network import Capacity, tcp, udp

RETRIES = {"never": (), "as a resolver does": (0.4, 0.8, 1.6)}
ZONE = b"\7example\4test\0"
TXT = b"\0\x10\0\1"
SOA = b"\0\6\0\1\0\0\1\x2c\0\x16" + bytes(22)


class NameServer:
    def __init__(self, network, address, *, capacity=None, answer_size=100):
        self.end = address, 53
        self._network = network
        self._capacity = capacity and Capacity(network, capacity)
        self._answer_size = answer_size

    def answers(self, client, label, exists=True, is_real=False):
        """A real client follows a slip to TCP, whose handshake the gateway sees."""
        verdict = self._verdict(client, label, exists)
        if verdict == SLIP and is_real:
            handshake = [
                tcp(client, self.end, SYN, 1),
                tcp(self.end, client, SYN | ACK, 1, 2),
                tcp(client, self.end, ACK, 2, 2),
            ]
            is_open = all(self._network.judge(each).verdict == ACCEPT for each in handshake)
            self._network.judge(tcp(self.end, client, RST, 2))
            return is_open
        return verdict == ACCEPT

    def _verdict(self, client, label, exists):
        """None if the server loses the query."""
        network, question = self._network, bytes([len(label)]) + label + ZONE + TXT
        query = struct.pack("!6H", client[1], 0, 1, 0, 0, 0) + question
        verdict = network.judge(udp(client, self.end, len(query), query)).verdict
        if verdict != ACCEPT or (self._capacity and not self._capacity.takes()):
            return None if verdict == ACCEPT else verdict
        if exists:
            text = label.ljust(self._answer_size, b".")
            record = b"\xc0\x0c" + TXT + struct.pack("!IH", 300, len(text)) + text
            response = struct.pack("!6H", client[1], 0x8400, 1, 1, 0, 0) + question + record
        else:
            response = struct.pack("!6H", client[1], 0x8403, 1, 0, 1, 0) + question + ZONE + SOA
        return network.judge(udp(self.end, client, len(response), response)).verdict


def resolvers(network, name, server, load, *, addresses, names, missing=0.0, retries="never"):
    """They ask for any of so many names, and a share of them do not exist."""
    random = network.random(name)

    def look_up():
        network.tried[name] += 1
        client, exists = (random.choice(addresses), random.randrange(1024, 65536)), random.random() >= missing
        attempt(
            client, (b"host%d" if exists else b"typo%d") % random.randrange(names), exists, RETRIES[retries]
        )

    def attempt(client, label, exists, waits):
        if server.answers(client, label, exists, is_real=True):
            network.served[name] += 1
        elif waits:
            network.after(waits[0], attempt, client, label, exists, waits[1:])

    network.keep_calling(load, look_up)
