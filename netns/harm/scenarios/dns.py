"""DNS clients that share a prefix with each other, or with a flood."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import dns.edns
import dns.message
import dns.query
import dns.update

from inline.lab import plan
from inline.lab.gateway import INLINE
from inline.lab.host import wait_for
from inline.lab.link import Flood
from netns import forged
from netns.harm.scenario import Kind, scenario
from netns.lookups import FLOODED, look_up
from netns.servers import SLOW_CAPACITY, start_bind, start_slow_bind, start_unbound
from netns.victim import SHIPPED

RULES = "[dns]\nresponses_per_second = 20\nbytes_per_second = 100000\n"
OFFICE = [f"198.18.1.{host}" for host in range(1, 61)]
NEIGHBOURS = [f"198.18.5.{host}" for host in range(1, 51)]
STRANGERS = [f"198.18.{network}.7" for network in range(100)]


def wait_for_limit(inline, reason):
    if inline:
        wait_for(lambda: inline.verdicts(reason=reason), f"the flood to meet {reason}")


def assert_no_attack(inline):
    assert not inline or inline.json("status")["attacks"] == []


def random_names(lab):
    return Flood(lab.client, forged.queries(3000, "????????.example.test"), rate=500, seconds=60)


@contextmanager
def one_name(lab, inline, name, kind):
    """A small flood in the name of NEIGHBOURS and their prefix, which Inline keeps from the server.

    Its queries have no flags, and only a query like them can be intercepted.
    """
    with Flood(lab.client, forged.queries(1000, name, kind, sources=FLOODED.v4), rate=300, seconds=60):
        if inline:
            wait_for(lambda: inline.metric("inline_dns_intercepted_queries_total"), "an intercepted query")
        yield


@scenario(Kind.SHARED_PREFIX, quick=True)
def nat64_clients(lab, protect):
    """250 networks behind NAT64 each ask twice for one name; two workers"""
    start_bind(lab.server)
    protect("gateway.workers = 2\n" + RULES)
    sources = [f"{prefix}198.18.{n}.7" for n in range(250) for prefix in ("64:ff9b::", "64:ff9b:1::")]
    return look_up(lab.client, sources, "www.example.test", "A", plan.SERVER.v6, rate=1000), len(sources)


@scenario(Kind.SHARED_PREFIX)
def office_behind_its_resolver(lab, protect):
    """An office in `dns.exempt` asks Unbound for one name 60 times a second"""
    start_bind(lab.client)
    start_unbound(lab.server, plan.SERVER.v4, upstream=plan.CLIENT.v4, listen=plan.SERVER.v4)
    if inline := protect(RULES + "exempt = ['198.18.1.0/24']\n[decisions]\nblock = ['198.18.1.99']"):
        assert look_up(lab.client, ["198.18.1.99"], "www.example.test", "A", rate=1) == 0
        assert inline.metric("inline_blocked_packets_total") == 1
    return look_up(lab.client, OFFICE * 4, "www.example.test", "A", rate=60), 240


@scenario(Kind.SHARED_PREFIX)
def exempt_clients_in_an_offloaded_prefix(lab, protect):
    """Clients in `dns.exempt`, while the kernel drops a flood from the rest of their /24"""
    start_bind(lab.server)
    inline = protect(RULES + "requests_per_second = 20\nexempt = ['198.18.1.0/25']")
    queries = forged.queries(100, "www.example.test", sources="198.18.1.128/25")
    with Flood(lab.client, queries, rate=1000, seconds=60):
        if inline:
            wait_for(lambda: inline.metric("inline_dns_offloaded_packets_total"), "the kernel to drop")
        return look_up(lab.client, OFFICE, "www.example.test", "A", rate=60), len(OFFICE)


@scenario(Kind.MISTAKEN)
def busy_resolvers_in_one_prefix(lab, protect):
    """50 resolvers in one /24 ask once each for 200 different large answers a second, and follow slips"""
    start_bind(lab.server)
    inline = protect(SHIPPED)
    served = look_up(lab.client, NEIGHBOURS * 20, "host{}.example.test", "TXT", rate=200, follow=True)
    wait_for_limit(inline, "dns_byte_rate")
    assert_no_attack(inline)
    return served, 1000


@scenario(Kind.MISTAKEN)
def resolver_far_over_a_limit(lab, protect):
    """One resolver asks for 100 missing names a second, which is five times the limit, and follows slips"""
    start_bind(lab.server)
    inline = protect(SHIPPED)
    served = look_up(lab.client, NEIGHBOURS[:1] * 400, "missing{}.example.test", "A", rate=100, follow=True)
    wait_for_limit(inline, "dns_nxdomain_rate")
    assert_no_attack(inline)
    return served, 400


@scenario(Kind.MISTAKEN)
def mail_server_asks_the_gateway(lab, protect):
    """A protected mail server asks the gateway's own name server once each for 60 missing names a second"""
    start_bind(lab.gateway)
    inline = protect(SHIPPED)
    server = plan.GATEWAY_LAN.v4
    served = look_up(lab.server, [plan.SERVER.v4] * 360, "missing{}.example.test", "A", server, rate=60)
    if inline:
        wait_for(lambda: inline.metric("inline_dns_responses_total") >= 360, "the responses to be judged")
    assert_no_attack(inline)
    return served, 360


@scenario(Kind.REPORT_ONLY, quick=True)
def imported_log_only_no(lab, protect):
    """BIND's `log-only no`, imported under `report_only = true`"""
    start_bind(lab.server)
    named = "options { rate-limit { responses-per-second 20; log-only no; }; };"
    inline = protect("report_only = true\n" + lab.gateway.run(*INLINE, "import", "-", input=named).stdout)
    served = look_up(lab.client, OFFICE * 2, "www.example.test", "A", rate=500)
    wait_for_limit(inline, "dns_response_rate")
    return served, 120


