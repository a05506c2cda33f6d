"""Whether a service's replies cross this gateway. Where they do not, no handshake can be proven."""

from typing import Final, final

from mypy_extensions import i64

from inline.engine.alarm import LONG_AGO, SlidingCounter
from inline.engine.tcp.policy import LATE, LOST
from inline.units import SECOND

ONE_WAY_HANDSHAKES: Final = 3
ONE_WAY_HOLD: Final = 60 * SECOND


@final
class Route:
    def __init__(self) -> None:
        self.is_one_way = False
        self.unseen = SlidingCounter()  # finished, says the client, though no reply came by
        self.replied_at: i64 = LONG_AGO
        self.proven_at: i64 = LONG_AGO
        self._unseen_at: i64 = LONG_AGO

    def review(self, is_symmetric: bool, now: i64) -> None:
        """Silence proves nothing, since a full backlog is silent too. It takes ACKs that follow no reply."""
        if is_symmetric:
            self.is_one_way = False
        elif self.shows_one_way():
            self.mark_one_way(now)
        elif self.proven_at - self._unseen_at > ONE_WAY_HOLD:
            self.is_one_way = False

    def shows_one_way(self) -> bool:
        return self.unseen.older_than(LATE) >= ONE_WAY_HANDSHAKES

    def mark_one_way(self, now: i64) -> None:
        self.is_one_way, self._unseen_at = True, now

    def is_two_way(self) -> bool:
        """A quiet service is neither: it takes a reply to tell."""
        return self.replied_at != LONG_AGO and not self.is_one_way

    def hides_replies(self, now: i64) -> bool:
        """Whether every reply goes around the gateway, and not just some."""
        return self.is_one_way and now - self.replied_at > LOST
