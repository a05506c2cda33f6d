"""Everything that makes a replay's verdicts less than the whole truth, said plainly."""

from collections import Counter
from collections.abc import Iterator, Sequence

from inline.capture.decap import MAX_DEPTH
from inline.capture.frame import DATAGRAM, DUPLICATE, TOO_DEEP, TOO_SHORT, UNKNOWN_LINK
from inline.capture.pipeline import Pipeline
from inline.engine.engine import FAULT
from inline.engine.guards import guards_in
from inline.replay.attacks import MAX_ATTACKS
from inline.replay.judge import MAX_EVENTS, Judge
from inline.rules import Rules
from inline.text import counted

LISTED = 4
EXCERPT = (
    "the capture lasts under a second, so it is judged as an excerpt of a flood that was already under way;"
    " a gateway lets a flood pass until it has found it"
)
TAGS = {
    0x22F3: "TRILL",
    0x88E5: "MACsec",
    0x88E7: "MAC-in-MAC",
    0x8903: "FabricPath",
    0x8926: "VN-Tag",
    0x893F: "E-Tag",
    0x894F: "NSH",
}


def unsupported(ether_type: int) -> str:
    name = f" ({TAGS[ether_type]})" if ether_type in TAGS else ""
    return f"EtherType 0x{ether_type:04x}{name} is not supported"


def listed(items: Sequence[object]) -> str:
    more = f" and {len(items) - LISTED:,} more" if len(items) > LISTED else ""
    return ", ".join(map(str, items[:LISTED])) + more


def warnings_about(pipeline: Pipeline, judge: Judge) -> Iterator[str]:
    rules = judge.rules
    if not pipeline.captures.frames:
        yield "the capture holds no frames"
        return
    yield from _unread(pipeline, judge)
    yield from _disorder(pipeline, judge)
    yield from _one_sided(judge, rules)
    yield from _unmatched(judge, rules)
    if judge.was_led_in:
        yield EXCERPT
    if judge.attacks.is_full:
        yield f"only the first {MAX_ATTACKS:,} attacks are kept"
    if len(judge.events) == MAX_EVENTS:
        yield f"only the first {MAX_EVENTS:,} events are kept"


def _unread(pipeline: Pipeline, judge: Judge) -> Iterator[str]:
    causes = [
        (judge.kinds[UNKNOWN_LINK], f"link type {pipeline.unknown_link} is not supported"),
        *((count, unsupported(kind)) for kind, count in Counter(pipeline.unknown_types).most_common(LISTED)),
        (judge.kinds[TOO_DEEP], f"nested deeper than the limit of {MAX_DEPTH} headers"),
        (judge.kinds[TOO_SHORT], "the link or IP header is malformed, or cut by the snap length"),
        (judge.counts.cut_headers, "the snap length cut the TCP or UDP header"),
        (judge.outcomes[FAULT.reported.index], "Inline failed on them; please report this"),
    ]
    for count, cause in causes:
        if count:
            yield f"could not read {counted(count, 'frame')}, accepted unjudged: {cause}"
    if count := pipeline.reassembly.headless:
        yield (
            f"could not reassemble {counted(count, 'fragment')}: the other fragments are missing or overlap,"
            " so only [floods], filters and blocks could judge them"
        )
    if count := pipeline.reassembly.partial:
        yield (
            f"judged {counted(count, 'fragmented datagram')} by the beginning alone, as fragments are"
            " missing; a capture filter such as `port 53` keeps only the first"
        )
    if (count := judge.counts.cut_messages - pipeline.reassembly.partial) > 0:
        yield (
            f"the snap length cut {counted(count, 'DNS message')} short, so categories and verdicts may"
            " differ from a gateway's; capture with `tcpdump -s 0`"
        )


def _disorder(pipeline: Pipeline, judge: Judge) -> Iterator[str]:
    order = pipeline.order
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
    if pipeline.dedup and pipeline.dedup.pairs * 4 > judge.kinds[DATAGRAM]:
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
    if not guards_in(rules) and not rules.filter:
        yield "the rules have no [dns] or [tcp] table and no [floods], so nothing is rate limited"
    elif guards_in(rules) and judge.kinds[DATAGRAM] and not judge.kernel.matched():
        servers = rules.gateway.servers
        where = f"gateway.servers ({listed(servers)})" if servers else "a port in dns.ports or tcp.ports"
        ports = " on a listed port" if servers and not rules.floods else ""
        yield f"no packet matched {where}{ports}, so the rules judged nothing"
