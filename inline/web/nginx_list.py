"""The protected paths, where nginx can find them while the gate is down.

nginx reads its config only when it is reloaded, so a generated `map` would lag behind the rules. But it can
ask the file system during a request, and `$realpath_root` tells it where a link leads. So each host has a
link, and the path of the empty folder that it leads to *is* the list:

    /var/lib/inline-nginx/hosts/example.org -> paths|/wp-admin|=/wp-admin/admin-ajax.php|

An entry is a prefix to close or, after `=`, an exact path to leave open. `deploy/nginx.conf` does the rest,
and closes every page if it finds no list. Where a list cannot be exact, it closes more.
"""

import hashlib
import os
import re
import shutil
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from inline.errors import InlineError
from inline.rules import Rules
from inline.rules.http import HttpRules, Site
from inline.web.gate.sites import password_exceptions, protected_prefixes, sites_by_name
from inline.web.gate.urls import caseless

LINK, VERSION = "hosts", "version-"
# A path holds 4,096 bytes and a name 255, and `shutil` recurses once for each folder.
MAX_BYTES, MAX_FOLDERS, ENTRY_BYTES = 3500, 300, (200, 50, 20, 10, 5, 3, 1)
LAST_LETTER = 0x1FFFF  # that has a case or an accent
UNLISTABLE = re.compile(rb"[|\n\0].*", re.DOTALL)


def folder_of(rules: Rules) -> Path:
    """Beside `state_dir`, which nginx may not enter."""
    return Path(f"{rules.gateway.state_dir}-nginx")


def publish(folder: Path, http: HttpRules) -> str | None:
    """The fault, if nginx now has no list. Raises InlineError if it is left with a wrong one."""
    link, lists = folder / LINK, _lists(http)
    version = folder / (VERSION + hashlib.sha256(repr(sorted(lists.items())).encode()).hexdigest()[:16])
    try:
        if (previous := link.resolve().name) != version.name or not link.exists():
            _write(version, lists)
            # A request may be half way through the previous one.
            for each in folder.glob(f"{VERSION}*"):
                if each.name not in (version.name, previous):
                    shutil.rmtree(each, ignore_errors=True)
    except OSError as error:
        fault = f"{folder}: cannot write the protected paths for nginx: {error.strerror}"
        try:
            if os.path.lexists(link):
                link.unlink()
        except OSError:
            raise InlineError(f"{fault}; it would go by the old ones while the gate is down") from None
        return f"{fault}; every page is closed while the gate is down"
    return None


def _write(version: Path, lists: dict[str, str]) -> None:
    shutil.rmtree(version, ignore_errors=True)
    for each in {*lists.values()}:
        (version / each).mkdir(parents=True, exist_ok=True)
    # Whatever the umask, nginx may pass through these folders, and need not list them.
    for folder in [version.parent, version, *version.rglob("*")]:
        folder.chmod(folder.stat().st_mode | 0o011)
    for name, each in lists.items():
        (version / name).symlink_to(each)
    (version / "|draft").symlink_to(version.name)
    (version / "|draft").replace(version.with_name(LINK))


def _lists(http: HttpRules) -> dict[str, str]:
    sites = sites_by_name(http)
    # nginx tries only the nearest wildcard, so `*` stands for the others too.
    if deeper := [path for name, site in sites.items() if name[:2] == "*." for path in site.protected_paths]:
        paths = (*sites["*"].protected_paths, *deeper)
        sites["*"] = sites["*"].but(protected_paths=paths, protected_path_exceptions=())
    return {name: _list(site) for name, site in sites.items() if len(name) < 256}


def _list(site: Site) -> str:
    closed = {UNLISTABLE.sub(b"", each) for prefix in protected_prefixes(site) for each in _starts(prefix)}
    exact = [b"=" + path.encode("latin-1") for path in password_exceptions(site) if closed and path]
    for most in ENTRY_BYTES:
        entries = {each[:most] for each in closed}
        entries |= {each for each in exact if len(each) <= most and not UNLISTABLE.search(each)}
        text = b"|".join([b"paths", *sorted(entries), b""])
        if len(text) <= MAX_BYTES and text.count(b"/") <= MAX_FOLDERS:
            break
    return os.fsdecode(text)


def _starts(prefix: str) -> Iterator[bytes]:
    """How a spelling of a folded prefix can start. nginx folds only ASCII, so each ends at another letter."""
    letters = unicodedata.normalize("NFD", prefix or "/")[: ENTRY_BYTES[0]]
    for at, letter in enumerate(letters):
        rest = set(letters[at:])
        others = [other for other, fold in _folds().get(letter, ()) if set(fold) <= rest]
        if not letter.isascii():
            others += [letter, *filter(unicodedata.combining, rest)]
        yield from ((letters[:at] + each).encode(errors="surrogateescape") for each in others)
        if not letter.isascii():
            return
    yield letters.encode()


@cache
def _folds() -> dict[str, list[tuple[str, str]]]:
    """By first letter, each character beyond ASCII that folds to something else, and that fold."""
    folds = defaultdict(list)
    for character in map(chr, range(0x80, LAST_LETTER)):
        if (fold := caseless(character)) != character:
            folds[fold[0]].append((character, fold))
    return folds
