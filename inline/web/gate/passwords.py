"""Making and checking password hashes, and the queue of those that wait to be checked.

A check is slow on purpose, and one thread does them all, so that guessing can take neither the event loop nor
more than one hash's memory. nginx does not wait long for the gate, so a check outlives the request that began
it: the page asks again with the same password, and finds the same check. Clients that have guessed least go
first, and a check that nobody asks about any more is skipped.
"""

import base64
import hashlib
import hmac
import itertools
import secrets
import time
import unicodedata
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import PriorityQueue

from inline.rules.http_values import DIGEST_BYTES, MAX_SCRYPT_BYTES, StoredHash, parse_hash

MAX_PASSWORD_BYTES = 1024
SALT_BYTES = 16
MAX_CHECKS = 1000
ABANDONED_SECONDS = 5


def hash_password(password: str, log_rounds: int = 15, block_size: int = 8, lanes: int = 3) -> str:
    """A salted scrypt hash in the PHC string format. The usual cost takes 32 MiB to check."""
    cost = StoredHash(b"", secrets.token_bytes(SALT_BYTES), log_rounds, block_size, lanes)
    salt, digest = (
        base64.b64encode(part).decode().rstrip("=") for part in (cost.salt, _digest(password, cost))
    )
    return f"$scrypt$ln={log_rounds},r={block_size},p={lanes}${salt}${digest}"


def password_matches(password: str, password_hash: str) -> bool:
    """Slow on purpose. It releases the interpreter's lock, so call it in a thread."""
    stored = parse_hash(password_hash)
    return hmac.compare_digest(_digest(password, stored), stored.digest)


def _digest(password: str, like: StoredHash) -> bytes:
    if not like.salt:
        return hashlib.sha256(password.encode()).digest()
    # Keyboards differ on whether an accented letter is one character or two.
    return hashlib.scrypt(
        unicodedata.normalize("NFC", password).encode(),
        salt=like.salt,
        n=1 << like.log_rounds,
        r=like.block_size,
        p=like.lanes,
        maxmem=2 * MAX_SCRYPT_BYTES,
        dklen=DIGEST_BYTES,
    )


class Check:
    def __init__(self, password: str, hashes: tuple[str, ...]) -> None:
        self.matched: Future[str | None] = Future()  # the hash that the password is right for
        self.asked_at = time.monotonic()
        self._password, self._hashes = password, hashes

    @property
    def is_abandoned(self) -> bool:
        return time.monotonic() - self.asked_at > ABANDONED_SECONDS

    def run(self) -> None:
        if self.is_abandoned:
            self.matched.cancel()
            return
        try:
            right = (each for each in self._hashes if password_matches(self._password, each))
            self.matched.set_result(next(right, None))
        except Exception as error:
            self.matched.set_exception(error)


class PasswordChecks:
    def __init__(self) -> None:
        self._checks: dict[Hashable, Check] = {}
        self._queue: PriorityQueue[tuple[int, int, Check]] = PriorityQueue()
        self._arrivals = itertools.count()
        self._thread = ThreadPoolExecutor(1, "password")

    def find(self, key: Hashable) -> Check | None:
        check = self._checks.get(key)
        if check is None or check.matched.cancelled():
            return None
        check.asked_at = time.monotonic()
        return check

    def has_room(self) -> bool:
        over = [key for key, check in self._checks.items() if check.is_abandoned and check.matched.done()]
        for key in over:
            del self._checks[key]
        return len(self._checks) < MAX_CHECKS

    def start(self, key: Hashable, check: Check, guesses: int) -> Check:
        self._checks[key] = check
        self._queue.put((guesses, next(self._arrivals), check))
        self._thread.submit(lambda: self._queue.get()[-1].run())
        return check

    def finish(self, key: Hashable) -> bool:
        """False if another request with the same password has done so already."""
        return self._checks.pop(key, None) is not None
