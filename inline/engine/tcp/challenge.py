"""`syn_challenge`: a proof of address that costs one round trip, and leaves the connection itself alone.

The challenge is a bare ACK of the wrong number, as a server sends when it still holds an old connection on
the same ports. A real client must answer with a reset that carries that number, and stays in SYN-SENT (RFC
9293, 3.10.7.3). Linux then repeats its SYN within milliseconds.

A middlebox must not take the challenge for the server's reply, or it would drop the real one. So the number
is far below the SYN's, outside any window: pf then forgets the challenge, and sends the reset itself. And it
is no SYN-ACK: conntrack lets an ACK through to a caller and learns nothing from it, whereas Linux 6.1 adopts
a SYN-ACK's own number and options before it looks at what is acknowledged.

How far below is a secret of each address. So a reset names the SYN that it answers, whatever DNAT has done to
the server's address, and nobody can answer for an address whose packets they do not see.
"""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine import gcra
from inline.engine.guard import Context
from inline.engine.leases import Action, Lease, service_match
from inline.engine.tcp.policy import Policy
from inline.engine.tcp.sequence import WRAP, after
from inline.engine.ttl_set import TtlSet
from inline.units import SECOND
from inline.wire.address import Address
from inline.wire.hashing import mix, mix_address
from inline.wire.packet import ACK, TCP, Packet
from inline.wire.siphash import siphash
from inline.wire.tcp_reply import tcp_reply

NEAREST: Final = 1 << 20
FARTHEST: Final = 1 << 30
LISTENING_SECONDS: Final = 30
MAX_PUBLIC_SERVICES: Final = 4096


@final
class Challenger:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._inner_secret, self._outer_secret = secrets_of(context.seed)
        self._limiter = gcra.Limiter()
        self._reported = gcra.Limiter()
        # A lease is too costly to build for each challenge.
        self._listening = TtlSet("tcp_public_services", MAX_PUBLIC_SERVICES, SECOND)

    def distance(self, source_key: u64) -> i64:
        """How far below its SYN's number this address is challenged."""
        hashed = mix(mix(source_key, self._inner_secret), self._outer_secret)
        return NEAREST + (i64(hashed >> 32) * (FARTHEST - NEAREST) >> 32)

    def spend(self, policy: Policy, now: i64) -> bool:
        """Whether `challenges_per_second` allows one more. Report-only spends no real challenge."""
        rate, limiter = policy.challenges_per_second, self._reported if policy.only_reports else self._limiter
        return rate > 0 and limiter.allows(SECOND // rate, (rate + 3) // 4, now)

    def challenge(self, syn: Packet, source_key: u64) -> bytes:
        number = after(syn.sequence, -self.distance(source_key))
        return tcp_reply(syn, ACK, number ^ WRAP, number)

    def listen(self, public: Address, port: i64, now: i64) -> None:
        """Have resets queued before DNAT and the firewall, which would lose an answer."""
        key = mix(mix_address(self._context.seed, public), u64(port))
        if not self._listening.holds(key, now):
            self._listening.add(key, now)
            match = service_match(public, TCP, port)
            self._context.leases.ask(Lease(Action.QUEUE_RESETS, match, LISTENING_SECONDS), now)


def secrets_of(seed: u64) -> tuple[u64, u64]:
    """Clients see a part of the hash that these key, so they must not lead back to the seed of the tables."""
    key = int(seed).to_bytes(16)
    return siphash(key, b"inner"), siphash(key, b"outer")
