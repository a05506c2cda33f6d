"""Posts one event to a webhook or through Apprise, in a process of its own, which can be killed if it hangs.

The request comes on standard input, since a URL in the arguments would show in `ps`. A failure is one line
on standard output, which never quotes the URL or the answer.
"""

import base64
import json
import logging
import sys
import urllib.error
import urllib.parse
import urllib.request

from inline import __version__


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow one with a GET, and so lose the event while it reported success."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def post_webhook(url: str, body: str) -> str | None:
    parts = urllib.parse.urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    headers = {"Content-Type": "application/json", "User-Agent": f"Inline/{__version__}"}
    if login:
        headers["Authorization"] = f"Basic {base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()}"
    request = urllib.request.Request(parts._replace(netloc=host).geturl(), body.encode(), headers)
    try:
        urllib.request.build_opener(_NoRedirects).open(request).close()
    except urllib.error.HTTPError as error:
        return f"it answered with HTTP status {error.code}"
    except Exception as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        return getattr(cause, "strerror", None) or f"the exchange failed with {type(cause).__name__}"
    return None


def post_apprise(url: str, title: str, body: str, level: str) -> str | None:
    import apprise

    logging.disable()  # its lines can quote the URL
    services = apprise.Apprise()
    if not services.add(url):
        return "Apprise does not understand the URL"
    # Told that this is text, Apprise escapes it for a service that would read markup.
    if not services.notify(body, title, apprise.NotifyType(level), apprise.NotifyFormat.TEXT):
        return "Apprise could not deliver it; `apprise -vv -b test URL` says why"
    return None


def main() -> None:
    request = json.load(sys.stdin)
    if fault := post_apprise(**request) if "title" in request else post_webhook(**request):
        print(fault)
        sys.exit(1)


if __name__ == "__main__":
    main()
