"""Where unsolicited packets are sampled, and where every packet meets the filters.

These rules are in `mangle`, which comes after conntrack and DNAT but before the operator's `filter` table:
a flood that the firewall drops still fills the uplink. Conntrack keeps a new flow only once its first packet
has passed every table, so what a filter drops here leaves no entry. The sample is taken before the filters,
so that the flood guard goes on seeing a flood that is being dropped.

`replay.kernel.floods` plays these rules' part in replay, so the two change together.
"""

from collections.abc import Iterable

from inline.engine.floods.filter import RETRY_PACKETS, RETRY_SECONDS
from inline.engine.floods.sampling import DHCP_ANSWER_PORTS, LINK_ICMPV6_TYPES, SAMPLING, THINNING
from inline.kernel.firewall.chains import Family, Plan, at_most, filled_by_rule, port_matches
from inline.kernel.nflog import AFTER_DNAT, BEFORE_DNAT, GROUP
from inline.rules import Rules

TABLE = "mangle"
FLOODS = "INLINE-FLOODS"
UNSOLICITED = "INLINE-UNSOLICITED"
SAMPLE = "INLINE-SAMPLE"
COUNT_TRY = "INLINE-COUNT-TRY"
# `filter_writer` fills the chains whose names begin like this. A plan holds these two, empty.
FILTER_PREFIX = "INLINE-FILTER"
OPERATORS = "INLINE-FILTERS"
AUTOMATIC = "INLINE-FILTERS-AUTO"
EMPTY = "-j RETURN"

LEASED = "leased"  # the destinations of automatic filters; when an entry lapses, their filters are skipped
TRYING = "trying"  # the sources and ports that a filter with a limit has lately met, and their packets
TRIED = "tried"  # those that have used up their retries
SOURCES = f"timeout {RETRY_SECONDS} {filled_by_rule(buckets=65536)}"

ICMP = {4: "icmp", 6: "ipv6-icmp"}
ICMP_TYPE = {4: "-p icmp -m icmp --icmp-type", 6: "-p ipv6-icmp -m icmp6 --icmpv6-type"}
ECHO_REQUEST = {4: 8, 6: 128}
SOLICITED = "-m conntrack --ctstate ESTABLISHED,RELATED"
PAIRED = "-m connlabel --label 102"
PAIRS_PER_SECOND = 100


def plan_floods(plan: Plan, rules: Rules, *, has_nat: bool, spared: Iterable[str] = ()) -> None:
    """What fits a match in `spared` is sampled, but left to another guard and not to automatic filters."""
    family = plan.family
    watched = {"INPUT": [family.server("dst")], "FORWARD": [family.server("dst")]}
    if has_nat:
        # The gateway's addresses are then its servers' public ones. DNAT leaves a packet at such an address
        # if its port is not forwarded, or if conntrack finds it invalid, as it does a reflected SYN-ACK.
        watched["INPUT"].append("-m addrtype --dst-type LOCAL")
        _plan_pairing(plan)
    for hook, matches in watched.items():
        plan.add(TABLE, hook, f"! -p {ICMP[family.version]} {SOLICITED} -g {OPERATORS}")
        plan.add(TABLE, hook, *(f"! -i lo {match} -g {FLOODS}" for match in matches))

    # Conntrack takes a ping for answered once the host has answered the first with the same id.
    plan.add(TABLE, FLOODS, f"{ICMP_TYPE[family.version]} {ECHO_REQUEST[family.version]} -g {UNSOLICITED}")
    plan.add(TABLE, FLOODS, f"-p tcp --tcp-flags SYN,ACK,RST SYN -g {UNSOLICITED}")
    unwatched = [
        # Nothing says whether an untracked flow is answered, and it may be the host's heaviest.
        "-m conntrack --ctstate ESTABLISHED,RELATED,UNTRACKED",
        *(f"-p udp {ports}" for ports in port_matches("dports", rules.dns.ports if rules.dns else ())),
        "-p udp --sport {} --dport {}".format(*DHCP_ANSWER_PORTS[family.version]),
        *link_traffic(family),
    ]
    plan.add(TABLE, FLOODS, *(f"{match} -g {OPERATORS}" for match in unwatched), f"-g {UNSOLICITED}")
    plan.add(TABLE, UNSOLICITED, f"-j {SAMPLE}", f"-j {OPERATORS}")
    passing = (f"-m set ! --match-set {family.set(LEASED)} dst", family.allowed("src"), *spared)
    plan.add(TABLE, UNSOLICITED, *(f"{match} -j RETURN" for match in passing), f"-j {AUTOMATIC}")
    plan.add(TABLE, AUTOMATIC, EMPTY)
    plan.add_set(LEASED, "hash:net", "timeout 0")
    _plan_sampling(plan)
    _plan_tries(plan)


