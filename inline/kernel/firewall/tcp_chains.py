"""The TCP rules: what is queued, and the defences that the engine switches on by filling a set.

`engine.tcp.kernel_model` plays these rules' part in replay, so the two change together.
"""

from inline.engine.events import Action
from inline.engine.tcp.kernel_model import ADOPTIONS_PER_SECOND
from inline.engine.tcp.service import PROXY_SAMPLE
from inline.kernel.firewall.chains import JUDGING, Plan, Side, port_matches, queue_chain
from inline.kernel.firewall.set_updates import STEMS
from inline.rules import Rules
from inline.rules.tcp import Mode, TcpRules

TO_SERVER = "INLINE-TCP-IN"
FROM_SERVER = "INLINE-TCP-OUT"
STRAY = "INLINE-TCP-STRAY"
INVALID = "INLINE-TCP-INVALID"
SYNPROXY = "INLINE-SYNPROXY"
PROXIED = "INLINE-SYNPROXY-OUT"

STRAYS = STEMS[Action.DROP_STRAYS]
PROXY = STEMS[Action.PROXY_SYNS]
COOKIES = STEMS[Action.CHECK_COOKIES]
SEEN = "seen"  # flows that have sent a packet which conntrack calls invalid
# A label and not a connmark, which other rules copy to the packet and route by.
HANDSHAKE_SEEN = "-m connlabel --label 101"

SYN = "-p tcp --tcp-flags SYN,ACK,RST SYN"
NOT_SYN = "-p tcp ! --tcp-flags SYN,ACK,RST SYN"
FLAGGED = "-p tcp ! --tcp-flags SYN,FIN,RST NONE"
PLAIN_ACK = "-p tcp --tcp-flags SYN,FIN,RST,ACK ACK"
FORGED_BY_PROXY = "-m addrtype ! --src-type LOCAL"
# SYNPROXY's SYN-ACK has a zero window, which tells it from that of a server on this host.
ZERO_WINDOW = {4: "0>>22&0x3C@12&0xFFFF=0", 6: "52&0xFFFF=0"}


def plan_tcp(plan: Plan, rules: Rules) -> None:
    tcp = rules.tcp
    if tcp is None or not tcp.ports:
        return
    enforces = not rules.only_reports(tcp)
    if uses_proxy(rules):
        _plan_proxy(plan, tcp)
    plan.judge(*(f"{match} -j {TO_SERVER}" for match in _services(plan, tcp, "dst")))
    plan.judge(*(f"{match} -j {FROM_SERVER}" for match in _services(plan, tcp, "src")))
    # The connections that a protected host opens itself are no business of ours, whatever their ports.
    plan.add(
        JUDGING,
        TO_SERVER,
        f"-p tcp --tcp-flags SYN,FIN,RST NONE {HANDSHAKE_SEEN} -j RETURN",
        "-m conntrack --ctdir REPLY -j RETURN",
        f"{plan.family.allowed('src')} -j RETURN",
    )
    if enforces and tcp.drop_strays:
        _plan_strays(plan)
    _plan_queueing(plan)


def uses_proxy(rules: Rules) -> bool:
    return rules.tcp is not None and rules.tcp.syn_proxy != Mode.OFF and not rules.only_reports(rules.tcp)


def _services(plan: Plan, tcp: TcpRules, side: Side) -> list[str]:
    ports = port_matches("dports" if side == "dst" else "sports", tcp.ports)
    return [f"-p tcp {match} {plan.family.server(side)}" for match in ports]


def _plan_queueing(plan: Plan) -> None:
    """Queue SYN, FIN and RST, and the ACK that finishes a handshake. The rest stays in the kernel."""
    from_client, seen = f"-j {queue_chain('tcp', 'src')}", f"{plan.family.set(SEEN)} src,src,dst"
    plan.add_set(SEEN, "hash:ip,port,ip", "timeout 10 maxelem 262144")
    plan.add(
        JUDGING,
        TO_SERVER,
        f"{SYN} -j SET --del-set {seen}",
        f"{FLAGGED} {from_client}",
        f"-m conntrack --ctstatus ASSURED {HANDSHAKE_SEEN} --set {from_client}",
        f"{PLAIN_ACK} -m conntrack --ctstate INVALID -m set ! --match-set {seen} -j {INVALID}",
    )
    # Where replies go around the gateway, conntrack calls every ACK invalid. The engine needs the first.
    plan.add(JUDGING, INVALID, f"-j SET --add-set {seen}", from_client)
    to_client = f"-j {queue_chain('tcp', 'dst')}"
    plan.add(
        JUDGING,
        FROM_SERVER,
        "-p tcp --tcp-flags SYN,FIN,RST NONE -m conntrack --ctstatus ASSURED -j RETURN",
        "-m conntrack --ctdir ORIGINAL -j RETURN",
        f"{plan.family.allowed('dst')} -j RETURN",
        f"{FLAGGED} {to_client}",
        # After Fast Open, data follows the SYN-ACK at once, and must not overtake it.
        f"-m conntrack --ctdir REPLY {to_client}",
    )


