"""What Inline may do to heavy traffic, by what the host does with it. The first row that fits decides.

Anybody can make a sender known, a silent port a service or a rate usual, by sending packets ahead of a flood.
So only the host's answers, or many minutes without harm, put traffic beyond every limit.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Final, NamedTuple

from inline.engine.floods import vectors
from inline.engine.floods.traffic import LIGHT_SERVICES, Traffic

# Shares of the traffic that the host answers. An opening may take several packets, and an answer a while.
KEEPS_UP: Final = 0.25
ANSWERS_SOME: Final = 0.05
FIRST_OF_A_CROWD: Final = 100  # handshakes


class Treatment(Enum):
    PASS = auto()
    PASS_UNTIL_HARM = auto()
    CHALLENGE = auto()  # by the TCP guard, which can ask a client for proof
    DROP = auto()
    TRICKLE = auto()  # drop all but a few, which show when the host takes it again
    DROP_FIRST_PACKETS = auto()  # of strangers; a second packet passes, and so does its flow
    LIMIT = auto()  # to a share, as harm requires


class Conduct(NamedTuple):
    state: str  # as `inline services` shows it
    fits: Callable[[Traffic], bool]
    treatment: Treatment
    why: str = ""  # it is treated so; said in the attack's record or, of what passes, in a notice

    def is_doubtful(self) -> bool:
        """Whether it may drop what somebody wants, with no harm shown."""
        return self.treatment is Treatment.TRICKLE or self.treatment is Treatment.DROP_FIRST_PACKETS

    def is_attack(self) -> bool:
        return self.treatment is not Treatment.PASS and self.treatment is not Treatment.PASS_UNTIL_HARM


def _is_answered(traffic: Traffic) -> bool:
    return traffic.answers >= KEEPS_UP * traffic.load.packets


def _is_rationed(traffic: Traffic) -> bool:
    return traffic.service is not None and traffic.service.is_rationed and not traffic.is_unrequested()


def _is_syns(traffic: Traffic) -> bool:
    return traffic.kind.vector == vectors.SYN_FLOOD and not traffic.is_usual()


def _may_be_a_crowd(traffic: Traffic) -> bool:
    """The TCP guard lets a sudden crowd in by steps, so at first few of its handshakes finish."""
    return traffic.is_newly_defended and traffic.answers >= FIRST_OF_A_CROWD


def _is_partly_answered(traffic: Traffic) -> bool:
    """It can answer only what a filter passes. Of that it must answer more, as some clients get round one."""
    return (
        traffic.answers >= ANSWERS_SOME * traffic.load.packets
        or traffic.answers >= KEEPS_UP * traffic.limit > 0
    )


def _is_dns(traffic: Traffic) -> bool:
    return traffic.is_queries() and traffic.service is not None and traffic.service.serves(traffic.now)


def _is_known(traffic: Traffic) -> bool:
    if traffic.kind.is_known:
        return not (traffic.is_heavy and (_is_pings(traffic) or traffic.is_closed()))
    return traffic.kind.place == LIGHT_SERVICES and (not traffic.is_heavy or traffic.is_queries())


def _has_long_been_usual(traffic: Traffic) -> bool:
    return traffic.is_old and traffic.is_usual()


def _may_be_usual(traffic: Traffic) -> bool:
    """Resolvers retry from a new port, so a name server whose replies go around the gateway keeps a crowd."""
    return traffic.is_usual() or (traffic.is_queries() and traffic.usual >= 1)


def _is_pings(traffic: Traffic) -> bool:
    return traffic.kind.vector == vectors.PING_FLOOD and not traffic.is_usual()


def _is_anything(traffic: Traffic) -> bool:
    return True


TABLE: Final = (
    Conduct("", _is_rationed, Treatment.PASS),  # `watch` holds it to a budget
    Conduct("answering", _is_answered, Treatment.PASS),
    Conduct("challenged", _may_be_a_crowd, Treatment.PASS),
    Conduct("challenged", _is_syns, Treatment.CHALLENGE),
    Conduct("filtered", Traffic.is_unrequested, Treatment.DROP),
    Conduct("behind", _is_partly_answered, Treatment.PASS, "the host answers some of it"),
    Conduct("", _is_dns, Treatment.PASS),  # what the DNS guard drops is never answered
    Conduct("passing", _is_known, Treatment.PASS_UNTIL_HARM, "its senders or its services were there before"),
    Conduct("filtered", _is_pings, Treatment.TRICKLE, "pings are no service"),
    Conduct("down", Traffic.is_down, Treatment.PASS_UNTIL_HARM, "the service answered until lately"),
    Conduct("filtered", Traffic.is_refused, Treatment.TRICKLE, "the host or the firewall refuses it"),
    Conduct("passing", Traffic.is_steady, Treatment.PASS_UNTIL_HARM, "its senders are steady"),
    Conduct("passing", _has_long_been_usual, Treatment.PASS, "it is not far above the usual"),
    Conduct("passing", _may_be_usual, Treatment.PASS_UNTIL_HARM, "the host was already getting its like"),
    Conduct("filtered", _is_anything, Treatment.DROP_FIRST_PACKETS, "some of it looks like newcomers"),
)
# What `harm` blames takes this row in place of its own.
HARMFUL: Final = Conduct("limited", _is_anything, Treatment.LIMIT, "its senders are the newest")


# And what somebody may want takes this one while there is little of it, whatever else the host is sent.
LIGHT: Final = Conduct("passing", _is_anything, Treatment.PASS)


def row_for(traffic: Traffic) -> Conduct:
    return next(row for row in TABLE if row.fits(traffic))
