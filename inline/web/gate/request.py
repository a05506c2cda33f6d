"""One visitor's request, as nginx describes it."""

from typing import NamedTuple

from inline.web.clients import Client
from inline.web.gate.sites import SitePolicy
from inline.web.gate.urls import normal_path

MAX_TOKENS = 6
COOKIE_PREFIX = "deflect_"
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
            cookies[name] = f"{cookies[name]}.{value}" if name in cookies else value
    return cookies


class GateRequest(NamedTuple):
    client: Client
    host: str
    site: SitePolicy
    method: str
    target: str
    agent: str
    headers: dict[str, str]
    cookies: dict[str, str]
    now: float

    def tokens(self, name: str) -> list[str]:
        """A cookie may hold two tokens, for a visitor with both IPv4 and IPv6."""
        return self.cookies.get(name, "").split(".", MAX_TOKENS)[:MAX_TOKENS]

    def set_cookie(self, name: str, value: str, lifetime: int, domain: str = "") -> str:
        scope = f"; Domain={domain}" if domain else ""
        secure = "; Secure" if self.headers.get("x-forwarded-proto") == "https" else ""
        attributes = f"Path=/; Max-Age={lifetime}; HttpOnly; SameSite=Lax{scope}{secure}"
        return f"Set-Cookie: {name}={value}; {attributes}\r\n"

    def is_sub_request(self) -> bool:
        """Whether a page asked for this, so that nobody will see the answer or could solve it."""
        headers = self.headers
        if "sec-purpose" in headers or "purpose" in headers:
            return True
        if destination := headers.get("sec-fetch-dest"):
            return destination != "document"
        # Browsers send no Sec-Fetch headers over plain HTTP.
        accept = headers.get("accept", "")
        return "text/html" not in accept and (
            accept.startswith(ASSET_TYPES)
            or "referer" in headers
            or "origin" in headers
            or normal_path(self.target).lower().endswith(ASSET_SUFFIXES)
        )
