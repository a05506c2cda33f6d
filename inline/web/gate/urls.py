"""Paths, spelt one way. Text here is Latin-1, so that each character is one byte of the request."""

import re
from urllib.parse import unquote

PARAMETERS = re.compile(r";[^/]*")


def normal_path(target: str) -> str:
    """The path as nginx's `$uri` has it: no query, decoded once, slashes merged and dots resolved."""
    return _resolved(_decoded(target))


def path_readings(target: str) -> tuple[str, ...]:
    """nginx's reading of a path and, if it differs, that of origins that heed `\\` and `;`.

    nginx passes the path on as it came. So a path is protected if any reading is, and exempt only if all are.
    """
    path = _decoded(target)
    if "\\" in path or ";" in path:
        return _resolved(path), _resolved(PARAMETERS.sub("", path.replace("\\", "/")))
    return (_resolved(path),)


def configured_path(path: str) -> str:
    """A path from the rules file, spelt as a request's is."""
    return normal_path(path.encode().decode("latin-1"))


def _decoded(target: str) -> str:
    return unquote(target.partition("?")[0].partition("#")[0], "latin-1")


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
