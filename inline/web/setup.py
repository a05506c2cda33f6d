"""All that the web process is given. The supervisor reads the files, because that process may not."""

import logging
import secrets
from functools import cache
from pathlib import Path
from typing import NamedTuple

from inline.decisions.index import DecisionIndex
from inline.errors import BadInputError, InlineError
from inline.files import DISK_FAULTS, write_atomically
from inline.rules import Rules
from inline.rules.gateway import GatewayRules
from inline.rules.http import SHORTEST_GOOD_SECRET, HttpRules
from inline.text import read_text

SECRET_FILE = "web-secret"
MARKER = "<!-- inline -->"
MAX_PAGE_MIB = 1
MAX_LISTED = 10_000  # by the admin routes

log = logging.getLogger(__name__)


class Setup(NamedTuple):
    rules: Rules  # only the keys that the web process needs
    http: HttpRules
    secret: str
    lists: DecisionIndex  # the static lists, ready for look-up
    challenge_page: str | None = None
    login_page: str | None = None
    wants_reports: bool = False

    @property
    def report_only(self) -> bool:
        return self.rules.only_reports(self.http)


def prepare(rules: Rules, http: HttpRules) -> Setup:
    """Slow for long lists, so call it in a thread."""
    index, gateway = DecisionIndex(rules), GatewayRules().but(nat64_prefixes=rules.gateway.nat64_prefixes)
    for lists in (index.global_lists, *index.site_lists.values()):
        lists.abridge(MAX_LISTED)
    return Setup(
        Rules().but(report_only=rules.report_only, gateway=gateway),
        http,
        http.secret or kept_secret(rules.gateway.state_dir / SECRET_FILE),
        index,
        _own_page(http.challenge.page),
        _own_page(http.login.page),
        wants_reports=rules.kafka is not None,
    )


def kept_secret(path: Path) -> str:
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(path, f"{_new_secret(path)}\n".encode())
        secret = path.read_text(errors="replace").strip()
    except OSError as error:
        if error.errno in DISK_FAULTS:
            log.error("%s: %s; visitors' cookies will last only until Inline stops", path, error.strerror)
            return _new_secret(path)
        raise InlineError(
            f"{path}: cannot keep the cookie secret: {error.strerror}; or set http.secret"
        ) from None
    if len(secret) < SHORTEST_GOOD_SECRET:
        raise InlineError(f"{path}: too short to be the cookie secret; delete it, and a new one is made")
    return secret


@cache
def _new_secret(path: Path) -> str:
    """The same each time, so that a reload keeps it, and stores it once the disk has room."""
    return secrets.token_hex(32)


def _own_page(path: Path | None) -> str | None:
    if path is None:
        return None
    page = read_text(path, limit_mib=MAX_PAGE_MIB)
    if page.count(MARKER) != 1:
        raise BadInputError(f"{path}: must hold {MARKER} once, where Inline's part of the page goes")
    return page
