"""Where packets are sampled, and where every packet meets the filters.

These rules are in `mangle`, which comes after conntrack and DNAT but before the operator's `filter` table:
a flood that the firewall drops still fills the uplink. Conntrack keeps a new flow only once its first packet
has passed every table, so what a filter drops here leaves no entry, and a flow that has one has been let in
before. The sample is taken before the filters, so that the guard goes on seeing a flood that is dropped.

`replay.kernel.floods` plays these rules' part in replay, so the two change together.
"""

from collections.abc import Iterable, Sequence

from inline.engine.floods import sampling
from inline.engine.floods.filter import RETRY_SECONDS
from inline.engine.floods.policy import lenient_hosts
from inline.engine.floods.sampling import (
    DHCP_ANSWER_PORTS,
    GLIMPSE,
    HANDSHAKE_SECONDS,
    LINK_ICMPV6_TYPES,
    Level,
)
from inline.engine.hosts import Hosts
from inline.kernel.firewall.chains import (
    JUDGING,
    MAX_LISTED,
    Family,
    Plan,
    at_most,
    filled_by_rule,
    port_matches,
)
from inline.kernel.nflog import AFTER_DNAT, BEFORE_DNAT, GROUP, label
from inline.rules import Rules
from inline.rules.dns import DnsRules

TABLE = "mangle"
FLOODS = "INLINE-FLOODS"
SOLICITED = "INLINE-SOLICITED"
UNSOLICITED = "INLINE-UNSOLICITED"
FROM_HOST = "INLINE-FROM-HOST"
ADMITTED = "INLINE-ADMITTED"
SAMPLE = "INLINE-SAMPLE"
SAMPLE_FIRST, SAMPLE_AGAIN, SAMPLE_ANSWER, SAMPLE_FLOW = (
    f"INLINE-{name}" for name in ("FIRST", "AGAIN", "ANSWER", "FLOW")
)
# `filter_writer` fills the chains whose names begin like this. A plan holds these two, empty.
FILTER_PREFIX = "INLINE-FILTER"
OPERATORS = "INLINE-FILTERS"
AUTOMATIC = "INLINE-FILTERS-AUTO"
EMPTY = "-j RETURN"

LEASED = "leased"  # the destinations of automatic filters; when an entry lapses, their filters are skipped
SPARED_SENDERS = "known"
SPARED_PORTS = "served"
SPARED_HOSTS = "lenient"
# The addresses and ports that have come before, and that conntrack has not kept: a filter has dropped their
# packet, or it was TCP whose replies go around the gateway.
CAME = "came"
OPENED = "opened"  # those whose SYN has just been let in; apart, so that a SYN flood cannot fill the other

ICMP = {4: "icmp", 6: "ipv6-icmp"}
ICMP_TYPE = {4: "-p icmp -m icmp --icmp-type", 6: "-p ipv6-icmp -m icmp6 --icmpv6-type"}
ECHO_REQUEST = {4: 8, 6: 128}
SYN = "-p tcp --tcp-flags SYN,ACK,RST SYN"
ACK = "-p tcp --tcp-flags SYN,ACK,RST ACK"
CONFIRMED = "-m conntrack --ctstatus CONFIRMED"
UNCONFIRMED = "-m conntrack --ctstate NEW,ESTABLISHED,INVALID,UNTRACKED ! --ctstatus CONFIRMED"
PAIRED = "-m connlabel --label 102"
PAIRS_PER_SECOND = 100
# A flow's answer has been sampled, or is not to be. A flow that is older than Inline takes no label.
TOLD = "-m connlabel --label 103"
TELL = f"-m connlabel ! --label 103 {TOLD} --set"


def plan_floods(plan: Plan, rules: Rules, *, has_nat: bool, spared: Iterable[str] = ()) -> None:
    """What fits a match in `spared` is sampled, but left to another guard and not to automatic filters."""
    family = plan.family
    watched = {"INPUT": [family.server("dst")], "FORWARD": [family.server("dst")]}
    if has_nat:
        # The gateway's addresses are then its servers' public ones. DNAT leaves a packet at such an address
        # if its port is not forwarded, or if conntrack finds it invalid, as it does a reflected SYN-ACK.
        watched["INPUT"].append("-m addrtype --dst-type LOCAL")
        _plan_pairing(plan)
    for hook in watched:
        plan.add(TABLE, hook, f"-p tcp {TOLD} -g {OPERATORS}")
    plan.add(TABLE, "FORWARD", f"! -p tcp {family.server('src')} -j {FROM_HOST}")
    plan.add(TABLE, "OUTPUT", f"! -p tcp ! -o lo {'' if has_nat else family.server('src')} -j {FROM_HOST}")
    for hook, matches in watched.items():
        plan.add(TABLE, hook, *(f"! -i lo {match} -g {FLOODS}" for match in matches))
    _plan_inbound(plan, rules, spared)
    _plan_outbound(plan)
    _plan_admitted(plan, watched)
    _plan_sampling(plan)


