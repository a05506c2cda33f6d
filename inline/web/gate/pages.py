"""The two pages that visitors see. Neither loads anything from anywhere."""

import base64
import hashlib
import html
from importlib.resources import files
from string import Template

from inline.web.gate.answers import NO_CACHE, Answer, Reason
from inline.web.setup import MARKER

# Read at import, while the process can still read its own installation.
ASSETS = {asset.name: asset.read_text("utf-8") for asset in (files(__package__) / "assets").iterdir()}


class Page:
    def __init__(self, title: str, part: str, scripts: list[str], own_page: str | None) -> None:
        style = ASSETS["page.css"]
        script = "".join(ASSETS[name] for name in scripts)
        frame = own_page or Template(ASSETS["page.html"]).substitute(title=title, style=style)
        before, _, after = frame.partition(MARKER)
        self._before, self._after = before.encode(), f"<script>{script}</script>{after}".encode()
        self._part = Template(ASSETS[part])
        self._headers = f"Content-Type: text/html; charset=utf-8\r\n{NO_CACHE}"
        # An operator's own page may load what it likes.
        if own_page is None:
            self._headers += (
                f"Content-Security-Policy: default-src 'none'; script-src {_source(script)};"
                f" style-src {_source(style)}; img-src data:; connect-src 'self'; base-uri 'none';"
                " form-action 'none'\r\n"
            )

    def answer(self, status: int, reason: Reason, **values: object) -> Answer:
        part = self._part.substitute({name: html.escape(str(value)) for name, value in values.items()})
        return Answer(status, self._headers, self._before + part.encode() + self._after, reason)


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
