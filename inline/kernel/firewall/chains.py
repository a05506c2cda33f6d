"""The plain data that describes Inline's iptables rules and ipsets. Nothing here touches the kernel."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from inline.rules.tcp import spans_of
from inline.rules.values import IPNetwork

Side = Literal["src", "dst"]
Ports = Literal["sports", "dports", "ports"]

SIDES: tuple[Side, ...] = ("src", "dst")
CHAIN_PREFIX = "INLINE-"
SET_PREFIX = "inline-"
NATIVE_TABLE = "inline"  # in nftables' `inet` family, for fragments
HOOKS = ("PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING")
# An accept from a queue skips the rest of its table, so packets are queued in the last table of all.
# It comes after `filter` and after DNAT: it sees only what the operator lets in, with inner addresses.
JUDGING = "security"
JUDGED_HOOKS = ("INPUT", "FORWARD", "OUTPUT")
# It only counts the packets for the servers, so that `kernel.bypass` can tell whether any went around.
ARRIVED = f"{CHAIN_PREFIX}ARRIVED"
PORTS_PER_MATCH = 15
MAX_LISTED = 1 << 21


class Family(NamedTuple):
    version: int
    tool: str
    ipset_name: str

    def set(self, stem: str) -> str:
        return f"{SET_PREFIX}{stem}{self.version}"

    def member(self, stem: str, side: str) -> str:
        return f"-m set --match-set {self.set(stem)} {side}"

    def server(self, side: Side) -> str:
        """The match for a packet with a protected server on this side."""
        return self.member("servers", side)

    def allowed(self, side: Side) -> str:
        return self.member("allow", side)


IPV4 = Family(4, "iptables", "inet")
IPV6 = Family(6, "ip6tables", "inet6")
FAMILIES = (IPV4, IPV6)


class Rule(NamedTuple):
    table: str
    chain: str
    spec: str  # as iptables-restore reads it, after "-A CHAIN"


class IpSet(NamedTuple):
    name: str
    options: str  # as `ipset create` reads them, after the name


@dataclass
class Plan:
    """What one address family needs in the kernel.

    A rule may queue or accept only where Inline comes last: in the JUDGING table, and in a `last_in` chain.
    Elsewhere it comes first. The exception is the answers to TCP challenges, which the worker never accepts.
    """

    family: Family
    rules: list[Rule] = field(default_factory=list)
    sets: list[IpSet] = field(default_factory=list)
    listed: dict[IpSet, Sequence[IPNetwork | str]] = field(default_factory=dict)  # sets that the plan fills

    def add(self, table: str, chain: str, *specs: str) -> None:
        """Append rules to a chain named INLINE-..., or to Inline's own part of a hook such as FORWARD."""
        own = CHAIN_PREFIX + chain if chain in HOOKS else chain
        self.rules += [Rule(table, own, spec) for spec in specs]

    def judge(self, *specs: str) -> None:
        """Append rules that all forwarded and local traffic meets once, loopback included."""
        for hook in JUDGED_HOOKS:
            # A loopback packet has already been through OUTPUT.
            self.add(JUDGING, hook, *(f"! -i lo {spec}" if hook == "INPUT" else spec for spec in specs))

    def add_set(self, stem: str, kind: str, options: str = "") -> None:
        """Create the set `family.set(stem)` if it is missing. Its members outlive a reload."""
        described = f"{kind} family {self.family.ipset_name} {options}".strip()
        made = IpSet(self.family.set(stem), described)
        self.sets = [*(each for each in self.sets if each != made), made]

    def add_list(self, stem: str, networks: Iterable[IPNetwork]) -> None:
        """Make the set `family.set(stem)` hold exactly those of the networks that are of this family."""
        self.add_set(stem, "hash:net", f"maxelem {MAX_LISTED}")
        self.listed[self.sets[-1]] = [each for each in networks if each.version == self.family.version]


def last_in(hook: str) -> str:
    """The chain that follows the operator's rules in this hook, in a table where Inline also comes first."""
    return f"{CHAIN_PREFIX}LAST-{hook}"


def queue_chain(guard: str, client: Side) -> str:
    """The chain, in the JUDGING table, that hands a packet to the worker for the client on this side."""
    return f"{CHAIN_PREFIX}{guard.upper()}-BY-{client.upper()}"


def at_most(per_second: int, burst: int | None = None) -> str:
    return f"-m limit --limit {per_second}/second --limit-burst {burst or per_second}"


def filled_by_rule(buckets: int) -> str:
    """The options of a set that a rule fills. A rule cannot make it grow, so it holds 12 entries a bucket."""
    # `maxelem` is out of reach, because a set that has reached it searches itself at every packet.
    return f"hashsize {buckets} maxelem {1 << 24}"


def port_matches(which: Ports, ports: Iterable[int], *, negated: bool = False) -> list[str]:
    """Matches that together cover the ports, for use after `-p udp` or `-p tcp`.

    Each needs a rule of its own, unless they are negated.
    """
    groups: list[list[str]] = []
    room = 0
    for span in spans_of(ports):
        size = len(set(span))  # a range takes two places
        if size > room:
            groups.append([])
            room = PORTS_PER_MATCH
        groups[-1].append(str(span).replace("-", ":"))
        room -= size
    return [f"-m multiport {'! ' * negated}--{which} {','.join(group)}" for group in groups]
