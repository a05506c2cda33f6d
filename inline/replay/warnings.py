"""Everything that makes a replay's verdicts less than the whole truth, said plainly."""

from collections.abc import Iterator

from inline.capture.decap import MAX_DEPTH
from inline.capture.frame import DATAGRAM, DUPLICATE, TOO_DEEP, TOO_SHORT, UNKNOWN_LINK
from inline.capture.pipeline import Traffic
from inline.engine.engine import FAULT
from inline.replay.judge import MAX_EVENTS, Judge
from inline.rules import Rules
from inline.text import counted

LISTED_SERVERS = 4


def warnings_about(traffic: Traffic, judge: Judge, rules: Rules) -> Iterator[str]:
    if not traffic.captures.frames:
        yield "the capture holds no frames"
        return
    yield from _unread(traffic, judge)
    yield from _disorder(traffic, judge)
    yield from _one_sided(judge, rules)
    yield from _unmatched(judge, rules)
    if len(judge.events) == MAX_EVENTS:
        yield f"only the first {MAX_EVENTS:,} events are kept"


def _unread(traffic: Traffic, judge: Judge) -> Iterator[str]:
    causes = [
        (judge.kinds[UNKNOWN_LINK], f"link type {traffic.unknown_link} is not supported"),
        (judge.kinds[TOO_DEEP], f"nested deeper than the limit of {MAX_DEPTH} headers"),
        (judge.kinds[TOO_SHORT], "the link or IP header is malformed, or cut by the snap length"),
        (judge.counts.cut_headers, "the snap length cut the TCP or UDP header"),
        (judge.outcomes[FAULT.reported.index], "Inline failed on them; please report this"),
    ]
    for count, cause in causes:
        if count:
            yield f"could not read {counted(count, 'frame')}, accepted unjudged: {cause}"
    if count := traffic.reassembly.headless:
        yield (
            f"could not reassemble {counted(count, 'fragment')}, accepted unjudged:"
            " the other fragments are missing or overlap"
        )
    if count := traffic.reassembly.partial:
        yield (
            f"judged {counted(count, 'fragmented datagram')} by the beginning alone, as fragments are"
            " missing; a capture filter such as `port 53` keeps only the first"
        )
    if (count := judge.counts.cut_messages - traffic.reassembly.partial) > 0:
        yield (
            f"the snap length cut {counted(count, 'DNS message')} short, so categories and verdicts may"
            " differ from a gateway's; capture with `tcpdump -s 0`"
        )


def _disorder(traffic: Traffic, judge: Judge) -> Iterator[str]:
    order = traffic.order
    if order.steps:
        yield (
            f"the capture is out of time order: its clock went back by over a second"
            f" {counted(order.steps, 'time')}, and the replay carried on from where it was;"
            " if the clock was right, sort the file with reordercap"
        )
    elif order.late:
        yield f"judged {counted(order.late, 'frame')} late, being far out of time order; try reordercap"
    elif order.sorted:
        yield f"found {counted(order.sorted, 'frame')} out of time order, and judged by timestamp"
    if count := judge.kinds[DUPLICATE]:
        yield (
            f"found {counted(count, 'duplicate frame')}: packets seen twice, on two interfaces or going in"
            " and out, as `tcpdump -i any` records them; each packet was judged once"
        )
    if traffic.dedup and traffic.dedup.pairs * 4 > judge.kinds[DATAGRAM]:
        yield (
            "many packets appear twice, as on a bond or a bridge, but this link type names no interface, so"
            " both were judged; capture one interface, or use `tcpdump -i any -y LINUX_SLL2`"
        )


def _one_sided(judge: Judge, rules: Rules) -> Iterator[str]:
    counts = judge.counts
    if counts.queries and not counts.responses:
        yield (
            "the capture has DNS queries but no responses, so no response limit could act;"
            " capture both directions"
        )
    if rules.tcp and counts.syns and not counts.syn_acks:
        yield "the capture has SYNs but no SYN+ACKs, so no handshake could complete; capture both directions"


def _unmatched(judge: Judge, rules: Rules) -> Iterator[str]:
    if not rules.dns and not rules.tcp:
        yield "the rules have no [dns] or [tcp] table, so nothing is rate limited"
    elif not judge.engine.matched():
        servers = [str(network) for network in rules.gateway.servers]
        listed = ", ".join(servers[:LISTED_SERVERS] + ["..."] * (len(servers) > LISTED_SERVERS))
        where = (
            f"gateway.servers ({listed}) on a listed port" if servers else "a port in dns.ports or tcp.ports"
        )
        yield f"no packet matched {where}, so the rules judged nothing"
