"""Where packets are sampled, and where every packet meets the filters.

These rules are in `mangle`, which comes after conntrack and DNAT but before the operator's `filter` table:
a flood that the firewall drops still fills the uplink. Conntrack keeps a new flow only once its first packet
has passed every table, so what a filter drops here leaves no entry, and a flow that has one has been let in
before. The sample is taken before the filters, so that the guard goes on seeing a flood that is dropped.

`replay.kernel.floods` plays these rules' part in replay, so the two change together.
"""

from collections.abc import Iterable, Iterator, Sequence

from inline.engine.control_traffic import CONTROL_TRAFFIC
from inline.engine.floods import sampling
from inline.engine.floods.filter import RETRY_SECONDS
from inline.engine.floods.policy import lenient_hosts
from inline.engine.floods.sampling import (
    DHCP_ANSWER_PORTS,
    EXEMPT,
    GLIMPSE,
    HANDSHAKE_SECONDS,
    Level,
    closely,
)
from inline.engine.hosts import Hosts
from inline.kernel.firewall.block_chains import matches_for
from inline.kernel.firewall.chains import (
    JUDGING,
    MAX_LISTED,
    Family,
    Plan,
    Side,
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
UNTRACKED = "INLINE-UNTRACKED"
ICMP_TO_HOST = "INLINE-ICMP-IN"
FINISHED = "INLINE-FINISHED"
FROM_HOST = "INLINE-FROM-HOST"
ICMP_FROM_HOST = "INLINE-ICMP-OUT"
UNANSWERED = "INLINE-UNANSWERED"
ADMITTED = "INLINE-ADMITTED"
WATCHED = "INLINE-WATCHED"
SAMPLE_PASSED = "INLINE-PASSED"
SAMPLE = "INLINE-SAMPLE"
SAMPLE_FIRST, SAMPLE_AGAIN, SAMPLE_ANSWER, SAMPLE_FLOW, SAMPLE_ROUGH, SAMPLE_OUTGOING = (
    f"INLINE-{name}" for name in ("FIRST", "AGAIN", "ANSWER", "FLOW", "ROUGH", "OUTGOING")
)
# `filter_writer` fills the chains whose names begin like this. A plan holds these three, empty.
FILTER_PREFIX = "INLINE-FILTER"
OPERATORS = "INLINE-FILTERS"
AUTOMATIC = "INLINE-FILTERS-AUTO"
RATIONS = "INLINE-FILTERS-RATIONS"
EMPTY = "-j RETURN"
# Most of an ordinary day's UDP goes only here. Even an empty set or chain costs it time, so `filter_writer`
# has this chain ask for the watched services and the operator's filters only while there are any.
ANSWERED = "INLINE-ANSWERED"
SAMPLE_ANSWERED = "INLINE-ANSWERED-SAMPLE"

LEASED = "leased"  # the destinations of automatic filters; when an entry lapses, their filters are skipped
WATCHED_SERVICES = "watched"  # the same for rations
HEAVY = "heavy"  # flows by their own port, and networks by their service's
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
NEVER_TRACKED = {4: (), 6: (130, 131, 132, 133, 134, 135, 136, 143, 151, 152, 153)}  # by conntrack itself
SYN = "-p tcp --tcp-flags SYN,ACK,RST SYN"
ACK = "-p tcp --tcp-flags SYN,ACK,RST ACK"
CONFIRMED = "-m conntrack --ctstatus CONFIRMED"
UNCONFIRMED = "-m conntrack --ctstate NEW,ESTABLISHED,INVALID,UNTRACKED ! --ctstatus CONFIRMED"
PAIRED = "-m connlabel --label 102"
PAIRS_PER_SECOND = 100
# A flow's answer has been sampled, or is not to be. A flow that is older than Inline takes no label.
TOLD = "-m connlabel --label 103"
TELL = f"-m connlabel ! --label 103 {TOLD} --set"
FIRST_ERROR = "-m connlabel ! --label 104 -m connlabel --label 104 --set"


def plan_floods(plan: Plan, rules: Rules, *, has_nat: bool, spared: Iterable[str] = ()) -> None:
    """What fits a match in `spared` is sampled, but left to another guard and not to automatic filters."""
    family = plan.family
    watched = {"INPUT": [family.server("dst")], "FORWARD": [family.server("dst")]}
    if has_nat:
        # The gateway's addresses are then its servers' public ones. DNAT leaves a packet at such an address
        # if its port is not forwarded, or if conntrack finds it invalid, as it does a reflected SYN-ACK.
        watched["INPUT"].append("-m addrtype --dst-type LOCAL")
        _plan_pairing(plan)
    answered = f"{TOLD} -m conntrack --ctstate ESTABLISHED"  # a filter also labels the retries that it passes
    for hook in watched:
        plan.add(TABLE, hook, f"-p tcp {answered} -g {OPERATORS}", f"-p udp ! -i lo {answered} -g {ANSWERED}")
    plan.add(TABLE, ANSWERED, *answered_rules(family, is_watching=False, has_filters=True))
    plan.add(TABLE, "FORWARD", f"! -p tcp {family.server('src')} -j {FROM_HOST}")
    plan.add(TABLE, "OUTPUT", f"! -p tcp ! -o lo {'' if has_nat else family.server('src')} -j {FROM_HOST}")
    for hook, matches in watched.items():
        plan.add(TABLE, hook, f"! -i lo {_watched(family, 'dst')} -g {WATCHED}")
        plan.add(TABLE, hook, *(f"! -i lo {match} -g {FLOODS}" for match in matches))
    _plan_inbound(plan, rules, spared)
    _plan_watched(plan)
    _plan_icmp(plan)
    _plan_outbound(plan)
    _plan_admitted(plan, watched)
    _plan_sampling(plan)


def plan_filters(plan: Plan) -> None:
    """Send every packet to the static and manual filters, unless `plan_floods` has already."""
    for hook in ("INPUT", "FORWARD"):
        plan.add(TABLE, hook, f"-g {OPERATORS}")
    plan.add(TABLE, "OUTPUT", f"! -o lo -j {OPERATORS}")
    plan.add(TABLE, OPERATORS, EMPTY)


def answered_rules(family: Family, *, is_watching: bool, has_filters: bool) -> list[str]:
    if is_watching:
        return [f"{_watched(family, 'dst')} -g {WATCHED}", f"-j {SAMPLE_FLOW}", f"-g {OPERATORS}"]
    if has_filters:
        return [f"-j {SAMPLE_ANSWERED}", f"-g {OPERATORS}"]
    return list(_thinning(sampling.THIN_SAMPLING, SAMPLE_FLOW))


def link_traffic(family: Family) -> list[str]:
    """Matches for the packets without which IPv6 cannot find its neighbours."""
    own = (each for each in CONTROL_TRAFFIC[6] if each.icmp_types and each.scope != "error")
    return [match for each in own for match in matches_for(each, family) if family.version == 6]


def has_come(family: Family, port: Side = "src") -> str:
    """With the destination's port, the source may have come from any of its own."""
    return family.member(CAME, f"src,{port}")


def note_as_come(family: Family, port: Side = "src") -> str:
    return f"-j SET --add-set {family.set(CAME)} src,{port} --exist"


def _plan_inbound(plan: Plan, rules: Rules, spared: Iterable[str]) -> None:
    family = plan.family
    plan.add(TABLE, FLOODS, f"{SYN} -g {UNSOLICITED}", f"-p {ICMP[family.version]} -g {ICMP_TO_HOST}")
    plan.add(TABLE, FLOODS, f"-m conntrack --ctstate ESTABLISHED,RELATED -g {SOLICITED}")
    # Inline itself keeps DNS out of conntrack. What the operator does may be the host's heaviest flow.
    dns = port_matches("dports", (rules.dns or DnsRules()).ports)
    plan.add(TABLE, FLOODS, *(f"-p udp {ports} -g {UNSOLICITED}" for ports in dns))
    plan.add(TABLE, FLOODS, f"-m conntrack --ctstate UNTRACKED -g {UNTRACKED}", f"-g {UNSOLICITED}")
    plan.add(TABLE, UNTRACKED, f"-j {SAMPLE_ROUGH}", f"-g {OPERATORS}")

    finished = f"-p tcp -m conntrack --ctstatus ASSURED {TELL} -j {FINISHED}"
    asked_by_host = f"-p udp -m conntrack --ctdir REPLY {TOLD} --set"
    plan.add(TABLE, SOLICITED, finished, asked_by_host, f"! -p tcp -j {SAMPLE_FLOW}", f"-g {OPERATORS}")
    plan.add(TABLE, FINISHED, f"-m conntrack --ctdir ORIGINAL -g {SAMPLE_ANSWER}", f"-g {SAMPLE_FLOW}")

    plan.add(TABLE, UNSOLICITED, f"-j {SAMPLE}", f"-j {OPERATORS}")
    dhcp = "-p udp --sport {} --dport {}".format(*DHCP_ANSWER_PORTS[family.version])
    exempt = (family.allowed("src"), f"{dhcp} {_within(EXEMPT)}", *spared)
    passing = (f"-m set ! --match-set {family.set(LEASED)} dst", *exempt)
    plan.add(TABLE, UNSOLICITED, *(f"{match} -j RETURN" for match in passing), f"-j {AUTOMATIC}")
    plan.add(TABLE, AUTOMATIC, EMPTY)
    plan.add_set(LEASED, "hash:net", "timeout 0")
    plan.add_set(SPARED_SENDERS, "hash:ip", f"timeout 0 maxelem {MAX_LISTED}")
    plan.add_set(SPARED_PORTS, "hash:ip,port", f"timeout 0 maxelem {MAX_LISTED}")
    plan.add_list(SPARED_HOSTS, lenient_hosts(Hosts(rules)).exceptions())
    plan.add_set(OPENED, "hash:ip,port", f"timeout {HANDSHAKE_SECONDS} {filled_by_rule(buckets=16384)}")
    plan.add_set(CAME, "hash:ip,port", f"timeout {RETRY_SECONDS} {filled_by_rule(buckets=131072)}")


def _plan_watched(plan: Plan) -> None:
    rationed = f"-m set ! --match-set {plan.family.set('allow')} src -j {RATIONS}"
    plan.add(TABLE, WATCHED, f"-j {FLOODS}", rationed, f"-g {SAMPLE_PASSED}")
    plan.add(TABLE, RATIONS, EMPTY)
    plan.add_set(WATCHED_SERVICES, "hash:ip,port", "timeout 0")
    plan.add_set(HEAVY, "hash:net,port", f"timeout 0 maxelem {MAX_LISTED}")
    roles = {sampling.PASSED_FIRST: UNCONFIRMED, sampling.PASSED_LATER: CONFIRMED}
    _plan_levels(plan, SAMPLE_PASSED, closely(sampling.THIN_SAMPLING), roles)


def _plan_icmp(plan: Plan) -> None:
    """A request is unsolicited even when the host has answered an earlier one with the same id.

    A stranger can begin a flow and then quote it for ever, so a flow is sure only of its first error.
    """
    version, error = plan.family.version, "-m conntrack --ctstate RELATED"
    solicited = (
        "-m conntrack --ctstate ESTABLISHED --ctdir REPLY",
        f"{error} {_within(EXEMPT)}",
        f"{error} {FIRST_ERROR}",
    )
    plan.add(TABLE, ICMP_TO_HOST, *(f"{match} -g {OPERATORS}" for match in solicited))
    always = (ECHO_REQUEST[version], *NEVER_TRACKED[version])
    plan.add(TABLE, ICMP_TO_HOST, *(f"{ICMP_TYPE[version]} {kind} -g {UNSOLICITED}" for kind in always))
    plan.add(TABLE, ICMP_TO_HOST, f"-m conntrack --ctstate UNTRACKED -g {UNTRACKED}", f"-g {UNSOLICITED}")


def _plan_outbound(plan: Plan) -> None:
    # An error about an untracked query is invalid, and so has no direction.
    refusal = "-m conntrack --ctstate RELATED,INVALID --ctdir REPLY"
    plan.add(TABLE, ICMP_FROM_HOST, f"{refusal} {_within(GLIMPSE)} {_log(label(sampling.REFUSAL, 1))}")
    plan.add(
        TABLE,
        FROM_HOST,
        f"-p {ICMP[plan.family.version]} -g {ICMP_FROM_HOST}",
        f"-m conntrack --ctdir REPLY {TELL} -j {SAMPLE_ANSWER}",
        f"-g {SAMPLE_FLOW}",
    )


def _plan_admitted(plan: Plan, watched: dict[str, list[str]]) -> None:
    """After the operator's firewall, but ahead of any rule that queues."""
    ahead, unanswered, server = Plan(plan.family), "-m conntrack --ctstate NEW,INVALID", plan.family.server
    ahead.add(JUDGING, "INPUT", *(f"! -i lo {unanswered} {each} -j {ADMITTED}" for each in watched["INPUT"]))
    ahead.add(JUDGING, "FORWARD", f"{unanswered} -j {UNANSWERED}")
    outgoing = f"-m conntrack --ctstate NEW {server('src')} -j {SAMPLE_OUTGOING}"
    ahead.add(JUDGING, "OUTPUT", f"! -o lo {outgoing}")
    ahead.add(JUDGING, UNANSWERED, f"{server('dst')} -g {ADMITTED}", outgoing)
    some = f"{_one_in(sampling.ADMITTED_ONE_IN)} {_within(GLIMPSE)}"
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
    from_any_port = f"{_watched(plan.family, 'dst')} {has_come(plan.family, 'dst')}"
    returning = (f"{match} -g {SAMPLE_AGAIN}" for match in (CONFIRMED, has_come(plan.family), from_any_port))
    follows_a_syn = f"{ACK} {plan.family.member(OPENED, 'src,src')} {note_as_come(plan.family)}"
    plan.add(TABLE, SAMPLE, f"{SYN} -g {SAMPLE_FIRST}", follows_a_syn, *returning, f"-g {SAMPLE_FIRST}")
    _plan_close(plan, SAMPLE_FIRST, sampling.SAMPLING, "dst")
    _plan_close(plan, SAMPLE_AGAIN, sampling.SAMPLING, "dst")
    _plan_close(plan, SAMPLE_ANSWER, sampling.THIN_SAMPLING, "src")
    _plan_close(plan, SAMPLE_FLOW, sampling.THIN_SAMPLING, "dst")
    _plan_close(plan, SAMPLE_FLOW, sampling.THIN_SAMPLING, "src")
    _plan_levels(plan, SAMPLE_FIRST, sampling.SAMPLING, {sampling.FIRST: ""})
    _plan_levels(plan, SAMPLE_AGAIN, sampling.SAMPLING, {sampling.AGAIN: ""})
    _plan_levels(plan, SAMPLE_ANSWER, sampling.THIN_SAMPLING, {sampling.ANSWER: ""})
    # An untracked packet has no direction, and fits only a match that names its state.
    back = "-m conntrack --ctstate ESTABLISHED,UNTRACKED --ctdir REPLY"
    ways = {sampling.FORTH: "-m conntrack --ctdir ORIGINAL", sampling.BACK: back}
    _plan_levels(plan, SAMPLE_FLOW, sampling.THIN_SAMPLING, ways)
    plan.add(TABLE, SAMPLE_ANSWERED, *_thinning(sampling.THIN_SAMPLING, SAMPLE_FLOW))
    _plan_levels(plan, SAMPLE_ROUGH, sampling.ROUGH_SAMPLING, {sampling.UNTRACKED: ""})
    _plan_levels(plan, SAMPLE_OUTGOING, sampling.SAMPLING, {sampling.OUTGOING: ""}, JUDGING)


def _plan_levels(
    plan: Plan, chain: str, levels: Sequence[Level], roles: dict[int, str], table: str = TABLE
) -> None:
    """Each role has the match that tells it from the others."""
    plan.add(table, chain, *_thinning(levels, chain))
    for level in levels:
        copies = (f"{match} {_log(label(role, level.weight))}".strip() for role, match in roles.items())
        plan.add(table, f"{chain}-{level.weight}", *copies)


def _plan_close(plan: Plan, chain: str, levels: tuple[Level, ...], side: Side) -> None:
    """Ahead of the chain's own levels, for the packets that have a watched service on this side."""
    close = f"{chain}-CLOSE-{side.upper()}"
    plan.add(TABLE, chain, f"{_watched(plan.family, side)} -g {close}")
    plan.add(TABLE, close, *_thinning(closely(levels), chain))


def _thinning(levels: Sequence[Level], copying: str) -> Iterator[str]:
    weight = 1
    for level in levels:
        if level.weight > weight:
            yield f"{_one_in(level.weight // weight, '!')} -j RETURN"
        weight = level.weight
        yield f"{_within(level)} -g {copying}-{weight}"


def _watched(family: Family, side: Side) -> str:
    return f"-p udp {family.member(WATCHED_SERVICES, f'{side},{side}')}"


def _plan_pairing(plan: Plan) -> None:
    """Log a few new flows both before and after DNAT. `kernel.nflog` pairs them to find public addresses."""
    inbound = f"-m conntrack --ctstate NEW -m set ! --match-set {plan.family.set('servers')} src"
    before = f"{inbound} ! -i lo {at_most(PAIRS_PER_SECOND, 20)} {PAIRED} --set {_log(BEFORE_DNAT)}"
    plan.add(TABLE, "PREROUTING", before)
    after = f"{PAIRED} -m conntrack --ctstate DNAT {at_most(2 * PAIRS_PER_SECOND, 40)} {_log(AFTER_DNAT)}"
    plan.add(TABLE, UNSOLICITED, after)


def _within(level: Level) -> str:
    return at_most(level.per_second, level.burst)


def _one_in(count: int, negation: str = "") -> str:
    return " ".join(f"-m statistic --mode random {negation} --probability {1 / count}".split())


def _log(prefix: str) -> str:
    return f"-j NFLOG --nflog-group {GROUP} --nflog-prefix {prefix}"
