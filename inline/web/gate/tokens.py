"""Signed tokens, from which all three cookies are made. The server stores nothing.

A token is the time of issue (5 bytes), a random number (7) and a MAC (16), in hex. The MAC also covers the
facts that the token is bound to, which the server supplies again when it checks one.
"""

import hashlib
import hmac
import os

TIME_BYTES = 5
TICKS = 256  # in a second
STAMP_BYTES = TIME_BYTES + 7
MAC_BYTES = 16
TOKEN_LENGTH = 2 * (STAMP_BYTES + MAC_BYTES)


class Signer:
    """Each purpose has a key of its own, so no token can stand in for another kind."""

    def __init__(self, secret: str, purpose: str) -> None:
        key = hmac.digest(secret.encode(), purpose.encode(), "sha256")
        self._keyed = hashlib.blake2s(key=key, digest_size=MAC_BYTES)

    def issue(self, facts: str, now: float) -> str:
        stamp = (int(now * TICKS).to_bytes(TIME_BYTES) + os.urandom(STAMP_BYTES - TIME_BYTES)).hex()
        return stamp + self._mac(stamp, facts)

    def issued_at(self, token: str, facts: str) -> float | None:
        """None unless the token is ours, and for these facts."""
        if len(token) != TOKEN_LENGTH or not token.isascii():
            return None
        stamp, mac = token[: 2 * STAMP_BYTES], token[2 * STAMP_BYTES :]
        is_ours = hmac.compare_digest(mac, self._mac(stamp, facts))
        return int(stamp[: 2 * TIME_BYTES], 16) / TICKS if is_ours else None

    def _mac(self, stamp: str, facts: str) -> str:
        mac = self._keyed.copy()
        mac.update((stamp + facts).encode())
        return mac.hexdigest()
