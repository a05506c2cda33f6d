"""What the gate can say to nginx."""

from enum import StrEnum
from typing import final

NO_CACHE = "Cache-Control: no-cache,no-store\r\n"
PLAIN_TEXT = "Content-Type: text/plain; charset=utf-8\r\n"


class GateReason(StrEnum):
    """The values of `X-Banjax-Decision`, and then Inline's own names for the other answers."""

    LOGGED_IN = "PasswordProtectedPriorityPass"
    LOGGED_IN_AT_PARENT = "PasswordChallengeRoamingPassed"
    PASSWORD_EXCEPTION = "PasswordProtectedPathException"
    TOO_MANY_FAILED_PASSWORDS = "TooManyFailedPassword"
    SITE_ALLOW = "PerSiteAccessGranted"
    SITE_DENY = "PerSiteBlock"
    SITE_AGENT_ALLOW = "PerSiteUAAccessGranted"
    SITE_AGENT_DENY = "PerSiteUABlock"
    GLOBAL_ALLOW = "GlobalAccessGranted"
    GLOBAL_DENY = "GlobalBlock"
    GLOBAL_AGENT_ALLOW = "GlobalUAAccessGranted"
    GLOBAL_AGENT_DENY = "GlobalUABlock"
    RUNTIME_ALLOW = "ExpiringAccessGranted"
    RUNTIME_DENY = "ExpiringBlock"
    CHALLENGE_EXCEPTION = "PerSiteShaInvPathException"
    SITE_WIDE_EXCEPTION = "SiteWideChallengeException"
    CHALLENGE_PASSED = "ShaChallengePassed"
    TOO_MANY_FAILED_CHALLENGES = "TooManyFailedChallenges"
    NO_MENTION = "NoMention"

    CHALLENGE_PAGE = "ChallengePage"
    EARLIER_VISITOR = "EarlierVisitor"
    PASSWORD_PAGE = "PasswordPage"
    PASSWORD_WAITING = "PasswordWaiting"
    LOGIN_CHECK = "LoginCheck"
    RIGHT_PASSWORD = "RightPassword"
    WRONG_PASSWORD = "WrongPassword"
    TOO_MANY_GUESSES = "TooManyGuesses"
    REPORT_ONLY = "ReportOnly"
    FAILED_OPEN = "FailedOpen"
    FAILED_CLOSED = "FailedClosed"
    UNTRUSTED_PEER = "UntrustedPeer"


@final
class GateAnswer:
    def __init__(
        self, status: int, headers: str = "", body: bytes = b"", reason: GateReason | None = None
    ) -> None:
        self.status = status
        self.headers = headers  # whole lines
        self.body = body
        self.reason = reason

    def with_headers(self, more: str) -> "GateAnswer":
        return GateAnswer(self.status, self.headers + more, self.body, self.reason) if more else self


# nginx keeps the connection after a redirect only if the answer has no body.
def grant(reason: GateReason, location: str = "@access_granted") -> GateAnswer:
    return GateAnswer(200, f"X-Accel-Redirect: {location}\r\nX-Banjax-Decision: {reason}\r\n", b"", reason)


def deny(reason: GateReason) -> GateAnswer:
    headers = f"X-Accel-Redirect: @access_denied\r\nX-Banjax-Decision: {reason}\r\n{NO_CACHE}"
    return GateAnswer(403, headers, b"", reason)


def text(status: int, message: str, reason: GateReason | None = None) -> GateAnswer:
    return GateAnswer(status, PLAIN_TEXT + NO_CACHE, f"{message}\n".encode(), reason)
