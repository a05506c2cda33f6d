"""The proof of work.

The puzzle is a token in the page. Only the page's script writes the cookie, so a late answer to another
request cannot undo a solution. A solution is the puzzle and a 4-byte counter, such that the SHA-256 of
those 32 bytes starts with enough zero bits.
"""

import hashlib

from inline.web.denial_references import denial
from inline.web.gate.answers import GateAnswer, GateReason, grant
from inline.web.gate.bot_score import INTEGRITY_COOKIE, bot_headers
from inline.web.gate.pages import Page
from inline.web.gate.request import GateRequest, Visitor, tokens_in
from inline.web.gate.state import GateState
from inline.web.gate.tokens import TOKEN_LENGTH, Signer
from inline.web.messages import FAILED, FAILED_CHALLENGE, PASSED
from inline.web.setup import Setup

CHALLENGE_COOKIE = "deflect_challenge3"
SOLUTION_LENGTH = TOKEN_LENGTH + 8
GRANTED = grant(GateReason.CHALLENGE_PASSED)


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
        scripts = ["integrity.js", "challenge.js"] if self._rules.bot_score else ["challenge.js"]
        self._page = Page("Checking your browser", "challenge.html", scripts, setup.challenge_page)

    def solutions_of(self, visitor: Visitor) -> list[tuple[str, float]]:
        """Each puzzle that the visitor has solved, with its expiry."""
        solved = []
        for solution in tokens_in(visitor.cookies, CHALLENGE_COOKIE):
            puzzle = solution[:TOKEN_LENGTH]
            issued = self._signer.issued_at(puzzle, self._facts(visitor))
            if issued is not None and meets_difficulty(solution, self._rules.difficulty):
                solved.append((puzzle, issued + self._rules.lifetime))
        return solved

    def passed(self, request: GateRequest) -> GateAnswer | None:
        """The grant for a solution. Uses count by puzzle, so a second solution to one buys nothing."""
        state, visitor, limit = self._state, request.visitor, self._rules.max_requests_per_minute
        for puzzle, expiry in visitor.solutions:
            if request.now < expiry and (
                not limit or state.solution_uses.hit(puzzle, request.now, 60) <= limit
            ):
                # Many people may share an address, and one who passes speaks for them all.
                state.failures.forget(visitor.client.name)
                state.note_pass(request)
                state.pending.report(PASSED, visitor.client, visitor.host)
                return self._scored(GRANTED, request)
        return None

    def refuse(self, request: GateRequest, *, may_punish: bool = True) -> GateAnswer:
        """The puzzle, or a denial for a client that has had too many."""
        rules, client = self._rules, request.visitor.client
        self._state.pending.report(FAILED, client, request.visitor.host)
        if may_punish and self._state.count_refusal(request, self._http, FAILED_CHALLENGE):
            return self._scored(
                denial(GateReason.TOO_MANY_FAILED_CHALLENGES, client.address, request.now), request
            )
        puzzle = self._signer.issue(self._facts(request.visitor), request.now)
        return self._page.answer(
            request,
            429,
            GateReason.CHALLENGE_PAGE,
            puzzle=puzzle,
            difficulty=rules.difficulty,
            lifetime=rules.lifetime,
        )

    def _facts(self, visitor: Visitor) -> str:
        holder = f"agent {visitor.agent}" if visitor.site.rules.bind_to_user_agent else visitor.client.name
        return f"{self._rules.difficulty}\n{visitor.host}\n{holder}"

    def _scored(self, answer: GateAnswer, request: GateRequest) -> GateAnswer:
        if not self._rules.bot_score:
            return answer
        return answer.with_headers(bot_headers(request.visitor.cookies.get(INTEGRITY_COOKIE, "")))