def plan_filters(plan: Plan) -> None:
    """Send every packet to the static and manual filters, unless `plan_floods` has already."""
    for hook in ("INPUT", "FORWARD"):
        plan.add(TABLE, hook, f"-g {OPERATORS}")
    plan.add(TABLE, "OUTPUT", f"! -o lo -j {OPERATORS}")
    plan.add(TABLE, OPERATORS, EMPTY)


def link_traffic(family: Family) -> list[str]:
    """Matches for the packets without which IPv6 cannot find its neighbours."""
    return [f"{ICMP_TYPE[6]} {kind}" for kind in LINK_ICMPV6_TYPES if family.version == 6]


def has_come(family: Family) -> str:
    return family.member(CAME, "src,src")


def note_as_come(family: Family) -> str:
    return f"-j SET --add-set {family.set(CAME)} src,src --exist"


def _plan_inbound(plan: Plan, rules: Rules, spared: Iterable[str]) -> None:
    family = plan.family
    # Conntrack takes a ping for answered once the host has answered the first with the same id.
    ping = f"{ICMP_TYPE[family.version]} {ECHO_REQUEST[family.version]}"
    plan.add(TABLE, FLOODS, f"{SYN} -g {UNSOLICITED}", f"{ping} -g {UNSOLICITED}")
    plan.add(TABLE, FLOODS, f"-m conntrack --ctstate ESTABLISHED,RELATED -g {SOLICITED}")
    # Inline itself keeps DNS out of conntrack. What the operator does may be the host's heaviest flow.
    dns = port_matches("dports", (rules.dns or DnsRules()).ports)
    plan.add(TABLE, FLOODS, *(f"-p udp {ports} -g {UNSOLICITED}" for ports in dns))
    unwatched = [
        "-m conntrack --ctstate UNTRACKED",
        "-p udp --sport {} --dport {}".format(*DHCP_ANSWER_PORTS[family.version]),
        *link_traffic(family),
    ]
    plan.add(TABLE, FLOODS, *(f"{match} -g {OPERATORS}" for match in unwatched), f"-g {UNSOLICITED}")

    finished = f"-p tcp -m conntrack --ctstatus ASSURED {TELL} -m conntrack --ctdir ORIGINAL"
    plan.add(TABLE, SOLICITED, f"{finished} -j {SAMPLE_ANSWER}")
    plan.add(TABLE, SOLICITED, *(f"-p {each} -g {OPERATORS}" for each in ("tcp", ICMP[family.version])))
    plan.add(TABLE, SOLICITED, f"-j {SAMPLE_FLOW}", f"-g {OPERATORS}")

    plan.add(TABLE, UNSOLICITED, f"-j {SAMPLE}", f"-j {OPERATORS}")
    passing = (f"-m set ! --match-set {family.set(LEASED)} dst", family.allowed("src"), *spared)
    plan.add(TABLE, UNSOLICITED, *(f"{match} -j RETURN" for match in passing), f"-j {AUTOMATIC}")
    plan.add(TABLE, AUTOMATIC, EMPTY)
    plan.add_set(LEASED, "hash:net", "timeout 0")
    plan.add_set(SPARED_SENDERS, "hash:ip", f"timeout 0 maxelem {MAX_LISTED}")
    plan.add_set(SPARED_PORTS, "hash:ip,port", f"timeout 0 maxelem {MAX_LISTED}")
    plan.add_list(SPARED_HOSTS, lenient_hosts(Hosts(rules)).exceptions())
    plan.add_set(OPENED, "hash:ip,port", f"timeout {HANDSHAKE_SECONDS} {filled_by_rule(buckets=16384)}")
    plan.add_set(CAME, "hash:ip,port", f"timeout {RETRY_SECONDS} {filled_by_rule(buckets=131072)}")


