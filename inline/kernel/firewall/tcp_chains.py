"""The TCP rules: what is queued, and the defences that the engine switches on by filling a set.

`replay.kernel.tcp` plays these rules' part in replay, so the two change together.
"""

from inline.engine.hosts import ByHost, Hosts
from inline.engine.leases import Action
from inline.engine.tcp.allowed import ALLOWED_SAMPLE
from inline.engine.tcp.segment import CLIENT_LENGTH
from inline.engine.tcp.target import PROXY_SAMPLE
from inline.kernel.drop_log import LOG_DROP
from inline.kernel.enforcer import offered
from inline.kernel.firewall.chains import (
    JUDGING,
    Plan,
    Side,
    at_most,
    filled_by_rule,
    port_matches,
    queue_chain,
)
from inline.kernel.firewall.set_writer import STEMS
from inline.kernel.firewall.steering import STRANGERS_OFFSET, queue_rules
from inline.rules import Rules
from inline.rules.tcp import Mode, TcpRules

TO_SERVER = "INLINE-TCP-IN"
FROM_SERVER = "INLINE-TCP-OUT"
ALLOWED = "INLINE-TCP-ALLOWED"
OPENING = "INLINE-TCP-SYN"
RETRY = "INLINE-TCP-RETRY"
STRAY = "INLINE-TCP-STRAY"
INVALID = "INLINE-TCP-INVALID"
ANSWERS = "INLINE-TCP-ANSWERS"
SYNPROXY = "INLINE-SYNPROXY"
PROXIED = "INLINE-SYNPROXY-OUT"

STRAYS = STEMS[Action.DROP_STRAYS]
CHALLENGING = STEMS[Action.QUEUE_RESETS]
PROXY = STEMS[Action.PROXY_SYNS]
COOKIES = STEMS[Action.CHECK_COOKIES]
RETRYING = STEMS[Action.DROP_FIRST_SYNS]
DROPPED = "dropped"  # the addresses and ports whose SYN or stray the chains have dropped
DROPPED_SECONDS = 4
ADOPTIONS_PER_SECOND = 5000  # of flows that conntrack has lost, by each of the ways back in
REFUSED = "refused"  # flows that a server has said are none of its own
REFUSED_SECONDS = 10
KNOWN_SYNS_PER_SECOND = 200  # from one client; a flood that forges its address then joins the strangers
SEEN = "seen"  # flows that have sent an ACK which conntrack does not follow
FILLED_BY_RULE = filled_by_rule(buckets=32768)
CLIENTS = "clients"  # those that have finished a handshake within `known_good_timeout`
LISTED = "tcp-allowed"  # the allow list of the rules file, which the workers know too
# A label and not a connmark, which other rules copy to the packet and route by.
HANDSHAKE_SEEN = "-m connlabel --label 101"
ASSURED = "-m conntrack --ctstatus ASSURED"

SYN = "-p tcp --tcp-flags SYN,ACK,RST SYN"
NOT_SYN = "-p tcp ! --tcp-flags SYN,ACK,RST SYN"
FLAGGED = "-p tcp ! --tcp-flags SYN,FIN,RST NONE"
UNFLAGGED = "-p tcp --tcp-flags SYN,FIN,RST NONE"
PLAIN_ACK = "-p tcp --tcp-flags SYN,FIN,RST,ACK ACK"
DATA = "-p tcp --tcp-flags SYN,FIN,RST,PSH,ACK PSH,ACK"
MID_STREAM = "-p tcp --tcp-flags SYN,RST,ACK ACK"
BARE_RESET = "-p tcp --tcp-flags RST,ACK RST"
FORGED_BY_PROXY = "-m addrtype ! --src-type LOCAL"
# SYNPROXY's SYN-ACK has a zero window, which tells it from that of a server on this host. These classic BPF
# programs load the window, after IPv4's header of any length or IPv6's of 40 bytes, and compare it with 0.
ZERO_WINDOW = {
    4: "5,177 0 0 0,72 0 0 14,21 0 1 0,6 0 0 1,6 0 0 0",
    6: "4,40 0 0 54,21 0 1 0,6 0 0 1,6 0 0 0",
}


