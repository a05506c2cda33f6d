"""Paths, spelt one way. Text here is Latin-1, so that each character is one byte of the request."""

import re
import unicodedata
from urllib.parse import unquote

# nginx passes a path on as it came, and origins differ in how they read these. Some resolve `..` before they
# decode or merge slashes, and some never; some take `//a/b` for a host and a path. No browser sends `..`.
LEAVES_FOLDER = re.compile(r"^[/\\]{2}|(?:^|[/\\])\.\.")
# Some read `\` as `/`, and drop `;parameters`.
SEPARATORS = re.compile(r"[\\;]")


def normal_path(target: str) -> str:
    """The path as nginx's `$uri` has it: no query, decoded once, slashes merged and dots resolved."""
    return _resolved(_decoded(target.partition("#")[0]))


def configured_path(path: str) -> str:
    """A path from the rules file, spelt as a request's is."""
    return normal_path(path.encode().decode("latin-1"))


def is_among(target: str, prefixes: tuple[str, ...]) -> bool:
    """Whether any origin could take the target for a path that begins with one of these `folded` prefixes.

    However an origin reads a path, it makes no new segment. So where readings differ, it is enough that
    the last segment of a prefix stands anywhere.
    """
    sent = _decoded(target)
    if LEAVES_FOLDER.search(sent) or SEPARATORS.search(sent):
        sent = folded(sent)
        return any(prefix.rpartition("/")[2] in sent for prefix in prefixes)
    return folded(normal_path(target)).startswith(prefixes)


def certain_path(target: str) -> str:
    """The path, or nothing if an origin could find it in another folder. Exceptions go by this."""
    return "" if LEAVES_FOLDER.search(_decoded(target)) else normal_path(target)


def folded(path: str) -> str:
    """Some origins ignore letter case, and whether an accent is a character of its own. Gives Unicode."""
    if path.isascii():
        return path.lower()
    return unicodedata.normalize("NFC", caseless(path.encode("latin-1").decode(errors="surrogateescape")))


def caseless(letters: str) -> str:
    """By way of capitals, as some origins compare, and to which a dotless i is an i."""
    return unicodedata.normalize("NFD", letters).upper().casefold()


def _decoded(target: str) -> str:
    return unquote(target.partition("?")[0], "latin-1")


def _resolved(path: str) -> str:
    if path.startswith("/") and "//" not in path and "/." not in path:
        return path
    segments = path.split("/")
    kept: list[str] = []
    for segment in segments:
        if segment == "..":
            del kept[-1:]
        elif segment not in ("", "."):
            kept.append(segment)
    if segments[-1] in ("", ".", ".."):
        kept.append("")
    return "/" + "/".join(kept)
