"""The session cookie, by which a decision can name one visitor among many at an address."""

import re

from inline.decisions.model import session_id
from inline.web.gate.request import SESSION_COOKIE, GateRequest, Visitor
from inline.web.gate.tokens import TICKS, Signer
from inline.web.setup import Setup

SAFE_TO_ECHO = re.compile(r"[A-Za-z0-9+/=._-]{1,128}")


class Sessions:
    def __init__(self, setup: Setup) -> None:
        self._rules = setup.http.session
        self._signer = Signer(setup.secret, "session")

    def read(self, visitor: Visitor) -> tuple[str, float | None]:
        """The session presented, and when it began if it is ours.

        One that is not is still looked up, so a denied session stays denied at another address.
        """
        presented = session_id(visitor.cookies.get(SESSION_COOKIE, "")) if self._rules.enabled else ""
        return presented, self._signer.issued_at(presented, _facts(visitor))

    def began_before(self, request: GateRequest, moment: float) -> bool:
        began = request.visitor.session_began
        return began is not None and request.now - self._rules.lifetime < began <= moment - 1 / TICKS

    def headers_for(self, request: GateRequest) -> str:
        """Those that name a valid session, or start one."""
        rules, visitor = self._rules, request.visitor
        if not rules.enabled:
            return ""
        if (
            visitor.session_began is not None and request.now < visitor.session_began + rules.lifetime
            if rules.verify
            else SAFE_TO_ECHO.fullmatch(visitor.session)
        ):
            return f"X-Deflect-Session: {visitor.session}\r\nX-Deflect-Session-New: false\r\n"
        new = self._signer.issue(_facts(visitor), request.now)
        cookie = request.set_cookie(SESSION_COOKIE, new, rules.lifetime)
        return f"X-Deflect-Session: {new}\r\nX-Deflect-Session-New: true\r\n{cookie}"


def _facts(visitor: Visitor) -> str:
    return f"{visitor.client.name}\n{visitor.host}"
