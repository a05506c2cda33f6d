"""The session cookie, by which a decision can name one visitor among many at an address.

A session is a token and then, once the visitor has been let in while no challenge was on, an *admission*:
that time and a random number, in hex. A challenge spares those who were admitted before it. Use renews a
session, and keeps its admission.
"""

import os
import re
from typing import Final

from inline.decisions.index import DecisionIndex
from inline.decisions.model import session_id
from inline.web.gate.answers import GateAnswer, GateReason
from inline.web.gate.request import SESSION_COOKIE, GateRequest, Visitor
from inline.web.gate.tokens import TOKEN_LENGTH, Signer
from inline.web.setup import Setup

SAFE_TO_ECHO = re.compile(r"[A-Za-z0-9+/=._-]{1,128}")
TIME_DIGITS: Final = 12  # of milliseconds
RANDOM_BYTES: Final = 3


class Sessions:
    def __init__(self, setup: Setup, index: DecisionIndex) -> None:
        self._rules = setup.http.session
        self._index = index
        self._signer = Signer(setup.secret, "session")

    def read(self, visitor: Visitor) -> None:
        """A session that is not ours is still looked up, so a denied one stays denied at another address."""
        if self._rules.enabled:
            visitor.session = session_id(visitor.cookies.get(SESSION_COOKIE, ""))
            token, admission = visitor.session[:TOKEN_LENGTH], visitor.session[TOKEN_LENGTH:]
            visitor.session_issued = self._signer.issued_at(token, _facts(visitor, admission))
            visitor.admission = "" if visitor.session_issued is None else admission

    def was_admitted_before(self, request: GateRequest, moment: float) -> bool:
        admission = self._admission(request)
        return bool(admission) and (int(admission[:TIME_DIGITS], 16) + 1) / 1000 <= moment

    def headers_for(self, request: GateRequest, answer: GateAnswer) -> str:
        """Those that name a valid session, or start one."""
        visitor = request.visitor
        if not self._rules.enabled:
            return ""
        if self._keeps(request, answer):
            return f"X-Deflect-Session: {visitor.session}\r\nX-Deflect-Session-New: false\r\n"
        admission = self._admission(request)
        if not admission and answer.reason is GateReason.NO_MENTION:
            admission = hex(int(request.now * 1000))[2:].zfill(TIME_DIGITS) + os.urandom(RANDOM_BYTES).hex()
        new = self._signer.issue(_facts(visitor, admission), request.now) + admission
        cookie = request.set_cookie(SESSION_COOKIE, new, self._rules.lifetime)
        return f"X-Deflect-Session: {new}\r\nX-Deflect-Session-New: true\r\n{cookie}"

    def _keeps(self, request: GateRequest, answer: GateAnswer) -> bool:
        visitor, life = request.visitor, self._life_left(request)
        if life <= 0:
            return not self._rules.verify and bool(SAFE_TO_ECHO.fullmatch(visitor.session))
        if visitor.admission:
            is_due = answer.status == 200 and 2 * life < self._rules.lifetime
        else:
            is_due = answer.reason is GateReason.NO_MENTION
        # A new one would shed the decisions that name this one.
        return not is_due or bool(self._index.exactly(visitor.session, request.now))

    def _admission(self, request: GateRequest) -> str:
        return request.visitor.admission if self._life_left(request) > 0 else ""

    def _life_left(self, request: GateRequest) -> float:
        issued = request.visitor.session_issued
        return 0.0 if issued is None else issued + self._rules.lifetime - request.now


def _facts(visitor: Visitor, admission: str) -> str:
    return f"{visitor.client.name}\n{visitor.host}\n{admission}"
