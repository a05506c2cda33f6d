"""Static and manual filters, and the kernel's side of automatic ones."""

import os
import signal
import time

import pytest

from inline.engine.floods.filter import Filter, Match, filter_of
from inline.filters.sharing import write_change
from inline.filters.store import FilterChange, ManualFilter
from inline.kernel.enforcer import Dropped, Held
from inline.kernel.firewall.filter_writer import FilterWriter
from inline.lab import plan, stamp
from inline.lab.host import wait_for
from inline.lab.link import Link, send
from inline.lab.stamp import echo_request, tcp, udp
from inline.rules.filters import MAX_LIMIT, MAX_VALUES, FilterRules
from netns.chains import answered, install, lost, rules_of, ruleset, tracked
from tests.decisions.kafka.broker import Broker

STRANGER = plan.Pair("198.19.0.9", "2001:db8:8000::9")


class Gateway:
    """The chains of `[floods]` without a daemon."""

    def __init__(self, lab):
        self.lab = lab
        self.firewall = install(lab, "[floods]")
        self.writer = FilterWriter()
        self.writer.fit(rules_of(""))

    def enforce(self, keys, origin="manual", seconds=60, retry_limit=0):
        asked = filter_of(FilterRules.model_validate(keys), origin)._replace(retry_limit=retry_limit)
        wanted = Held.of(asked, time.time() + seconds)
        self.sync([wanted])
        return wanted

    def sync(self, filters):
        return self.writer.sync(filters, time.time())

    def passing(self, packets):
        """Those that reach the server. A veth link delivers a packet before its send returns."""
        with Link(self.lab.server) as tap:
            send(self.lab.client, packets)
            arrived = {packet[20 if packet[0] >> 4 == 4 else 40 :] for packet in tap.take()}
        return [packet for packet in packets if packet[20 if packet[0] >> 4 == 4 else 40 :] in arrived]


@pytest.fixture
def gateway(lab):
    lab.server.iptables("-t raw -A PREROUTING -p udp --dport 7000:7999 -j DROP")
    with lab.gateway.entered():
        yield Gateway(lab)


def test_each_field_matches_what_it_says_and_counts_it(gateway, version):
    client, server, outsider = STRANGER.of(version), plan.SERVER.of(version), plan.CLIENT.of(version)
    header = 28 if version == 4 else 48

    def datagram(source_port=123, port=7000, size=10, source=client):
        return udp((source, source_port), (server, port), bytes(size))

    def segment(flags, source_port=123):
        return tcp((client, source_port), (server, 7000), flags)

    ping, icmp = echo_request(client, server, bytes(8)), ("icmp", 8) if version == 4 else ("icmpv6", 128)
    most = list(range(100, 100 + 2 * MAX_VALUES, 2))
    cases = [
        ({"to": server}, [datagram(), ping], []),
        ({"from": client, "protocol": "udp"}, [datagram()], [datagram(source=outsider), segment("S")]),
        (
            {"source_ports": [123, "1900-1901"]},
            [datagram(123), datagram(1901), segment("S")],
            [datagram(122), datagram(124), datagram(1899), datagram(1902), segment("S", 500), ping],
        ),
        (
            {"protocol": "udp", "ports": "7001-7002", "length": [header + 5, header + 9]},
            [datagram(port=7001, size=5), datagram(port=7002, size=9)],
            [datagram(port=7000, size=5), datagram(port=7001, size=7), datagram(port=7001, size=10)],
        ),
        (
            dict.fromkeys(("source_ports", "ports", "length"), most),
            [datagram(162, 100, size=130 - header)],
            [datagram(161, 100, size=130 - header), datagram(162, 100, size=161 - header)],
        ),
        ({"tcp_flags": ["syn", "!ack"]}, [segment("S"), segment("SE")], [segment("SA"), segment("R")]),
        ({"tcp_flags": ["syn", "ece", "!cwr"]}, [segment("SE")], [segment("S"), segment("SEC")]),
        ({"protocol": icmp[0], "icmp_types": [0, icmp[1]]}, [ping], [datagram()]),
    ]
    for keys, dropped, spared in cases:
        wanted = gateway.enforce(keys)
        assert gateway.passing(dropped + spared) == spared, keys
        assert gateway.sync([]) == [Dropped(wanted.id, len(dropped), sum(map(len, dropped)))]