def plan_filters(plan: Plan) -> None:
    """Send every packet to the static and manual filters, unless `plan_floods` has already."""
    for hook in ("INPUT", "FORWARD"):
        plan.add(TABLE, hook, f"-g {OPERATORS}")
    plan.add(TABLE, "OUTPUT", f"! -o lo -j {OPERATORS}")
    plan.add(TABLE, OPERATORS, EMPTY)


def link_traffic(family: Family) -> list[str]:
    """Matches for the packets without which IPv6 cannot find its neighbours."""
    return [f"{ICMP_TYPE[6]} {kind}" for kind in LINK_ICMPV6_TYPES if family.version == 6]


def is_retry(family: Family) -> str:
    """The match for a packet that COUNT_TRY has just found to be a retry."""
    return f"{_has_sent_over(family, 1)} -m set ! --match-set {family.set(TRIED)} src,src"


def _plan_sampling(plan: Plan) -> None:
    for level in SAMPLING:
        if level is not SAMPLING[0]:
            plan.add(TABLE, SAMPLE, f"-m statistic --mode random ! --probability {1 / THINNING} -j RETURN")
        copy = f"{SAMPLE}-{level.weight}"
        plan.add(TABLE, SAMPLE, f"{at_most(level.per_second, level.burst)} -g {copy}")
        plan.add(TABLE, copy, _log(str(level.weight)))


def _plan_pairing(plan: Plan) -> None:
    """Log a few new flows both before and after DNAT. `kernel.nflog` pairs them to find public addresses."""
    inbound = f"-m conntrack --ctstate NEW -m set ! --match-set {plan.family.set('servers')} src"
    before = f"{inbound} ! -i lo {at_most(PAIRS_PER_SECOND, 20)} {PAIRED} --set {_log(BEFORE_DNAT)}"
    plan.add(TABLE, "PREROUTING", before)
    after = f"{PAIRED} -m conntrack --ctstate DNAT {at_most(2 * PAIRS_PER_SECOND, 40)} {_log(AFTER_DNAT)}"
    plan.add(TABLE, UNSOLICITED, after)


def _plan_tries(plan: Plan) -> None:
    """Renewing an entry resets its counter, so it takes one set to count and another to remember."""
    family = plan.family
    plan.add_set(TRYING, "hash:ip,port", f"{SOURCES} counters")
    plan.add_set(TRIED, "hash:ip,port", SOURCES)
    add = {stem: f"-j SET --add-set {family.set(stem)} src,src" for stem in (TRYING, TRIED)}
    plan.add(
        TABLE,
        COUNT_TRY,
        f"-m set ! --match-set {family.set(TRYING)} src,src {add[TRYING]}",
        f"{_has_sent_over(family, 1 + RETRY_PACKETS)} {add[TRIED]}",
        f"{family.member(TRIED, 'src,src')} {add[TRIED]} --exist",
    )


def _has_sent_over(family: Family, packets: int) -> str:
    return f"{family.member(TRYING, 'src,src')} ! --update-counters --packets-gt {packets}"


def _log(prefix: str) -> str:
    return f"-j NFLOG --nflog-group {GROUP} --nflog-prefix {prefix}"
