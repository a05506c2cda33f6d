"""Real DNS clients for the drills."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import dns.exception
import dns.flags
import dns.message
import dns.query

from inline.lab import plan
from inline.lab.host import wait_for
from inline.lab.link import send
from inline.lab.plan import Pair
from netns import forged

FLOODED = Pair("198.18.5.0/24", "2001:db8:5::/56")
NEIGHBOUR = Pair("198.18.5.5", "2001:db8:5::5")
BYSTANDER = Pair("198.18.6.6", "2001:db8:6::6")


def exchange(host, wire, source, server=None, timeout=5):
    """The bytes of the reply to one UDP query, or None."""
    server = server or plan.SERVER.of(6 if ":" in source else 4)
    with host.connect(server, 53, source=source, udp=True, timeout=timeout) as sock, suppress(TimeoutError):
        sock.send(wire)
        return sock.recv(65535)
    return None


def ask(host, name, kind, source, server=None, timeout=5, **options):
    query = dns.message.make_query(name, kind, **{"use_edns": 0, "payload": 4096, **options})
    reply = exchange(host, query.to_wire(), source, server, timeout)
    return reply and dns.message.from_wire(reply)


def run_into_debt(lab, inline, name, kind, version, server=None, count=100, sources=None):
    """Flood one name. At one response a second and a long window, the debt outlasts any drill."""
    before = inline.metric("inline_dns_responses_exceeded_total")
    queries = forged.queries(
        count, name, kind, server or plan.SERVER.of(version), sources=sources or FLOODED.of(version)
    )
    send(lab.client, queries, rate=2000)
    wait_for(
        lambda: inline.metric("inline_dns_responses_exceeded_total") >= before + count // 2,
        "the flood to be limited",
    )


def look_up(
    host, sources, name, kind, server=plan.SERVER.v4, *, rate, follow=False, tries=1, timeout=3, **form
):
    """Ask from each source, at a steady rate. Returns how many got the whole answer.

    Each lookup has its own number in place of a `{}` in the name. For a name that begins with "missing", the
    whole answer is an NXDOMAIN. With `follow`, a truncated reply is followed to TCP, as real clients do.
    """

    def is_answered(number, source):
        query = dns.message.make_query(name.format(number), kind, **{"use_edns": 0, "payload": 4096, **form})
        replies = (exchange(host, query.to_wire(), source, server, timeout) for _ in range(tries))
        wire = next(filter(None, replies), None)
        reply = wire and dns.message.from_wire(wire)
        if reply and follow and reply.flags & dns.flags.TC:
            with suppress(OSError, dns.exception.Timeout), host.entered():
                reply = dns.query.tcp(query, server, timeout=5, source=source)
        return bool(reply and (reply.authority if name.startswith("missing") else reply.answer))

    with ThreadPoolExecutor(256) as clients:
        start, lookups = time.monotonic(), []
        for number, source in enumerate(sources):
            time.sleep(max(0, start + number / rate - time.monotonic()))
            lookups.append(clients.submit(is_answered, number, source))
        return sum(lookup.result() for lookup in lookups)
