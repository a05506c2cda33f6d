"""The native nftables rules for fragments, which must come before reassembly. iptables has no table there.

The kernel reassembles for conntrack, and for Inline's DNS rules, in 4 MB that the whole host shares. Two
thousand fragments that never complete fill it for half a minute, and every other fragmented datagram is then
lost. What these rules do about that depends on who asked for reassembly.

- Inline alone. Only the servers' own fragments are reassembled, and all others are forwarded as they come, as
  on a bare gateway. IPv4 fragments for the gateway itself take the same memory whatever we do, so while many
  of those arrive, the servers' fragments are not reassembled either.
- The host's own rules, for NAT or state. Every fragment must be reassembled. But while strangers' fragments
  come fast and none completes a datagram, they are dropped, which keeps the memory for the servers and their
  peers. A few datagrams a second are still let in, and the first that completes ends the dropping.

A fragment has no ports for conntrack to go by. It counts as solicited if it comes from a peer: an address to
which this host has lately sent or forwarded something other than an error or a DNS answer.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from inline.engine.floods.policy import lenient_hosts
from inline.engine.floods.sampling import SAMPLING
from inline.engine.hosts import Hosts
from inline.kernel.enforcer import Held
from inline.kernel.nflog import GROUP
from inline.rules import Rules
from inline.rules.dns import DnsRules
from inline.rules.filters import COMMON_PROTOCOLS, OTHER_PROTOCOLS
from inline.rules.values import IPNetwork

# `fragments.FragmentFilters` fills the chains whose names begin like this.
FILTER_PREFIX = "filter_"
OPERATORS = "filter_operators"
AUTOMATIC = "filter_automatic"
UNFINISHED = "unfinished"  # counts the strangers' fragments that would fill the memory

PEER_SECONDS = 30
MAX_PEERS = 1 << 18
# Even the smallest fragments fill the memory at this rate, so dropping them cannot be worse than not.
FLOOD_RATE = "200/second burst 400 packets"
PROBE_RATE = "4/second"
# Even the largest fragments take little more than half of the memory at this rate.
LOCAL_RATE = "20/second burst 400 packets"
# A priority that a stranger's fragment carries through reassembly, and loses straight after it.
STRANGERS = "494e:4c4e"

NativeChains = dict[str, list[str]]


class Words(NamedTuple):
    """How nft spells what differs between the families."""

    version: int
    ip: str
    address: str
    is_fragment: str
    datagram: str
    echo_request: str


WORDS = {
    4: Words(4, "ip", "ipv4_addr", "ip frag-off & 0x3fff != 0", "ip saddr . ip id", "icmp type echo-request"),
    6: Words(6, "ip6", "ipv6_addr", "exthdr frag exists", "ip6 saddr . frag id", "icmpv6 type echo-request"),
}


class Reassembly(NamedTuple):
    """Who makes the kernel reassemble one family's fragments."""

    by_inline: bool
    by_host: bool
    has_nat: bool


def fragment_table(rules: Rules, reassembly: dict[int, Reassembly]) -> str:
    """The body of the table, as nft reads it."""
    hook = "type filter hook {} priority {}; policy accept;".format
    chains: NativeChains = {
        "arriving": [hook("prerouting", -450)],
        OPERATORS: [],
        AUTOMATIC: [],
        UNFINISHED: ["counter" + " drop" * drops_unfinished(rules)],
    }
    if rules.floods:
        chains |= _sampling()
    if rules.floods or any(each.by_host for each in reassembly.values()):
        chains["leaving"] = [hook("postrouting", 90), *_peer_rules(rules)]
    if any(each.by_host for each in reassembly.values()):
        completed = f"meta priority {STRANGERS} meta priority set 0 update @completing {{ meta nfproto }}"
        chains["reassembled"] = [hook("prerouting", -399), completed]
    sets = [_flag("completing", 1), _flag("flooded", 1), _flag("crowded", 30)]
    lenient = lenient_hosts(Hosts(rules)).exceptions()
    for version, each in reassembly.items():
        words = WORDS[version]
        sets += _sets(words, rules.gateway.servers, lenient)
        chains["arriving"].append(f"{words.is_fragment} iif != lo goto fragment{version}")
        chains |= _family_chains(rules, words, each)
    blocks = (
        f"chain {name} {{\n" + "".join(f"  {rule}\n" for rule in specs) + "}"
        for name, specs in chains.items()
    )
    return "\n".join((*sets, *blocks))


def drops_unfinished(rules: Rules) -> bool:
    return rules.floods is not None and not rules.only_reports(rules.floods)


def _family_chains(rules: Rules, words: Words, reassembly: Reassembly) -> NativeChains:
    version, ip = words.version, words.ip
    is_stranger = f"{ip} saddr != @peers{version}"
    own = [f"jump {OPERATORS}"]
    # The route back tells a server's own fragment from one that forges its address.
    others = [f"{ip} saddr @servers{version} fib saddr . iif oif exists goto own{version}"]
    if version == 6:  # an atomic fragment is a whole datagram, and is judged as one
        others.insert(0, "frag frag-off 0 frag more-fragments 0 accept")
    if rules.floods:
        others.append(f"{is_stranger} {ip} daddr @servers{version} jump sample")
        if reassembly.has_nat:
            others.append(f"{is_stranger} {ip} daddr != @servers{version} fib daddr type local jump sample")
    others += [f"jump {OPERATORS}", f"{is_stranger} {ip} saddr != @allow{version} jump {AUTOMATIC}"]
    if reassembly.by_host:
        others += [
            f"{ip} saddr @peers{version} accept",
            f"meta priority set {STRANGERS}",
            "meta nfproto @completing accept",
            f"limit rate over {FLOOD_RATE} update @flooded {{ meta nfproto }}",
            "meta nfproto != @flooded accept",
            f"{words.datagram} @probes{version} accept",
            f"limit rate {PROBE_RATE} add @probes{version} {{ {words.datagram} }} accept",
            f"goto {UNFINISHED}",
        ]
    elif reassembly.by_inline:
        if version == 4:
            is_local = "fib daddr type { local, broadcast, multicast }"
            others.append(f"{is_local} limit rate over {LOCAL_RATE} update @crowded {{ meta nfproto }}")
            own.append("meta nfproto @crowded notrack")
        others.append("notrack")  # which also skips reassembly
    return {f"own{version}": own, f"fragment{version}": others}