def plan_tcp(plan: Plan, rules: Rules) -> None:
    tcp = rules.tcp
    if tcp is None or not tcp.ports:
        return
    actions = offered(rules)
    if uses_proxy(rules):
        _plan_proxy(plan, rules, tcp)
    plan.judge(*(f"{match} -j {TO_SERVER}" for match in _services(plan, tcp, "dst")))
    plan.judge(*(f"{match} -j {FROM_SERVER}" for match in _services(plan, tcp, "src")))
    # A flow that has come this far is no client's of a protected service, and can leave early too.
    plan.add(JUDGING, "FORWARD", f"{UNFLAGGED} {ASSURED} --ctdir ORIGINAL {HANDSHAKE_SEEN} --set")
    # A reply to a server belongs to a connection that it opened itself, whatever the ports.
    plan.add(
        JUDGING, TO_SERVER, f"{UNFLAGGED} {HANDSHAKE_SEEN} -j RETURN", "-m conntrack --ctdir REPLY -j RETURN"
    )
    _plan_allowed(plan, rules)
    netmask = f" netmask {CLIENT_LENGTH}" if plan.family.version == 6 else ""
    plan.add_set(CLIENTS, "hash:ip", f"timeout 86400 {FILLED_BY_RULE}{netmask}")  # the rule overrides it
    if actions & {Action.DROP_STRAYS, Action.DROP_FIRST_SYNS}:
        plan.add_set(DROPPED, "hash:ip,port", f"timeout {DROPPED_SECONDS} {filled_by_rule(buckets=131072)}")
    if Action.DROP_STRAYS in actions:
        _plan_strays(plan, tcp)
    if Action.QUEUE_RESETS in actions:
        _plan_answers(plan, rules, tcp)
    if drops_first_syns(rules):
        _plan_retry(plan)
    _plan_queueing(plan, rules, tcp)


def spared_by_filters(plan: Plan, rules: Rules) -> list[str]:
    """Matches for real clients' ACKs that conntrack does not know, which look just like an ACK flood."""
    tcp = rules.tcp
    if tcp is None or not tcp.ports:
        return []
    cookies = _selected(plan, rules, tcp, COOKIES, "dst") if uses_proxy(rules) else []
    return [_from_known_client(plan), *(f"{each} -m tcp --tcp-flags SYN,FIN,RST,ACK ACK" for each in cookies)]


def uses_proxy(rules: Rules) -> bool:
    return Action.PROXY_SYNS in offered(rules)


def drops_first_syns(rules: Rules) -> bool:
    return Action.DROP_FIRST_SYNS in offered(rules)


def data_adoptions_per_second(tcp: TcpRules) -> int:
    return min(tcp.strays_per_second or TcpRules().strays_per_second, ADOPTIONS_PER_SECOND)


def _services(plan: Plan, tcp: TcpRules, side: Side) -> list[str]:
    ports = port_matches("dports" if side == "dst" else "sports", tcp.ports)
    return [f"-p tcp {match} {plan.family.server(side)}" for match in ports]


def _always_on(plan: Plan, rules: Rules, key: str, side: Side) -> list[str]:
    """The match for the hosts at which this defence is in mode 3 and enforced, if there are any."""
    is_on = ByHost(
        Hosts(rules), ("tcp",), lambda at: getattr(at.tcp, key) == Mode.ALWAYS and not at.only_reports(at.tcp)
    )
    stem, exceptions = key.replace("_", "-") + "-hosts", is_on.exceptions()
    if not exceptions:
        return [""] * is_on.default
    plan.add_list(stem, exceptions)
    return [f" -m set {'! ' * is_on.default}--match-set {plan.family.set(stem)} {side}"]


def _selected(plan: Plan, rules: Rules, tcp: TcpRules, stem: str, side: Side) -> list[str]:
    """The services that the proxy stands in for: all of them, or those in a set."""
    if tcp.syn_proxy == Mode.ALWAYS:
        hosts = _always_on(plan, rules, "syn_proxy", side)
        return [service + host for service in _services(plan, tcp, side) for host in hosts]
    return [f"-p tcp {plan.family.member(stem, f'{side},{side}')}"]


def _one_in(number: int, first: int = 0) -> str:
    return f"-m statistic --mode nth --every {number} --packet {first}"


def _from_known_client(plan: Plan) -> str:
    known = f"-m conntrack --ctstate NEW {plan.family.member(CLIENTS, 'src')}"
    return f"{PLAIN_ACK} {known} {at_most(ADOPTIONS_PER_SECOND)}"


def _at_most_for_each_client(plan: Plan, per_second: int) -> str:
    """A full table would drop packets, so it has room for more than the set of clients can hold."""
    length = 32 if plan.family.version == 4 else CLIENT_LENGTH
    table = "--hashlimit-htable-size 8192 --hashlimit-htable-max 1048576 --hashlimit-htable-expire 2000"
    rate = f"--hashlimit-upto {per_second}/second --hashlimit-burst {per_second}"
    each = f"--hashlimit-mode srcip --hashlimit-srcmask {length}"
    return f"-m hashlimit {rate} {each} {table} --hashlimit-name inline-known"


