"""What an engine tells the world, as plain values that can cross a process boundary as JSON."""

from typing import Literal, NamedTuple


class Event(NamedTuple):
    """One line for the log, and one mark on a report's time line.

    A `fault` says that the guard cannot protect. It lapses after 30 s, so repeat it while it lasts.
    """

    at: int
    what: Literal["attack_started", "attack_ended", "defence_on", "defence_off", "notice", "fault"]
    kind: str  # of attack, defence or notice, such as "syn_flood" or "syn_retry"
    target: str  # a service, a zone or a prefix; safe to show
    detail: str


class Episode(NamedTuple):
    """A run of packets that one rule limited for one client or prefix."""

    network: str
    reason: str
    rule: str
    subject: str  # the name or service; safe to show
    first: int
    last: int
    packets: int
    peak_rate: int
    limit: int
    enforced: bool  # false under report-only


class PeerUpdate(NamedTuple):
    """Something that one worker learnt and every other worker should hear."""

    topic: str
    values: tuple[int, ...]


class Saved(NamedTuple):
    """Something that the next worker should start with. A later one with its topic and key replaces it."""

    topic: str  # stored on disk, so a topic whose fields change needs a new name
    key: tuple[int, ...]
    seconds: int  # until it lapses; 0 forgets it now
    values: tuple[int, ...] = ()
    text: str = ""


# The topic of a peer update: the client at (high, low) finished a TCP handshake, and so holds its address.
PROVEN_CLIENT = "proven_client"
# The topics that one guard announces for another kind of guard.
BETWEEN_GUARDS = (PROVEN_CLIENT,)