def _plan_strays(plan: Plan) -> None:
    plan.add_set(STRAYS, "hash:ip,port", "timeout 0")
    attacked = plan.family.member(STRAYS, "dst,dst")
    plan.add(JUDGING, TO_SERVER, f"{NOT_SYN} -m conntrack --ctstate INVALID,NEW {attacked} -j {STRAY}")
    # A connection older than conntrack looks like a stray until one of its packets gets through.
    trickle = f"-m limit --limit {ADOPTIONS_PER_SECOND}/second --limit-burst {ADOPTIONS_PER_SECOND}"
    data = "-p tcp --tcp-flags SYN,FIN,RST,PSH,ACK PSH,ACK -m conntrack --ctstate NEW"
    plan.add(JUDGING, STRAY, f"{data} {trickle} -j RETURN", "-j DROP")


def _plan_proxy(plan: Plan, tcp: TcpRules) -> None:
    family, is_always = plan.family, tcp.syn_proxy == Mode.ALWAYS

    def selected(stem: str, side: Side) -> list[str]:
        return (
            _services(plan, tcp, side) if is_always else [f"-p tcp {family.member(stem, f'{side},{side}')}"]
        )

    # The sets exist in every mode, because the engine may still be filling them during a reload.
    plan.add_set(PROXY, "hash:ip,port", "timeout 0")
    plan.add_set(COOKIES, "hash:ip,port", "timeout 0")
    stranger = f"-m set ! --match-set {family.set('allow')} src"
    answer = f'-m tcp --tcp-flags SYN,ACK SYN,ACK -m u32 --u32 "{ZERO_WINDOW[family.version]}"'
    for match in selected(PROXY, "dst"):
        plan.add("raw", "PREROUTING", f"! -i lo {match} -m tcp --syn {stranger} -j CT --notrack")
    for match in selected(COOKIES, "src"):
        # Tracked, the answer would be matched to an old connection on the same ports, and spoilt.
        plan.add("raw", "OUTPUT", f"{match} {answer} -j CT --notrack")
        plan.add(JUDGING, "OUTPUT", f"{match} {answer} -g {PROXIED}")
    for match in selected(COOKIES, "dst"):
        own = f"{match} {FORGED_BY_PROXY} -m tcp --tcp-flags SYN,RST,ACK"
        # The proxy's ACK has a wrong timestamp, for which Linux servers would make it wait a second.
        plan.add("mangle", "OUTPUT", f"{own} ACK -j TCPOPTSTRIP --strip-options timestamp")
        plan.add(JUDGING, "OUTPUT", f"{own} SYN -j RETURN")
        for hook in ("INPUT", "FORWARD"):
            plan.add(JUDGING, hook, f"! -i lo {match} {stranger} -j {SYNPROXY}")

    mss = tcp.syn_proxy_mss - (20 if family.version == 6 else 0)
    target = f"-j SYNPROXY --sack-perm --timestamp --wscale {tcp.syn_proxy_window_scale} --mss {mss}"
    plan.add(
        JUDGING,
        SYNPROXY,
        f"-p tcp --syn -m conntrack --ctstate UNTRACKED {target}",
        # Taking NEW as well as INVALID is what spares the host `nf_conntrack_tcp_loose = 0`.
        f"-p tcp --tcp-flags SYN,FIN,RST,PSH,ACK ACK -m conntrack --ctstate INVALID,NEW {target}",
    )
    # The flood's SYNs are no longer queued. A sample of the answers tells the engine that it goes on.
    sample = f"-m statistic --mode nth --every {PROXY_SAMPLE} --packet 0"
    plan.add(JUDGING, PROXIED, f"{sample} -j {queue_chain('tcp', 'dst')}")