@scenario(Kind.TURNED)
def resolvers_in_a_flooded_network(lab, protect):
    """A reflection over a whole /16, whose resolvers ask for the flooded name; `slip = 0`, two workers"""
    start_bind(lab.server)
    inline = protect("gateway.workers = 2\n" + RULES + "slip = 0")
    queries = forged.queries(4000, "large.example.test", "TXT", sources="198.18.0.0/16")
    with Flood(lab.client, queries, rate=1000, seconds=60):
        wait_for_limit(inline, "dns_wide_rate")
        return look_up(lab.client, STRANGERS, "large.example.test", "TXT", rate=50, follow=True), 100


@scenario(Kind.TURNED)
def neighbours_of_an_intercepted_flood(lab, protect):
    """A flood of one name is intercepted, and resolvers in its /24 ask once for other names and types"""
    start_bind(lab.server)
    questions = [("large", "TXT"), ("www", "AAAA"), *((f"host{number}", "A") for number in range(8))]
    with one_name(lab, protect(SHIPPED), "www.example.test", "A"):
        served = (
            look_up(lab.client, NEIGHBOURS[:5], f"{n}.example.test", kind, rate=100, flags=0)
            for n, kind in questions
        )
        return sum(served), 5 * len(questions)


@scenario(Kind.TURNED)
def resolvers_ask_an_intercepted_question(lab, protect):
    """They ask for the flooded name itself, in mixed case, with a cookie or none, and follow slips"""
    start_bind(lab.server)
    cookie = dns.edns.GenericOption(dns.edns.COOKIE, b"resolver")
    habits = {"rate": 100, "follow": True, "tries": 6, "timeout": 0.3, "flags": 0}
    with one_name(lab, protect(SHIPPED), "large.example.test", "TXT"):
        served = (
            look_up(lab.client, NEIGHBOURS, "lArGe.ExamplE.tEst", "TXT", options=options, **habits)
            for options in ([], [cookie])
        )
        return sum(served), 2 * len(NEIGHBOURS)


@scenario(Kind.TURNED)
def intercepted_name_is_created(lab, protect):
    """The flood asks for a missing name, which is then added; a second later its /24 asks for it"""
    start_bind(lab.server, zone_options="allow-update { any; };")
    update = dns.update.UpdateMessage("example.test")
    update.add("new", 300, "A", plan.SERVER.v4)
    # The new answer is within its limit, so only a verdict left over from the old one could stop it.
    inline = protect("[dns]\nnxdomains_per_second = 20")
    with one_name(lab, inline, "new.example.test", "A"):
        with lab.client.entered():
            dns.query.tcp(update, plan.SERVER.v4, timeout=5)
        time.sleep(1)
        return look_up(lab.client, NEIGHBOURS, "new.example.test", "A", rate=50, flags=0), len(NEIGHBOURS)


@scenario(Kind.TURNED)
def strangers_in_a_surge(lab, protect):
    """Random names start a surge, and strangers ask for a name that nobody has asked for"""
    start_bind(lab.server)
    inline = protect(RULES + "nxdomain_surge_per_second = 100\n[tcp]")
    with random_names(lab):
        wait_for_limit(inline, "dns_nxdomain_surge")
        return look_up(lab.client, STRANGERS, "host7.example.test", "A", rate=100, follow=True), 100


@scenario(Kind.TURNED)
def resolver_relays_random_names(lab, protect):
    """Unbound relays four times what the server can answer; it and a quiet one look up real names"""
    start_slow_bind(lab.server)
    protect(SHIPPED)
    relay, quiet = "127.0.0.1", "127.0.0.2"
    start_unbound(lab.client, NEIGHBOURS[0], listen=relay)
    start_unbound(lab.client, STRANGERS[0], listen=quiet)

    def resolve(resolver, name, count=40):
        return look_up(lab.client, [relay] * count, name, "A", resolver, rate=8, tries=2, timeout=2)

    def flood(rate=4 * SLOW_CAPACITY):
        with lab.client.connect(relay, 53, udp=True) as sock:
            began = time.monotonic()
            for number in range(10 * rate):
                time.sleep(max(0, began + number / rate - time.monotonic()))
                sock.send(dns.message.make_query(f"random{number}.example.test", "A").to_wire())

    assert resolve(relay, "www.example.test", 1) == 1
    with ThreadPoolExecutor(3) as threads:
        flooding = threads.submit(flood)
        time.sleep(3)
        served = list(threads.map(resolve, (relay, quiet), ("www.example.test", "host{}.example.test")))
        flooding.result()
    return sum(served), 80


@scenario(Kind.STATE_LOST)
def dns_worker_killed_in_a_surge(lab, protect):
    """The DNS worker is killed in a surge that drops queries for unknown names"""
    start_bind(lab.server)
    inline = protect(RULES + "nxdomain_surge_per_second = 100\nsurge_action = 'drop'")
    assert look_up(lab.client, OFFICE[:1], "www.example.test", "A", rate=1) == 1
    with random_names(lab):
        wait_for_limit(inline, "dns_nxdomain_surge")
        if inline:
            os.kill(inline.json("status")["workers"][0]["pid"], signal.SIGKILL)
            enough = inline.metric("inline_verdicts_total", reason="dns_nxdomain_surge") + 500
            wait_for(
                lambda: inline.metric("inline_verdicts_total", reason="dns_nxdomain_surge") > enough,
                "the next worker to stop the flood",
            )
        return look_up(lab.client, STRANGERS, "www.example.test", "A", rate=100), 100