def test_protocol_0_does_not_stand_for_every_protocol(gateway):
    ends = STRANGER.v4, plan.SERVER.v4
    unnamed, ping = stamp.datagram(*map(stamp.packed, ends), 0, bytearray(8)), echo_request(*ends, bytes(8))
    assert gateway.passing([unnamed]) == [unnamed]
    gateway.sync([Held.of(Filter(Match(protocol=0), 0, "static", ""))])
    assert gateway.passing([unnamed, ping]) == [ping]


def test_an_automatic_filter_drops_only_strangers_leaves_no_flow_and_lapses(lab, gateway, version):
    client, server = plan.CLIENT.of(version), plan.SERVER.of(version)
    flood = [udp((STRANGER.of(version), port), (server, 7000), b"") for port in range(1024, 1524)]
    with (
        lab.server.listen(server, 9000, udp=True) as game,
        lab.client.connect(server, 9000, udp=True) as player,
    ):
        player.send(b"join")
        game.sendto(*game.recvfrom(9))
        assert player.recv(9) == b"join"
        gateway.enforce({"to": server, "protocol": "udp"}, "automatic")
        flows = tracked(lab.gateway)
        assert gateway.passing(flood) == []
        assert tracked(lab.gateway) <= flows
        player.send(b"move")
        assert game.recv(9) == b"move"
    for port in (53, 123):
        assert answered(lab.server, lab.client, client, port=port)
    lab.gateway.run(f"ipset add inline-allow{version} {client}")
    assert answered(lab.client, lab.server, server, port=9000)
    lab.gateway.iptables("-t raw -A PREROUTING -p udp --sport 1024 -j CT --notrack")
    assert gateway.passing(flood[:2]) == flood[:1]

    gateway.enforce({"to": server, "protocol": "udp"}, "automatic", seconds=1)
    wait_for(lambda: gateway.passing(flood[1:2]), "the lease to lapse")


def test_under_a_limit_a_newcomer_who_tries_again_has_room_of_its_own(gateway):
    def packet(port):
        return udp((STRANGER.v4, port), (plan.SERVER.v4, 7000), os.urandom(8))

    began = time.monotonic()
    gateway.enforce({"to": plan.SERVER.v4, "protocol": "udp", "limit": 5}, "automatic", retry_limit=MAX_LIMIT)
    flood = [packet(port) for port in range(2000, 2200)]
    tries = [packet(3000) for _ in range(20)]
    passed = gateway.passing(flood + tries)
    assert passed[-19:] == tries[1:]
    assert 5 + 19 <= len(passed) <= 5 + 19 + 5 * (time.monotonic() - began)


def test_the_first_filter_that_a_packet_fits_decides(gateway):
    tables = [{"source_ports": 1, "limit": MAX_LIMIT}, {"to": plan.SERVER.v4}]
    gateway.sync([Held.of(filter_of(FilterRules.model_validate(each), "static")) for each in tables])
    packets = [udp((STRANGER.v4, port), (plan.SERVER.v4, 7000), b"") for port in (1, 2)]
    assert gateway.passing(packets) == packets[:1]


def test_a_filter_may_name_the_public_address_behind_dnat(lab, gateway):
    public = lab.dnat(9000)
    gateway.writer.fit(rules_of(""))
    gateway.enforce({"to": public.v4, "protocol": "udp"})
    with Link(lab.server) as tap:
        direct = udp((STRANGER.v4, 2), (plan.SERVER.v4, 9000), b"direct")
        send(lab.client, [udp((STRANGER.v4, 1), (public.v4, 9000), b"public"), direct])
        assert [packet[28:] for packet in tap.take()] == [b"direct"]


