"""Whose packet is being judged. One `Segment` is reused, and each key is hashed once."""

from typing import Final, final

from mypy_extensions import i64, u64

from inline.engine.tcp.names import target_text
from inline.engine.tcp.policy import Policy
from inline.engine.tcp.target import Target
from inline.wire.address import Address, full_length
from inline.wire.hashing import mix

CLIENT_LENGTH: Final = 64  # an IPv6 host can take any address of its /64, so that is one client


@final
class Segment:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy  # of the server's host
        self.host_key: u64 = 0  # if that host's rules differ, it keeps the caps on its clients apart
        self.client: Address = (0, 0)  # behind NAT64, the IPv4 address
        self.client_key: u64 = 0  # of that address, or of its /64
        self.source_key: u64 = 0  # of the client's address as it is on the wire
        self.family_key: u64 = 0  # of every address of that IP version
        self.client_port: i64 = 0
        self.server: Address = (0, 0)
        self.port: i64 = 0
        self.service_key: u64 = 0
        self.service: Target | None = None  # if it has an entry
        self.key: u64 = 0  # of the connection

    def cap_key(self) -> u64:
        return self.client_key ^ self.host_key

    def service_name(self) -> str:
        return target_text(self.server, full_length(self.server), self.port)

    def syn_ack_key(self, acknowledgement: i64) -> u64:
        return mix(self.key, u64(acknowledgement | 1 << 32))
