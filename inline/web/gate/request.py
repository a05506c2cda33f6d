"""One visitor's request, as nginx describes it."""

import re
from typing import final

from inline.web.clients import Client
from inline.web.gate.http_server import HttpRequest
from inline.web.gate.sites import SitePolicy
from inline.web.gate.urls import normal_path

MAX_TOKENS = 8
COOKIE_PREFIX = "deflect_"
# Plain HTTP cannot replace a cookie that HTTPS has set, so it has a second name for each.
PLAIN_HTTP = "_http"
SESSION_COOKIE = "deflect_session"
SAME, HIDDEN = "same", "hidden"
ORIGIN = re.compile(r"https?://[\w.:\[\]-]{1,260}(?=/|$)", re.ASCII)
BROWSER_HEADERS = ("sec-fetch-site", "sec-fetch-dest", "referer", "origin")
ASSET_TYPES = ("image/", "text/css", "video/", "audio/", "font/", "application/font", "text/event-stream")
ASSET_SUFFIXES = (
    *(".css", ".js", ".mjs", ".map", ".wasm", ".webmanifest"),
    *(".avif", ".gif", ".ico", ".jpeg", ".jpg", ".png", ".svg", ".webp"),
    *(".eot", ".otf", ".ttf", ".woff", ".woff2", ".mp3", ".mp4", ".webm"),
)


def read_cookies(header: str) -> dict[str, str]:
    """Ours only. A browser sends several of one name if their domains differ; a dot joins their values."""
    cookies: dict[str, str] = {}
    for pair in header.split(";"):
        if COOKIE_PREFIX in pair:
            name, _, value = pair.strip().partition("=")
            name = name.removesuffix(PLAIN_HTTP)
            cookies[name] = f"{cookies[name]}.{value}" if name in cookies else value
    return cookies


def tokens_in(cookies: dict[str, str], name: str) -> list[str]:
    """A cookie may hold two tokens, for a visitor with both IPv4 and IPv6."""
    return cookies.get(name, "").split(".", MAX_TOKENS)[:MAX_TOKENS]


@final
class Visitor:
    """What follows from an address, a host, a User-Agent and cookies, which a page's many requests share."""

    def __init__(
        self, client: Client, host: str, site: SitePolicy, agent: str, cookies: dict[str, str]
    ) -> None:
        self.client = client
        self.host = host
        self.site = site
        self.agent = agent
        self.cookies = cookies
        self.session = ""  # as presented, valid or not
        self.session_issued: float | None = None  # if it is ours, and for this client and host
        self.admission = ""  # of such a session; see `sessions`
        self.solutions: list[tuple[str, float]] = []  # each solved puzzle, and its expiry


@final
class GateRequest:
    def __init__(self, visitor: Visitor, sent: HttpRequest, now: float) -> None:
        self.visitor = visitor
        self.headers = sent.headers
        self.method = sent.headers.get("x-requested-method", sent.method)
        self.target = sent.headers.get("x-requested-path", "")
        self.now = now
        self.asked = sent.target  # of the gate

    def set_cookie(self, name: str, value: str, lifetime: int, domain: str = "") -> str:
        scope = f"; Domain={domain}" if domain else ""
        secure = "; Secure" if self.headers.get("x-forwarded-proto") == "https" else ""
        attributes = f"Path=/; Max-Age={lifetime}; HttpOnly; SameSite=Lax{scope}{secure}"
        return f"Set-Cookie: {name}={value}; {attributes}\r\n"

    def is_from_browser(self) -> bool:
        """Whether somebody may be about to solve a puzzle, or a page asked for this and nobody will see one.

        Any bot can look like this. All that it gains is a puzzle where it would have got 403.
        """
        headers = self.headers
        accept = headers.get("accept", "")
        return (
            self.visitor.agent.startswith("Mozilla/")
            or "text/html" in accept
            or accept.startswith(ASSET_TYPES)
            or any(name in headers for name in BROWSER_HEADERS)
            or normal_path(self.target).lower().endswith(ASSET_SUFFIXES)
        )

    def sender(self) -> str:
        """The origin of the page that made this request, or SAME or HIDDEN if that is ours, or nothing."""
        headers = self.headers
        relation = headers.get("sec-fetch-site")
        if relation in ("same-origin", "none"):
            return SAME
        # Plain HTTP has no such header, and a site may hide its Origin. Only its own forms bring our cookie.
        is_plain = headers.get("x-forwarded-proto") == "http"
        if is_plain and headers.get("origin") == "null" and SESSION_COOKIE in self.visitor.cookies:
            return HIDDEN
        named = ORIGIN.match(headers.get("origin") or headers.get("referer", ""))
        # After a redirect through another site, the Referer may still be ours.
        return named[0] if named and relation != "cross-site" else ""