def _plan_retry(plan: Plan) -> None:
    """This comes before conntrack, which costs more than all the rest, so the set has public addresses."""
    family = plan.family
    plan.add_set(RETRYING, "hash:ip,port", "timeout 0 counters")
    flooded, dropped = family.member(RETRYING, "dst,dst"), f"{family.set(DROPPED)} src,src"
    plan.add("raw", "PREROUTING", f"! -i lo {SYN} {flooded} ! --update-counters -j {RETRY}")
    passing = (family.allowed("src"), family.member(CLIENTS, "src"), f"-m set --match-set {dropped}")
    plan.add("raw", RETRY, *(f"{match} -j RETURN" for match in passing), f"-j SET --add-set {dropped}")
    # If the set had no room for it, its repeat would be dropped too.
    plan.add("raw", RETRY, f"-m set ! --match-set {dropped} -j RETURN", LOG_DROP, f"{flooded} -j DROP")


def _plan_queueing(plan: Plan, rules: Rules, tcp: TcpRules) -> None:
    """Queue SYN, FIN and RST, and the ACK that finishes a handshake. The rest stays in the kernel."""
    from_client, seen = f"-j {queue_chain('tcp', 'src')}", f"{plan.family.set(SEEN)} src,src,dst"
    clients = f"{plan.family.set(CLIENTS)} src"
    plan.add_set(SEEN, "hash:ip,port,ip", f"timeout 10 {FILLED_BY_RULE}")
    known = f"{plan.family.member(CLIENTS, 'src')} {_at_most_for_each_client(plan, KNOWN_SYNS_PER_SECOND)}"
    plan.add(JUDGING, OPENING, f"-j SET --del-set {seen}", f"{known} -g {queue_chain('tcp', 'src')}")
    plan.add(JUDGING, OPENING, *queue_rules(rules, plan.family, "tcp", "src", STRANGERS_OFFSET))
    plan.add(
        JUDGING,
        TO_SERVER,
        f"{SYN} -g {OPENING}",
        f"{FLAGGED} {from_client}",
        f"{ASSURED} -j SET --add-set {clients} --exist --timeout {tcp.known_good_timeout}",
        f"{ASSURED} {HANDSHAKE_SEEN} --set {from_client}",
        f"{PLAIN_ACK} -m conntrack --ctstate INVALID,UNTRACKED -m set ! --match-set {seen} -j {INVALID}",
    )
    # Conntrack follows no handshake under NOTRACK, or with replies around it. The engine needs the first ACK.
    plan.add(JUDGING, INVALID, f"-j SET --add-set {seen}", from_client)
    to_client = f"-j {queue_chain('tcp', 'dst')}"
    plan.add(
        JUDGING,
        FROM_SERVER,
        f"{UNFLAGGED} {ASSURED} -j RETURN",
        "-m conntrack --ctdir ORIGINAL -j RETURN",
        f"{plan.family.allowed('dst')} -j RETURN",
        f"{FLAGGED} {to_client}",
        # After Fast Open, data follows the SYN-ACK at once, and must not overtake it.
        f"-m conntrack --ctdir REPLY {to_client}",
    )


def _plan_allowed(plan: Plan, rules: Rules) -> None:
    """Allowed clients are not judged. A sample shows a flood that forges them, where that risks no packet."""
    family, listed = plan.family, rules.gateway.nat64().with_translations(rules.decisions.allow)
    if listed and rules.gateway.fail_open:
        sample = f"{_one_in(ALLOWED_SAMPLE, ALLOWED_SAMPLE - 1)} -j {queue_chain('tcp', 'src')}"
        plan.add_list(LISTED, listed)
        plan.add(JUDGING, TO_SERVER, f"{family.member(LISTED, 'src')} -g {ALLOWED}")
        plan.add(
            JUDGING, ALLOWED, f"{SYN} {sample}", f"{UNFLAGGED} {ASSURED} {HANDSHAKE_SEEN} --set {sample}"
        )
    plan.add(JUDGING, TO_SERVER, f"{family.allowed('src')} -j RETURN")


def _plan_strays(plan: Plan, tcp: TcpRules) -> None:
    """A connection that conntrack has lost, or never saw, is a stray until one of its packets gets through.

    A known client's passes at once, and so does a trickle with data. Any other passes when it comes again, as
    TCP's soon do. A flood may come again too. But then the server resets it, and that flow gets no second
    chance.
    """
    family = plan.family
    plan.add_set(STRAYS, "hash:ip,port", "timeout 0 counters")
    plan.add_set(REFUSED, "hash:ip,port,ip", f"timeout {REFUSED_SECONDS} {FILLED_BY_RULE}")
    attacked, dropped = family.member(STRAYS, "dst,dst"), f"{family.set(DROPPED)} src,src"
    refused = f"{family.set(REFUSED)} src,src,dst"
    stray = f"{NOT_SYN} -m conntrack --ctstate INVALID,NEW {attacked} ! --update-counters"
    plan.add(JUDGING, TO_SERVER, f"{stray} -j {STRAY}")
    comes_again = f"-m set --match-set {dropped} -m set ! --match-set {refused}"
    plan.add(
        JUDGING,
        STRAY,
        f"{_from_known_client(plan)} -j RETURN",
        f"{DATA} -m conntrack --ctstate NEW {at_most(data_adoptions_per_second(tcp))} -j RETURN",
        f"{MID_STREAM} {comes_again} {at_most(ADOPTIONS_PER_SECOND)} -j RETURN",
        f"-m set --match-set {refused} -j SET --add-set {refused} --exist",
        f"{MID_STREAM} -j SET --add-set {dropped}",
        LOG_DROP,
        f"{attacked} -j DROP",
    )
    plan.add(JUDGING, FROM_SERVER, f"{BARE_RESET} -j SET --add-set {family.set(REFUSED)} dst,dst,src")