def test_a_manual_filter_is_in_force_when_its_command_returns_and_goes_with_a_clean_stop(lab, run_inline):
    before = ruleset(lab.gateway)
    inline = run_inline("")
    inline.cli("filters", "add", "--from", plan.SERVER.v4, "--protocol", "udp", "--port", "25")
    assert lost(lab.server, lab.client, plan.CLIENT.v4, port=25)
    assert answered(lab.server, lab.client, plan.CLIENT.v4, port=26)
    assert inline.metric("inline_filtered_packets_total", origin="manual", action="drop") == 1
    assert inline.stop() == 0
    assert ruleset(lab.gateway) == before


@pytest.mark.long
def test_manual_and_static_filters_outlive_a_reload_a_flush_and_a_crash(lab, run_inline):
    def arrives(port):
        return not lost(lab.client, lab.server, plan.SERVER.v4, port=port)

    def counts():
        return {each["origin"]: each["packets"] for each in inline.json("filters", "list")}

    before = ruleset(lab.gateway)
    inline = run_inline("")
    [added] = inline.json("filters", "add", "--to", plan.SERVER.v4, "--port", "9001", "--duration", "1h")
    assert not arrives(9001)
    inline.write_rules(f"[[filter]]\nfrom = '{plan.SERVER.v6}'\nprotocol = 'udp'\nports = 25")
    inline.cli("reload")
    assert lost(lab.server, lab.client, plan.CLIENT.v6, port=25)
    assert answered(lab.client, lab.server, plan.SERVER.v4, port=9002)
    assert counts() == {"static": 1, "manual": 1}

    lab.gateway.iptables("-t mangle -F")
    wait_for(lambda: not arrives(9001), "the repair")
    assert inline.metric("inline_filtered_packets_total", origin="manual", action="drop") >= 2

    inline.process.send_signal(signal.SIGKILL)
    inline.process.wait()
    assert not arrives(9001)
    assert "directly" in inline.cli("filters", "add", "--port", "9002", "--duration", "2s").stderr
    inline.start()
    assert not arrives(9001)
    inline.cli("filters", "delete", added["id"])
    assert answered(lab.client, lab.server, plan.SERVER.v4, port=9001)
    assert inline.stop() == 0
    assert ruleset(lab.gateway) == before


def test_the_kernel_ends_each_manual_filter_by_itself_at_its_own_time(lab, gateway):
    brief, lasting = (udp((STRANGER.v4, 1), (plan.SERVER.v4, port), b"") for port in (7000, 7001))
    gateway.sync([gateway.enforce({"ports": 7001}), gateway.enforce({"ports": 7000}, seconds=2)])
    assert gateway.passing([brief, lasting]) == []
    assert wait_for(lambda: gateway.passing([brief, lasting]), "one to lapse") == [brief]
    gateway.sync([])
    assert "until" not in lab.gateway.run("ipset list -name").stdout


def test_another_gateways_filter_drops_here_until_it_is_deleted_here_for_all(lab, run_inline):
    ends = lab.client, lab.server, plan.SERVER.v4

    def on_topic():
        with lab.gateway.entered():
            return broker.read("inline_decisions")

    with lab.gateway.entered():
        broker = Broker()
    inline = run_inline(broker.rules)
    assert answered(*ends)
    theirs = ManualFilter(FilterRules.model_validate({"to": plan.SERVER.v4}), round(time.time()) + 600)
    _, message = write_change(
        FilterChange(theirs.match, round(time.time() * 1000), theirs.expires, theirs), "edge2"
    )
    broker.send("inline_decisions", message)
    wait_for(lambda: lost(*ends), "the filter")
    assert "kafka:edge2" in inline.cli("decisions", "log").stdout
    inline.cli("filters", "delete", "--all")
    assert answered(*ends)
    wait_for(lambda: any(each["filter"] is None for each in on_topic()), "the removal to be sent")
