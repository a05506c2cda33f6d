"""The child process that fetches and reads one feed, once.

A stranger's server and bytes are dealt with here, so that a slow or huge download can be killed, and costs
the supervisor neither time nor memory. A server can repeat a URL's key, so no message quotes the list.
"""

import encodings.idna  # noqa: F401  # loaded while this process may still read any file
import http.client
import os
import select
import ssl
import time
from contextlib import suppress

from inline import http_client
from inline.child import Parent
from inline.decisions.feeds.cache import Cache, LastReply, digest_of
from inline.decisions.lists.reader import Given, read_list
from inline.decisions.model import Decision
from inline.decisions.paused_gc import few_collections, slices
from inline.errors import InlineError
from inline.kernel import privileges
from inline.rules.decisions import FeedRules
from inline.text import counted, decode, read_bytes
from inline.units import duration_text

SOURCE = "the list"


def fetch(feed: FeedRules, cache: Cache) -> bytes:
    """Raises InlineError."""
    if feed.path:
        return read_bytes(feed.path, str(feed.path), feed.max_mib)
    try:
        tls = ssl.create_default_context(cafile=feed.tls_ca)
    except OSError as error:
        raise InlineError(f"tls_ca {feed.tls_ca} cannot be used: {error.strerror}") from None
    privileges.keep_only()
    last, raw = cache.read()
    if left := last.seconds_to_wait():
        raise InlineError(f"the server has asked to be left alone for another {duration_text(round(left))}")
    try:
        conditions = {"If-None-Match": last.etag, "If-Modified-Since": last.modified}
        with http_client.request(feed.url, conditions, tls=tls) as response:
            raw = read_bytes(response, SOURCE, feed.max_mib)
            if response.length or response.status != http.client.OK:
                raise http.client.IncompleteRead(b"")
    except http_client.StatusError as error:
        if error.status == http.client.NOT_MODIFIED and last.digest:
            return raw
        if header := error.headers.get("Retry-After"):
            cache.write(last.retrying_after(header.strip()))
        raise
    answer = LastReply(
        response.headers.get("ETag", ""), response.headers.get("Last-Modified", ""), digest_of(raw)
    )
    if answer != last:
        cache.write(answer, raw)
    return raw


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
    """The answer is the rows, of which there are none if nothing has changed, and last the digest."""
    ticket, (feed, cache, known) = parent.wait_for_command()
    try:
        digest = digest_of(raw := fetch(feed, cache))
        privileges.keep_only()
        with few_collections:
            for rows in slices([] if digest == known else read(feed, raw)):
                parent.answer(ticket, rows, more=True)
        parent.answer(ticket, [digest])
    except InlineError as error:
        parent.refuse(ticket, str(error))
    while not parent.flush():
        select.select([], [parent], [])


def main() -> None:
    privileges.name_process("inline-feed")
    privileges.die_with_parent()
    os.nice(10)
    with suppress(ConnectionError):
        _serve(Parent())


if __name__ == "__main__":
    main()