def _plan_answers(plan: Plan, rules: Rules, tcp: TcpRules) -> None:
    """The reset that answers a challenge has no conntrack entry, so DNAT and most firewalls would lose it."""
    family = plan.family
    plan.add_set(CHALLENGING, "hash:ip,port", "timeout 0")
    addressed = [family.member(CHALLENGING, "dst,dst")]
    for always in _always_on(plan, rules, "syn_challenge", "dst"):
        # Not even the first client should have to wait for the set.
        hosts = (family.server("dst") + always, "-m addrtype --dst-type LOCAL" + always)
        addressed += [f"{ports} {host}" for ports in port_matches("dports", tcp.ports) for host in hosts]
    reset = "-p tcp --tcp-flags RST RST -m conntrack --ctstate INVALID"
    plan.add("mangle", "PREROUTING", *(f"{reset} {each} -j {ANSWERS}" for each in addressed))
    plan.add("mangle", ANSWERS, f"{family.allowed('src')} -j RETURN")
    plan.add("mangle", ANSWERS, *queue_rules(rules, family, "tcp", "src"))


def _plan_proxy(plan: Plan, rules: Rules, tcp: TcpRules) -> None:
    family = plan.family
    # The sets exist in every mode, because the engine may still be filling them during a reload.
    plan.add_set(PROXY, "hash:ip,port", "timeout 0")
    plan.add_set(COOKIES, "hash:ip,port", "timeout 0")
    stranger = f"-m set ! --match-set {family.set('allow')} src"
    answer = f'-m tcp --tcp-flags SYN,ACK SYN,ACK -m bpf --bytecode "{ZERO_WINDOW[family.version]}"'
    for match in _selected(plan, rules, tcp, PROXY, "dst"):
        plan.add("raw", "PREROUTING", f"! -i lo {match} -m tcp --syn {stranger} -j CT --notrack")
    for match in _selected(plan, rules, tcp, COOKIES, "src"):
        # Tracked, the answer would be matched to an old connection on the same ports, and spoilt.
        plan.add("raw", "OUTPUT", f"{match} {answer} -j CT --notrack")
        plan.add(JUDGING, "OUTPUT", f"{match} {answer} -g {PROXIED}")
    for match in _selected(plan, rules, tcp, COOKIES, "dst"):
        own_ack = f"{match} {FORGED_BY_PROXY} -m tcp --tcp-flags SYN,RST,ACK ACK"
        # The proxy's ACK has a wrong timestamp, for which Linux servers would make it wait a second.
        plan.add("mangle", "OUTPUT", f"{own_ack} -j TCPOPTSTRIP --strip-options timestamp")
        # The proxy shifts the numbers of every packet after this ACK. Queued, the ACK would be shifted too.
        plan.add(JUDGING, "OUTPUT", f"{own_ack} -j RETURN")
        for hook in ("INPUT", "FORWARD"):
            plan.add(JUDGING, hook, f"! -i lo {match} {stranger} -j {SYNPROXY}")

    mss = tcp.syn_proxy_mss - (20 if family.version == 6 else 0)
    target = f"-j SYNPROXY --sack-perm --timestamp --wscale {tcp.syn_proxy_window_scale} --mss {mss}"
    plan.add(
        JUDGING,
        SYNPROXY,
        f"-p tcp --syn -m conntrack --ctstate UNTRACKED {LOG_DROP}",
        f"-p tcp --syn -m conntrack --ctstate UNTRACKED {target}",
        # Taking NEW as well as INVALID is what spares the host `nf_conntrack_tcp_loose = 0`.
        f"-p tcp --tcp-flags SYN,FIN,RST,PSH,ACK ACK -m conntrack --ctstate INVALID,NEW {target}",
    )
    # The flood's SYNs are no longer queued. A sample of the answers tells the engine that it goes on.
    plan.add(JUDGING, PROXIED, f"{_one_in(PROXY_SAMPLE)} -j {queue_chain('tcp', 'dst')}")