def _plan_outbound(plan: Plan) -> None:
    version = plan.family.version
    glimpse = f"{at_most(GLIMPSE.per_second, GLIMPSE.burst)} {_log(label(sampling.REFUSAL, 1))}"
    plan.add(
        TABLE,
        FROM_HOST,
        f"-p {ICMP[version]} -m conntrack --ctstate RELATED --ctdir REPLY {glimpse}",
        f"-p {ICMP[version]} -j RETURN",
        f"-m conntrack --ctdir REPLY {TELL} -j {SAMPLE_ANSWER}",
        f"-g {SAMPLE_FLOW}",
    )


def _plan_admitted(plan: Plan, watched: dict[str, list[str]]) -> None:
    """After the operator's firewall, but ahead of any rule that queues."""
    ahead = Plan(plan.family)
    for hook, matches in watched.items():
        unsolicited = (f"! -i lo -m conntrack --ctstate NEW,INVALID {match}" for match in matches)
        ahead.add(JUDGING, hook, *(f"{match} -j {ADMITTED}" for match in unsolicited))
    some = f"{_one_in(sampling.ADMITTED_ONE_IN)} {at_most(GLIMPSE.per_second, GLIMPSE.burst)}"
    ahead.add(
        JUDGING,
        ADMITTED,
        f"{SYN} -j SET --add-set {plan.family.set(OPENED)} src,src",
        f"{SYN} -j RETURN",
        f"{ACK} -m conntrack --ctstate INVALID {note_as_come(plan.family)}",
        f"{some} {_log(label(sampling.ADMITTED, 1))}",
    )
    plan.rules[:0] = ahead.rules


def _plan_sampling(plan: Plan) -> None:
    returning = (f"{match} -g {SAMPLE_AGAIN}" for match in (CONFIRMED, has_come(plan.family)))
    follows_a_syn = f"{ACK} {plan.family.member(OPENED, 'src,src')} {note_as_come(plan.family)}"
    plan.add(TABLE, SAMPLE, f"{SYN} -g {SAMPLE_FIRST}", follows_a_syn, *returning, f"-g {SAMPLE_FIRST}")
    _plan_levels(plan, SAMPLE_FIRST, sampling.SAMPLING, {sampling.FIRST: ""})
    _plan_levels(plan, SAMPLE_AGAIN, sampling.SAMPLING, {sampling.AGAIN: ""})
    _plan_levels(plan, SAMPLE_ANSWER, sampling.THIN_SAMPLING, {sampling.ANSWER: ""})
    # An untracked packet has no direction, and fits only a match that names its state.
    back = "-m conntrack --ctstate ESTABLISHED,UNTRACKED --ctdir REPLY"
    ways = {sampling.FORTH: "-m conntrack --ctdir ORIGINAL", sampling.BACK: back}
    _plan_levels(plan, SAMPLE_FLOW, sampling.THIN_SAMPLING, ways)


def _plan_levels(plan: Plan, chain: str, levels: Sequence[Level], roles: dict[int, str]) -> None:
    """Each role has the match that tells it from the others."""
    for before, level in zip((levels[0], *levels), levels, strict=False):
        if level is not before:
            plan.add(TABLE, chain, f"{_one_in(level.weight // before.weight, '!')} -j RETURN")
        copy = f"{chain}-{level.weight}"
        plan.add(TABLE, chain, f"{at_most(level.per_second, level.burst)} -g {copy}")
        plan.add(
            TABLE,
            copy,
            *(f"{match} {_log(label(role, level.weight))}".strip() for role, match in roles.items()),
        )


def _plan_pairing(plan: Plan) -> None:
    """Log a few new flows both before and after DNAT. `kernel.nflog` pairs them to find public addresses."""
    inbound = f"-m conntrack --ctstate NEW -m set ! --match-set {plan.family.set('servers')} src"
    before = f"{inbound} ! -i lo {at_most(PAIRS_PER_SECOND, 20)} {PAIRED} --set {_log(BEFORE_DNAT)}"
    plan.add(TABLE, "PREROUTING", before)
    after = f"{PAIRED} -m conntrack --ctstate DNAT {at_most(2 * PAIRS_PER_SECOND, 40)} {_log(AFTER_DNAT)}"
    plan.add(TABLE, UNSOLICITED, after)


def _one_in(count: int, negation: str = "") -> str:
    return " ".join(f"-m statistic --mode random {negation} --probability {1 / count}".split())


def _log(prefix: str) -> str:
    return f"-j NFLOG --nflog-group {GROUP} --nflog-prefix {prefix}"
