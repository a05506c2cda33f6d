"""One HTTP request, for feeds and webhooks.

A URL can hold a key, and a server can repeat it, so no error quotes the URL or what came back.
"""

import base64
import http.client
import ssl
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from email.message import Message
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import unquote_to_bytes, urlsplit

from inline import __version__
from inline.errors import InlineError

SILENCE_SECONDS = 30


class StatusError(InlineError):
    def __init__(self, status: int, headers: Message) -> None:
        super().__init__(f"the server answered {status} {http.client.responses.get(status, '')}".rstrip())
        self.status = status
        self.headers = headers


class _Redirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, req: urllib.request.Request, fp: Any, *more: Any) -> Any:
        if req.data:  # urllib would follow with a GET, and so lose the body while it reported success
            return None
        fp.close()  # or the whole body would be read, however long
        scheme = urlsplit(more[-1]).scheme
        if scheme != "https" and not scheme == req.type == "http":
            raise InlineError("the server redirects to an address that is not https")
        return super().redirect_request(req, fp, *more)


@contextmanager
def request(
    url: str, headers: Mapping[str, str], body: bytes | None = None, tls: ssl.SSLContext | None = None
) -> Iterator[http.client.HTTPResponse]:
    """A GET, or with a body a POST. Raises InlineError, also for a fault in reading the response."""
    opener = urllib.request.build_opener(urllib.request.HTTPSHandler(context=tls), _Redirects)
    try:
        with opener.open(_prepared(url, headers, body), timeout=SILENCE_SECONDS) as response:
            yield response
    except HTTPError as error:
        raise StatusError(error.code, error.headers) from None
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


def _prepared(url: str, headers: Mapping[str, str], body: bytes | None) -> urllib.request.Request:
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    given = {name: value for name, value in headers.items() if value}
    prepared = urllib.request.Request(
        parts._replace(netloc=host).geturl(), body, {"User-Agent": f"inline/{__version__}", **given}
    )
    if login:
        encoded = base64.b64encode(unquote_to_bytes(login)).decode()
        prepared.add_unredirected_header("Authorization", f"Basic {encoded}")
    return prepared
