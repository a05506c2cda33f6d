"""What an engine tells the world, as plain values that can cross a process boundary as JSON."""

from typing import Literal, NamedTuple


class Event(NamedTuple):
    """One line for the log, and one mark on a report's time line."""

    at: int
    what: Literal["attack_started", "attack_ended", "defence_on", "defence_off", "notice"]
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


class SetUpdate(NamedTuple):
    """A request to put a member in an ipset. It lapses by itself, so a dead Inline leaves nothing on."""

    ipset: str
    member: str  # as the ipset command writes it
    seconds: int  # 0 takes it out now


# News that the client at (high, low) finished a TCP handshake, and so holds its address.
PROVEN_CLIENT = "proven_client"
