"""Making and checking password hashes."""

import base64
import hashlib
import hmac
import secrets
import unicodedata

from inline.rules.http_values import DIGEST_BYTES, MAX_SCRYPT_BYTES, StoredHash, parse_hash

MAX_PASSWORD_BYTES = 1024
SALT_BYTES = 16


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
