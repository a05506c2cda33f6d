"""Posts one event to a webhook or through Apprise, in a process of its own, which can be killed if it hangs.

The request comes on standard input, since a URL in the arguments would show in `ps`. A failure is one line
on standard output, which never quotes the URL or the answer.
"""

import json
import logging
import sys

from inline import http_client
from inline.errors import InlineError


def post_webhook(url: str, body: str) -> str | None:
    try:
        with http_client.request(url, {"Content-Type": "application/json"}, body.encode()):
            return None
    except InlineError as error:
        return str(error)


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
