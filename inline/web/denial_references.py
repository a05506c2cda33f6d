"""The reference that a denied visitor can quote, and that `inline why` explains.

It holds its own facts, so that neither a flood of denials nor a restart can make Inline forget one: the time
(4 bytes), the reason (1), a checksum of the cause (2), the address (4 or 16), and a checksum against typing
mistakes (1). The cause is the text of a rule or a decision, which is found again by its checksum.
"""

import base64
import zlib
from collections.abc import Iterable
from typing import NamedTuple, Self

from inline.decisions.model import Decision
from inline.decisions.prefix import BITS, Prefix
from inline.web.gate.answers import GateAnswer, GateReason, deny

NO_ADDRESS = Prefix.parse("0.0.0.0")
GROUP = 5
ADDRESS_AT = 7
LOOK_ALIKES = str.maketrans("018", "OIB", "- ")
# Visitors may hold a reference for long, so a reason keeps its place here for good.
MEANINGS = {
    GateReason.SITE_DENY: "the site's deny or block list in the rules held the address",
    GateReason.GLOBAL_DENY: "decisions.deny or decisions.block in the rules held the address",
    GateReason.SITE_AGENT_DENY: "its User-Agent matched the site's user_agents.deny",
    GateReason.GLOBAL_AGENT_DENY: "its User-Agent matched http.user_agents.deny",
    GateReason.RUNTIME_DENY: "a run-time decision was in force",
    GateReason.TOO_MANY_FAILED_CHALLENGES: "it sent too many requests without solving the challenge",
    GateReason.TOO_MANY_FAILED_PASSWORDS: "it sent too many requests without the right password",
    GateReason.FAILED_CLOSED: "the request could not be judged, and may have been for a protected path",
}
REASONS = list(MEANINGS)


class Reference(NamedTuple):
    time: int
    reason: GateReason
    cause: int
    address: Prefix

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError."""
        letters = text.strip().upper().translate(LOOK_ALIKES)
        raw = base64.b32decode(letters + "=" * (-len(letters) % 8))
        facts, check = raw[:-1], raw[-1:]
        length = 8 * (len(facts) - ADDRESS_AT)
        if length not in BITS.values() or check != _checksum(facts)[-1:] or facts[4] >= len(REASONS):
            raise ValueError
        address = Prefix(4 if length == BITS[4] else 6, int.from_bytes(facts[ADDRESS_AT:]), length)
        return cls(int.from_bytes(facts[:4]), REASONS[facts[4]], int.from_bytes(facts[5:ADDRESS_AT]), address)

    def __str__(self) -> str:
        facts = self.time.to_bytes(4) + bytes([REASONS.index(self.reason)]) + self.cause.to_bytes(2)
        facts += self.address.first.to_bytes(self.address.length // 8)
        letters = base64.b32encode(facts + _checksum(facts)[-1:]).decode().rstrip("=")
        return "-".join(letters[at : at + GROUP] for at in range(0, len(letters), GROUP))

    def explanation(self, causes: Iterable[str]) -> str:
        """`causes` are those that are still known."""
        if not self.cause:
            return MEANINGS[self.reason]
        found = next((each for each in causes if _number(each) == self.cause), "it has since been removed")
        return f"{MEANINGS[self.reason]}: {found}"


def denial(reason: GateReason, address: Prefix, now: float, cause: str = "") -> GateAnswer:
    reference = Reference(int(now), reason, _number(cause), address)
    return deny(reason).with_headers(f"X-Inline-Reference: {reference}\r\n")


def cause_of(decision: Decision) -> str:
    session = f" for session {decision.session}" if decision.session else ""
    return f"from {decision.origin}{session}" + (f", because of {decision.reason}" if decision.reason else "")


def _number(cause: str) -> int:
    """0 stands for no cause."""
    return int.from_bytes(_checksum(cause.encode())) % 0xFFFF + 1 if cause else 0


def _checksum(facts: bytes) -> bytes:
    return zlib.crc32(facts).to_bytes(4)
