"""The proof of work.

The puzzle is a token in the page. Only the page's script writes the cookie, so a late answer to another
request cannot undo a solution. A solution is the puzzle and a 4-byte counter, such that the SHA-256 of
those 32 bytes starts with enough zero bits.
"""

import hashlib

from inline.web.gate.answers import Answer, Reason, deny, grant
from inline.web.gate.bot_score import INTEGRITY_COOKIE, bot_headers
from inline.web.gate.pages import Page
from inline.web.gate.request import GateRequest
from inline.web.gate.state import GateState
from inline.web.gate.tokens import TOKEN_LENGTH, Signer, issued_at
from inline.web.messages import FAILED_CHALLENGE, PASSED
from inline.web.setup import Setup

CHALLENGE_COOKIE = "deflect_challenge3"
SOLUTION_LENGTH = TOKEN_LENGTH + 8
MAX_VERIFIED = 4096
GRANTED = grant(Reason.CHALLENGE_PASSED)


def meets_difficulty(solution: str, difficulty: int) -> bool:
    try:
        digest = hashlib.sha256(bytes.fromhex(solution)).digest()
    except ValueError:
        return False
    return len(solution) == SOLUTION_LENGTH and int.from_bytes(digest[:4]) >> 32 - difficulty == 0


class Challenges:
    def __init__(self, setup: Setup, state: GateState) -> None:
        self._http, self._rules = setup.http, setup.http.challenge
        self._state = state
        self._signer = Signer(setup.secret, "challenge")
        # A page's many requests carry one solution, so it is hashed once and its expiry kept.
        self._verified: dict[tuple[str, str], int] = {}
        scripts = ["integrity.js", "challenge.js"] if self._rules.bot_score else ["challenge.js"]
        self._page = Page("Checking your browser", "challenge.html", scripts, setup.challenge_page)

    def answer(self, request: GateRequest, *, may_block: bool = True) -> Answer:
        rules = self._rules
        holder = f"agent {request.agent}" if request.site.rules.bind_to_user_agent else request.client.name
        facts = f"{rules.difficulty}\n{request.host}\n{holder}"
        for solution in request.tokens(CHALLENGE_COOKIE):
            if self._use(solution, facts, request.now):
                # Many people may share an address, and one who passes speaks for them all.
                self._state.failures.forget(request.client.name)
                self._state.pending.report(PASSED, request.client, request.host)
                return self._scored(GRANTED, request)
        counts = may_block and not request.is_sub_request()
        if self._state.count_failure(request, self._http, FAILED_CHALLENGE, counts=counts):
            return self._scored(deny(Reason.TOO_MANY_FAILED_CHALLENGES), request)
        return self._page.answer(
            429,
            Reason.CHALLENGE_PAGE,
            host=request.host,
            puzzle=self._signer.issue(facts, request.now),
            difficulty=rules.difficulty,
            lifetime=rules.lifetime,
        )

    def _use(self, solution: str, facts: str, now: float) -> bool:
        """Uses are counted by puzzle, so a second solution to the same one buys nothing."""
        if now >= self._verified.get((solution, facts), 0) and not self._verify(solution, facts, now):
            return False
        limit = self._rules.max_requests_per_minute
        return not limit or self._state.solution_uses.hit(solution[:TOKEN_LENGTH], now, 60) <= limit

    def _verify(self, solution: str, facts: str, now: float) -> bool:
        rules = self._rules
        is_ours = self._signer.is_valid(solution[:TOKEN_LENGTH], facts, now, rules.lifetime)
        if not (is_ours and meets_difficulty(solution, rules.difficulty)):
            return False
        if len(self._verified) >= MAX_VERIFIED:
            self._verified.clear()
        self._verified[solution, facts] = issued_at(solution) + rules.lifetime
        return True

    def _scored(self, answer: Answer, request: GateRequest) -> Answer:
        if not self._rules.bot_score:
            return answer
        return answer.with_headers(bot_headers(request.cookies.get(INTEGRITY_COOKIE, "")))
