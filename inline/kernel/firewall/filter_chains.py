"""The iptables rules for a list of filters.

A filter is a rule that tests its match, a chain that applies its limit if it has one, and a chain that drops,
and so counts. The rule leads there by goto, so the first filter that a packet fits decides. The last chain is
apart because a chain that is rewritten loses what it has counted since it was read, and limits change often.

The matches in one rule must all hold, and none can list many ranges. So several ranges are tested as the one
that spans them all, less each gap between them.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from inline.engine.floods.filter import UNLIMITED, Filter, Match, Ranges
from inline.engine.floods.sampling import DNS_RESPONSE
from inline.kernel.drop_log import LOG_DROP
from inline.kernel.enforcer import Held
from inline.kernel.firewall import timers
from inline.kernel.firewall.chains import PORTS_PER_MATCH, Family, Side
from inline.kernel.firewall.flood_chains import (
    AUTOMATIC,
    CAME,
    CONFIRMED,
    EMPTY,
    FILTER_PREFIX,
    HEAVY,
    ICMP_TYPE,
    OPERATORS,
    RATIONS,
    SPARED_HOSTS,
    SPARED_PORTS,
    SPARED_SENDERS,
    TOLD,
    UNCONFIRMED,
    has_come,
    link_traffic,
    note_as_come,
)
from inline.kernel.firewall.save_restore import Chains
from inline.rules.filters import COMMON_PROTOCOLS, MAX_LIMIT, OTHER_PROTOCOLS, PROTOCOLS, TCP_FLAGS
from inline.rules.values import IPNetwork

ICMP_OF = {4: PROTOCOLS["icmp"], 6: PROTOCOLS["icmpv6"]}
UNNAMED_FLAGS = TCP_FLAGS["ece"] | TCP_FLAGS["cwr"]  # iptables' `tcp` match does not know these
# Classic BPF that loads one byte, since RHEL has no `u32` match. IPv4's header can have any length.
LOAD_FLAGS = {4: ("177 0 0 0", "80 0 0 13"), 6: ("48 0 0 53",)}
LOAD_PROTOCOL = {4: ("48 0 0 9",), 6: ("48 0 0 6",)}
FIND_UDP = {4: "177 0 0 0", 6: "1 0 0 40"}  # puts the offset of its header in X
RANGES_PER_MATCH = PORTS_PER_MATCH // 2


def chain_of(held: Held) -> str:
    return f"{FILTER_PREFIX}-{held.id}"


def filter_chains(
    filters: Iterable[Held], family: Family, servers: Sequence[IPNetwork], *, has_nat: bool
) -> Chains:
    chains: Chains = {OPERATORS: [], AUTOMATIC: [], RATIONS: []}
    for each in filters:
        match = each.filter.match
        if match.fragments or not _is_for(match, family):
            continue
        places = [_addresses(match, family)]
        if has_nat and not each.is_automatic and _may_be_public(match, servers):
            translated = f"-m conntrack --ctstate DNAT --ctdir ORIGINAL --ctorigdst {match.to}"
            places.append(f"{_option('-s', match.source)} {translated}")
        spared = _not_spared(each.filter, family)
        leading = (f"{place} {header} {spared}" for place in places for header in _headers(match, family))
        # No one rule can leave out several protocols, so that chain sends them back to meet the next filter.
        jump = "-j" if match.protocol == OTHER_PROTOCOLS else "-g"
        first = chain_of(each)
        chains[first] = [*[LOG_DROP] * bool(each.filter.shares), EMPTY if each.only_reports else "-j DROP"]
        if limits := list(_limit(each, family)):
            first = f"{OPERATORS}-{each.id}"
            chains[first] = [*limits, f"-g {chain_of(each)}"]
        target = f"{_timer(each, family)} {jump} {first}"
        jumps = [" ".join(f"{rule} {target}".split()) for rule in leading]
        if each.filter.shares and match.source:  # a victim's ration goes before its service's
            chains[RATIONS][:0] = jumps
        else:
            chains[RATIONS if each.filter.shares else AUTOMATIC if each.is_automatic else OPERATORS] += jumps
    if chains[OPERATORS]:
        chains[OPERATORS].insert(0, "-i lo -j RETURN")
    return {name: specs or [EMPTY] for name, specs in chains.items()}


def _is_for(match: Match, family: Family) -> bool:
    if network := match.to or match.source:
        return network.version == family.version
    return match.protocol not in ICMP_OF.values() or match.protocol == ICMP_OF[family.version]


def _may_be_public(match: Match, servers: Sequence[IPNetwork]) -> bool:
    """Whether `to` can only mean a protected server by way of DNAT."""
    networks = [network for network in (match.to, match.source) if network]
    return match.to is not None and not any(each.overlaps(server) for each in networks for server in servers)


def _addresses(match: Match, family: Family) -> str:
    if match.to is None and match.source is None:
        return family.server("dst")
    return f"{_option('-s', match.source)} {_option('-d', match.to)}"


def _headers(match: Match, family: Family) -> list[str]:
    """Matches for the rest of the packet, of which at most one can fit."""
    length = _length(match.length)
    if match.protocol == OTHER_PROTOCOLS:
        return [f"! -p udp {length}"]
    if match.protocol == 0:  # which `-p` takes for every protocol
        return [f"{_byte_is(LOAD_PROTOCOL[family.version], 0xFF, 0)} {length}"]
    if match.icmp_types:
        return [f"{ICMP_TYPE[family.version]} {kind} {length}" for kind in match.icmp_types]
    ports = f"{_ports('--sports', match.source_ports)} {_ports('--dports', match.ports)}"
    return [f"-p {each} {_flags(match, family)} {ports} {length}" for each in _protocols(match)] or [length]


def _protocols(match: Match) -> list[str]:
    if match.protocol is None:
        return ["tcp", "udp"] if match.ports or match.source_ports else []
    return [{PROTOCOLS["tcp"]: "tcp", PROTOCOLS["udp"]: "udp"}.get(match.protocol, str(match.protocol))]


def _flags(match: Match, family: Family) -> str:
    def names(bits: int) -> str:
        return ",".join(name.upper() for name, bit in TCP_FLAGS.items() if bit & bits) or "NONE"

    tested = match.flags_set | match.flags_clear
    if tested & UNNAMED_FLAGS:
        return _byte_is(LOAD_FLAGS[family.version], tested, match.flags_set)
    return f"--tcp-flags {names(tested)} {names(match.flags_set)}" if tested else ""


def _byte_is(load: tuple[str, ...], mask: int, value: int) -> str:
    return _bpf(*load, f"84 0 0 {mask}", f"21 0 1 {value}", "6 0 0 1", "6 0 0 0")


def _is_no_query(family: Family, ports: tuple[int, ...]) -> str:
    """At one of these ports, a query has no response flag and one question, as in `sampling`."""
    at_a_port = [f"21 {len(ports) - at} 0 {port}" for at, port in enumerate(ports)]
    is_long_enough = ["128 0 0 0", "28 0 0 0", "53 0 5 14"]  # or a load past its end would return 0
    is_query = ["72 0 0 10", f"69 3 0 {DNS_RESPONSE}", "72 0 0 12", "21 0 1 1"]
    yes, no = "6 0 0 1", "6 0 0 0"
    return _bpf(FIND_UDP[family.version], "72 0 0 2", *at_a_port, yes, *is_long_enough, *is_query, no, yes)


def _bpf(*program: str) -> str:
    return f'-m bpf --bytecode "{len(program)},{",".join(program)}"'


def _ports(option: str, ranges: Ranges) -> str:
    if not ranges:
        return ""
    gaps = _between(ranges)
    groups = (",".join(gaps[at : at + RANGES_PER_MATCH]) for at in range(0, len(gaps), RANGES_PER_MATCH))
    tests = [f"{option} {_range(ranges[0][0], ranges[-1][1])}", *(f"! {option} {each}" for each in groups)]
    return " ".join(f"-m multiport {test}" for test in tests)


def _length(ranges: Ranges) -> str:
    if not ranges:
        return ""
    tests = [
        f"--length {_range(ranges[0][0], ranges[-1][1])}",
        *(f"! --length {gap}" for gap in _between(ranges)),
    ]
    return " ".join(f"-m length {test}" for test in tests)


def _range(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}:{last}"


def _between(ranges: Ranges) -> list[str]:
    return [_range(below + 1, above - 1) for (_, below), (above, _) in pairwise(ranges) if above - below > 1]


def _timer(each: Held, family: Family) -> str:
    """Automatic filters are many and brief, so one set holds the leases of them all."""
    return "" if each.is_automatic or each.expires is None else timers.running(family, each.id)


def _not_spared(filter: Filter, family: Family) -> str:
    """What one filter spares may still meet the next."""
    sets = (
        (SPARED_SENDERS, "src", filter.spared.senders),
        (SPARED_PORTS, "dst,dst", filter.spared.ports),
        (SPARED_HOSTS, "dst", filter.spared.hosts),
    )
    tests = [f"-m set ! --match-set {family.set(stem)} {side}" for stem, side, members in sets if members]
    return " ".join(tests + [_is_no_query(family, filter.spared.queries)] * bool(filter.spared.queries))


def _limit(each: Held, family: Family) -> Iterator[str]:
    def under_limit(name: str, wanted: int) -> str:
        limit = min(wanted, MAX_LIMIT)
        # `limit` is coarse above a few hundred a second. Rules of one name share the first one's rate.
        rate = f"--hashlimit-upto {limit}/second --hashlimit-burst {each.filter.burst(limit)}"
        rate += " --hashlimit-htable-size 1"
        return f"-m hashlimit {rate} --hashlimit-name {name}{each.id}{limit:x}"

    if each.filter.match.protocol == OTHER_PROTOCOLS:
        yield from (f"-p {protocol} -j RETURN" for protocol in COMMON_PROTOCOLS)
    if each.filter.match.protocol in (None, ICMP_OF[6]):
        yield from (f"{link} -j RETURN" for link in link_traffic(family))
    limit, retry_limit = each.filter.limit, each.filter.retry_limit
    if shares := each.filter.shares:
        port: Side = "dst" if shares.retries_by_address else "src"
        flows = [family.member(HEAVY, "src,src")] if shares.flows else []
        networks = [family.member(HEAVY, "src,dst")] if shares.networks else []
        heavy = [(match, under_limit("ih", shares.limit)) for match in (*flows, *networks)]
        back = [(CONFIRMED, ""), (has_come(family, port), "")]
        ahead = len(heavy if shares.takes_retries else flows)
        others = ""  # what fits one class is dropped if that is full, and does not try the next
        for match, own in (*heavy[:ahead], *back, *heavy[ahead:], ("", under_limit("if", limit))):
            yield " ".join(f"{others} {match} {own} {under_limit('ir', retry_limit)} -j RETURN".split())
            others += " " + (UNCONFIRMED if match == CONFIRMED else match.replace("--match", "! --match"))
        yield note_as_come(family, port)
    elif retry_limit:
        again = f"{under_limit('ir', retry_limit)} -j RETURN" if retry_limit < UNLIMITED else EMPTY
        yield f"{CONFIRMED} {again}"
        # That the host answers a retry says nothing of the first packets that it is not shown.
        yield f"{has_come(family)} {TOLD} --set"
        yield f"{has_come(family)} {again}"
        is_first = f"{UNCONFIRMED} -m set ! --match-set {family.set(CAME)} src,src"
        yield f"{is_first if retry_limit < UNLIMITED else ''} {under_limit('if', limit)} -j RETURN".strip()
        yield note_as_come(family)
    elif limit:
        yield f"{under_limit('if', limit)} -j RETURN"


def _option(name: str, value: object) -> str:
    return "" if value is None else f"{name} {value}"
