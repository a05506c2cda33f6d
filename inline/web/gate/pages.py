"""The two pages that visitors see. Neither loads anything from anywhere."""

import base64
import hashlib
import html
import re
from importlib.resources import files

from inline.web.gate.answers import NO_CACHE, GateAnswer, GateReason
from inline.web.gate.request import GateRequest
from inline.web.setup import MARKER

# A flood is answered with these pages, so they are sent without their comments and indentation.
UNNEEDED = re.compile(r"^ *//.*\n|^ +", re.MULTILINE)
# Read at import, while the process can still read its own installation.
ASSETS = {
    asset.name: UNNEEDED.sub("", asset.read_text("utf-8"))
    for asset in (files(__package__) / "assets").iterdir()
}


class Page:
    def __init__(self, title: str, part: str, scripts: list[str], own_page: str | None) -> None:
        style, leave = ASSETS["page.css"], ASSETS["leave.js"].strip()
        # One block, so that no name of ours meets one of an operator's page.
        script = '"use strict";{' + "".join(ASSETS[name] for name in ("resume.js", *scripts)) + "}"
        frame = own_page or ASSETS["page.html"].format(title=title, style=style)
        before, _, after = frame.partition(MARKER)
        self._before, self._after = before.encode(), f"<script>{script}</script>{after}".encode()
        self._part = ASSETS["part.html"].replace("{part}", ASSETS[part]).replace("{leave}", leave)
        self._headers = f"Content-Type: text/html; charset=utf-8\r\n{NO_CACHE}"
        # An operator's own page may load what it likes.
        if own_page is None:
            self._headers += (
                f"Content-Security-Policy: default-src 'none'; script-src {_source(script)}"
                f" {_source(leave)}; style-src {_source(style)}; img-src data:;"
                " connect-src 'self'; base-uri 'none'\r\n"
            )

    def answer(self, request: GateRequest, status: int, reason: GateReason, **values: object) -> GateAnswer:
        values |= {"host": request.visitor.host, "method": request.method[:20], "sender": request.sender()}
        part = self._part.format_map({name: html.escape(str(value)) for name, value in values.items()})
        return GateAnswer(status, self._headers, self._before + part.encode() + self._after, reason)


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
