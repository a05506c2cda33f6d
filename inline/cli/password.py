"""`inline password`."""

import getpass
import sys

from inline.cli._common import warn
from inline.errors import BadInputError
from inline.web.gate.passwords import MAX_PASSWORD_BYTES, hash_password

SHORTEST_GOOD = 10


def command() -> None:
    """Print a salted, slow hash for a site's password_hash. Asks, or reads one line from a pipe."""
    password = _asked() if sys.stdin.isatty() else _piped()
    if not password:
        raise BadInputError("the password is empty")
    if len(password.encode()) > MAX_PASSWORD_BYTES:
        raise BadInputError(f"the password is longer than {MAX_PASSWORD_BYTES} bytes")
    if any(char < " " for char in password):
        raise BadInputError(
            "the password holds a control character or a second line, which nobody could type"
        )
    if len(password) < SHORTEST_GOOD:
        warn(f"a password of under {SHORTEST_GOOD} characters is easy to guess")
    print(hash_password(password))


def _asked() -> str:
    password = getpass.getpass("Password: ")
    if password != getpass.getpass("Again: "):
        raise BadInputError("the two passwords differ")
    return password


def _piped() -> str:
    raw = sys.stdin.buffer.read(4 * MAX_PASSWORD_BYTES)
    try:
        return raw.decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        raise BadInputError("the password is not UTF-8 text") from None
