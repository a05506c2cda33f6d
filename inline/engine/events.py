"""What an engine tells the world, as plain values that can cross a process boundary as JSON."""

from enum import StrEnum, auto
from typing import Literal, NamedTuple

from inline.engine.floods.filter import Filter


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


class Action(StrEnum):
    """What the kernel can do, with no worker's help, for the members of a set."""

    DROP_QUERIES = auto()  # from a prefix of DNS clients
    DROP_RESPONSES = auto()  # to a prefix of DNS clients
    QUEUE_QUERIES = auto()  # from a prefix of DNS clients, since they may be intercepted
    DROP_STRAYS = auto()  # packets to a TCP service that belong to no connection
    QUEUE_RESETS = auto()  # to a TCP service's public address, since they may answer a challenge
    PROXY_SYNS = auto()  # answer a TCP service's SYNs with cookies
    CHECK_COOKIES = auto()  # look for those cookies in ACKs that belong to no connection
    RETRY_SYNS = auto()  # drop a stranger's SYN to a TCP service, unless it is a repeat
    XDP_RETRY = auto()  # the same in the XDP program, which has a map in place of a set
    XDP_CHALLENGE = auto()  # that, and answer with a challenge
    XDP_QUESTION = auto()  # drop or slip the copies of one DNS query from a prefix


class Interception(NamedTuple):
    """A query that the XDP program can answer for. Its id and its letters' case may vary."""

    server: str
    query: str  # the DNS message, in hexadecimal
    slip: str  # the same, and as long
    one_in: int  # of the queries, gets the slip; 0 is none
    slips_by_client: bool


class SetUpdate(NamedTuple):
    """Asks the kernel for an action. It lapses by itself, so a dead Inline leaves nothing on."""

    action: Action
    prefix: str  # the clients, or the server's address, as `ipaddress` writes a network
    seconds: int  # 0 ends it now
    port: int = 0  # the server's, if the action is for one service
    interception: Interception | None = None


class FilterUpdate(NamedTuple):
    """Asks the kernel for an automatic filter, which lapses by itself as a set update does."""

    filter: Filter
    seconds: int  # 0 ends it now
    public: str = ""  # the filter's address before DNAT, if that is known


class DropCount(NamedTuple):
    """What the kernel has dropped under one update since it was last asked."""

    action: Action
    prefix: str
    packets: int
    size: int  # in bytes
    port: int = 0


XDP_ACTIONS = (Action.XDP_RETRY, Action.XDP_CHALLENGE, Action.XDP_QUESTION)
SYN_HANDOVERS = (Action.RETRY_SYNS, Action.XDP_RETRY, Action.XDP_CHALLENGE)

# The topic of a peer update: the client at (high, low) finished a TCP handshake, and so holds its address.
PROVEN_CLIENT = "proven_client"
# The address or network at (high, low, prefix length) gets more SYNs than `[floods]` allows.
SYN_FLOOD_TOPIC = "syn_flood"
# The replies of the server at (high, low) do not cross this gateway.
ONE_WAY_TOPIC = "one_way"
# The topics that one guard announces for another kind of guard.
BETWEEN_GUARDS = (PROVEN_CLIENT, SYN_FLOOD_TOPIC, ONE_WAY_TOPIC)
