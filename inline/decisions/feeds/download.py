"""The child process that fetches and reads one feed, once.

A stranger's server and bytes are dealt with here, so that a slow or huge download can be killed, and costs
the supervisor neither time nor memory. A URL can hold a key, and a server can repeat it, so no message
quotes the URL or what came back.
"""

import base64
import encodings.idna  # noqa: F401  # loaded while this process may still read any file
import hashlib
import http.client
import os
import select
import ssl
import sys
import time
import urllib.request
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.error import HTTPError, URLError
from urllib.parse import unquote, urlsplit

from inline import __version__
from inline.child import Parent
from inline.decisions.lists.reader import Given, read_list
from inline.decisions.model import Decision
from inline.decisions.paused_gc import few_collections, slices
from inline.errors import InlineError
from inline.kernel import privileges
from inline.rules.decisions import FeedRules
from inline.text import counted, decode, read_bytes

SILENCE_SECONDS = 30
SOURCE = "the list"


class Version(NamedTuple):
    """What tells whether a list has changed."""

    etag: str = ""
    modified: str = ""
    digest: str = ""


class _Redirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, req: urllib.request.Request, fp: Any, *more: Any) -> Any:
        fp.close()  # or the whole body would be read, however long
        scheme = urlsplit(more[-1]).scheme
        if scheme != "https" and not scheme == req.type == "http":
            raise InlineError("the server redirects to an address that is not https")
        return super().redirect_request(req, fp, *more)


def fetch(feed: FeedRules, known: Version) -> tuple[bytes | None, Version]:
    """The list, or None if it is still the `known` one. Raises InlineError."""
    if feed.path:
        raw, version = read_bytes(feed.path, str(feed.path), feed.max_mib), Version()
    elif fetched := _download(feed, known):
        raw, version = fetched
    else:
        return None, known
    version = version._replace(digest=hashlib.sha256(raw).hexdigest())
    return None if version.digest == known.digest else raw, version


def _download(feed: FeedRules, known: Version) -> tuple[bytes, Version] | None:
    try:
        tls = ssl.create_default_context(cafile=feed.tls_ca)
    except OSError as error:
        raise InlineError(f"tls_ca {feed.tls_ca} cannot be used: {error.strerror}") from None
    privileges.keep_only()
    opener = urllib.request.build_opener(urllib.request.HTTPSHandler(context=tls), _Redirects)
    try:
        with opener.open(_request(feed.url, known), timeout=SILENCE_SECONDS) as response:
            raw = read_bytes(response, SOURCE, feed.max_mib)
            if response.length or response.status != http.client.OK:
                raise http.client.IncompleteRead(b"")
            return raw, Version(response.headers.get("ETag", ""), response.headers.get("Last-Modified", ""))
    except HTTPError as error:
        if error.code == http.client.NOT_MODIFIED and known.digest:
            return None
        raise InlineError(
            f"the server answered {error.code} {http.client.responses.get(error.code, '')}"
        ) from None
    except http.client.IncompleteRead:
        raise InlineError("the download was cut short") from None
    except OSError as error:
        cause = error.reason if isinstance(error, URLError) else error
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise InlineError(f"the server's certificate is not trusted: {cause.verify_message}") from None
        words = "timed out" if isinstance(cause, TimeoutError) else getattr(cause, "strerror", None)
        raise InlineError(f"the server cannot be reached: {words or 'the connection failed'}") from None
    except (http.client.HTTPException, ValueError):
        raise InlineError("the server's answer is not valid HTTP") from None


def _request(url: str, known: Version) -> urllib.request.Request:
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    headers = {
        "User-Agent": f"inline/{__version__}",
        "If-None-Match": known.etag,
        "If-Modified-Since": known.modified,
    }
    request = urllib.request.Request(
        parts._replace(netloc=host).geturl(),
        headers={name: value for name, value in headers.items() if value},
    )
    if login:
        request.add_unredirected_header(
            "Authorization", f"Basic {base64.b64encode(unquote(login).encode()).decode()}"
        )
    return request


def read(feed: FeedRules, raw: bytes) -> list[tuple[int, int, int, str]]:
    """The three numbers of each network, and its reason. Raises InlineError."""
    template = Decision.make("::", feed.type, now=time.time(), seconds=feed.duration, origin="feed")
    try:
        found = read_list(decode(raw, SOURCE, errors="replace"), SOURCE, template, Given.ALL)
    except InlineError as error:
        raise InlineError(str(error).splitlines()[-1]) from None
    if found.faults and not feed.skip_invalid:
        first = found.faults[0].split(": ")[1]
        raise InlineError(
            f"the list has {counted(len(found.faults), 'bad line')}, first at {first};"
            " `inline decisions import` on a copy says why, and skip_invalid = true takes the rest"
        )
    rows = [(*address, like.reason) for like, addresses in found.groups for address in addresses]
    if not rows:
        raise InlineError("the list holds no address")
    return rows


def _serve(parent: Parent) -> None:
    """The answer is the rows, of which there are none if nothing has changed, and last the version."""
    ticket, (feed, known) = parent.wait_for_command()
    try:
        raw, version = fetch(feed, Version(*known))
        privileges.keep_only()
        with few_collections:
            for rows in slices([] if raw is None else read(feed, raw)):
                parent.answer(ticket, rows, more=True)
        parent.answer(ticket, [version])
    except InlineError as error:
        parent.refuse(ticket, str(error))
    while not parent.flush():
        select.select([], [parent], [])


def main() -> None:
    privileges.name_process("inline-feed")
    privileges.die_with_parent()
    os.nice(10)
    with suppress(ConnectionError):
        _serve(Parent(int(sys.argv[1])))


if __name__ == "__main__":
    main()
