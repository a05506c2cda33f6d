"""`syn_challenge`: a proof of address that costs one round trip, and leaves the connection itself alone.

The challenge is a SYN-ACK that acknowledges the wrong number: one that is below the SYN's by a keyed amount.
A real client must answer with a reset that carries that number, and stays in SYN-SENT (RFC 9293, 3.10.7.3).
Linux then repeats its SYN within milliseconds. The amount is small enough to lie within the window that a
stateful firewall in front of the client allows.

The SYN cache is keyed by the client's address and this number, so the SYN, its repeats and the reset all find
one cell, whatever NAT has done to the ports or to the server's address.
"""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine import gcra
from inline.engine.guard import Context
from inline.engine.leases import Action, Lease, service_match
from inline.engine.tcp.policy import Policy
from inline.engine.tcp.sequence import after
from inline.engine.ttl_set import TtlSet
from inline.units import SECOND
from inline.wire.hashing import mix, mix_address
from inline.wire.packet import TCP, Packet
from inline.wire.siphash import siphash
from inline.wire.syn_ack import syn_ack

MAX_AMOUNT: Final = 60_000
LISTENING_SECONDS: Final = 30
MAX_PUBLIC_SERVICES: Final = 4096


@final
class Challenger:
    def __init__(self, context: Context, policy: Policy) -> None:
        self.policy = policy
        self._context = context
        self._inner_secret, self._outer_secret = secrets_of(context.seed)
        self._limiter = gcra.Limiter()
        # A lease is too costly to build for each challenge.
        self._listening = TtlSet("tcp_public_services", MAX_PUBLIC_SERVICES, SECOND)

    def number(self, source_key: u64, sequence: i64) -> i64:
        """What the challenge to this SYN acknowledges."""
        hashed = mix(mix(source_key ^ self._inner_secret, u64(sequence)), self._outer_secret)
        return after(sequence, -1 - (i64(hashed >> 32) * MAX_AMOUNT >> 32))

    def syn_key(self, source_key: u64, sequence: i64) -> u64:
        return number_key(source_key, self.number(source_key, sequence))

    def spend(self, now: i64) -> bool:
        """Whether `challenges_per_second` allows one more."""
        rate = self.policy.challenges_per_second
        return rate > 0 and self._limiter.allows(SECOND // rate, (rate + 3) // 4, now)

    def challenge(self, syn: Packet, source_key: u64, now: i64) -> bytes:
        """`syn` is addressed as the client sent it. The answer will come there, before any DNAT."""
        public = syn.destination
        key = mix(mix_address(self._context.seed, public), u64(syn.destination_port))
        if not self._listening.holds(key, now):
            self._listening.add(key, now)
            match = service_match(public, TCP, syn.destination_port)
            self._context.leases.ask(Lease(Action.QUEUE_RESETS, match, LISTENING_SECONDS), now)
        return syn_ack(syn, self.number(source_key, syn.sequence))


def secrets_of(seed: u64) -> tuple[u64, u64]:
    """Clients see a part of the hash that these key, so they must not lead back to the seed of the tables."""
    key = int(seed).to_bytes(16)
    return siphash(key, b"inner"), siphash(key, b"outer")


def number_key(source_key: u64, number: i64) -> u64:
    return mix(source_key, u64(number))


def port_key(source_key: u64, client_port: i64) -> u64:
    return mix(source_key, u64(client_port | 1 << 32))