def _peer_rules(rules: Rules) -> Iterator[str]:
    dns_ports = ", ".join(map(str, (rules.dns or DnsRules()).ports or (53,)))
    # A few of a flow's packets are enough, and cost a bulk transfer less than all would.
    yield "meta l4proto tcp numgen random mod 16 != 0 accept"
    if rules.floods:  # which has switched conntrack on
        yield "meta l4proto udp ct state established numgen random mod 8 != 0 accept"
    yield "tcp flags & (syn | rst) != 0 accept"
    yield f"udp sport {{ {dns_ports} }} udp dport != 53 accept"
    for words in WORDS.values():
        remember = f"update @peers{words.version} {{ {words.ip} daddr }}"
        yield f"{words.echo_request} {remember}"
        yield f"meta l4proto != {{ icmp, icmpv6 }} {words.ip} daddr != @servers{words.version} {remember}"


def _sampling() -> NativeChains:
    """The same levels as `flood_chains` has for whole datagrams."""
    specs = []
    for before, level in zip((SAMPLING[0], *SAMPLING), SAMPLING, strict=False):
        if level is not before:
            specs.append(f"numgen random mod {level.weight // before.weight} != 0 return")
        rate = f"{level.per_second}/second burst {level.burst} packets"
        specs.append(f'limit rate {rate} log prefix "{level.weight}" group {GROUP} return')
    return {"sample": specs}


def _sets(words: Words, servers: Iterable[IPNetwork], lenient: Iterable[IPNetwork]) -> list[str]:
    version, address = words.version, words.address

    def holding(name: str, networks: Iterable[IPNetwork]) -> str:
        listed = ", ".join(str(each) for each in networks if each.version == version)
        elements = listed and f"elements = {{ {listed} }};"
        return f"set {name}{version} {{ type {address}; flags interval; auto-merge; {elements} }}"

    return [
        holding("servers", servers),
        holding("lenient", lenient),
        holding("allow", ()),
        f"set peers{version} {{ type {address}; {_lapsing(PEER_SECONDS, MAX_PEERS)} }}",
        f"set probes{version} {{ typeof {words.datagram}; {_lapsing(1, 64)} }}",
    ]


def _flag(name: str, seconds: int) -> str:
    """A set that holds a family for so long after a rule last put it there."""
    return f"set {name} {{ type nf_proto; {_lapsing(seconds, 64)} }}"


def _lapsing(seconds: int, size: int) -> str:
    return f"flags dynamic, timeout; timeout {seconds}s; size {size};"


def filter_chain(each: Held) -> str:
    """The name changes with anything that is in the chain, so a chain that exists is right."""
    return f"{FILTER_PREFIX}{each.id}_{each.filter.limit}_{'report' if each.only_reports else 'drop'}"


def filter_id(chain: str) -> str:
    return chain.split("_")[1]


def filter_chains(filters: Sequence[Held], has_nat: bool) -> NativeChains:
    """The rules that lead to each filter's own chain, and that chain, whose last rule counts."""
    chains: NativeChains = {OPERATORS: [], AUTOMATIC: []}
    for each in filters:
        limit = each.filter.limit
        passing = [f"limit rate {limit}/second burst {limit} packets return"] if limit else []
        chains[filter_chain(each)] = [*passing, "counter" if each.only_reports else "counter drop"]
        deadline = f" meta time < {math.ceil(each.expires)}" if each.expires else ""
        chains[AUTOMATIC if each.is_automatic else OPERATORS] += [
            f"{match}{deadline} jump {filter_chain(each)}" for match in _matches(each, has_nat)
        ]
    return chains


def _matches(each: Held, has_nat: bool) -> Iterator[str]:
    match = each.filter.match
    rest = f" meta l4proto {match.protocol}" if match.protocol is not None else ""
    if match.protocol == OTHER_PROTOCOLS:
        rest = f" meta l4proto != {{ {', '.join(map(str, COMMON_PROTOCOLS))} }}"
    if match.length:
        spans = (f"{first}-{last}" if first < last else str(first) for first, last in match.length)
        rest += f" meta length {{ {', '.join(spans)} }}"
    if match.to and (senders := each.filter.spared.senders):
        rest += f" {WORDS[match.to.version].ip} saddr != {{ {', '.join(senders)} }}"
    if match.to and each.filter.spared.hosts:
        rest += f" {WORDS[match.to.version].ip} daddr != @lenient{match.to.version}"
    ends = [(side, network) for side, network in (("saddr", match.source), ("daddr", match.to)) if network]
    if ends:
        yield " ".join(f"{WORDS[network.version].ip} {side} {network}" for side, network in ends) + rest
        return
    yield from (f"{words.ip} daddr @servers{words.version}{rest}" for words in WORDS.values())
    if has_nat:
        yield f"fib daddr type local{rest}"
