import heapq

import pytest

from inline.engine.floods.sampling import DROPPED, FIRST
from inline.lab import stamp
from inline.wire.address import address_of
from tests.engine.floods.victim import GAME, RULES, Victim, flow, forged, junk, newcomer, reflected, stream
from tests.packets import SERVER, SERVER6
from tests.script import drop, reported, rules_of, sec

NEIGHBOUR = "198.51.100.54"


def test_a_flood_under_the_threshold_is_none():
    victim = Victim().send(stream("ntp", reflected(), 750, 0, 5))
    assert (victim.attacks(), victim.passed("ntp")) == ([], 1)


def test_a_flood_is_named_filtered_and_counted_and_then_its_filter_goes():
    victim = Victim().send(stream("ntp", reflected(), 3000, 1, 4))
    assert victim.attacks() == [(SERVER, "NTP reflection")]
    assert victim.passed("ntp", since=2) < 0.02
    assert victim.verdicts[-1][2] == drop("flood_filter")
    [first, *_] = victim.reports[-1].filters
    assert (first["to"], first["source_ports"], first["length"], first["limit"]) == (SERVER, [123], [468], 0)
    assert min(each.first for each in victim.reports if each.first >= 0) == pytest.approx(
        sec(1), abs=sec(0.1)
    )
    assert sum(row[1] for each in victim.reports for row in each.rows) == pytest.approx(9000, 0.05)
    dropped = sum(verdict != "accept" for *_, verdict in victim.verdicts)
    assert sum(each.reasons.get("flood_filter", 0) for each in victim.reports) == dropped

    assert victim.rest(13).reports[-1].is_over
    assert victim.send(stream("late", reflected(), 10, 20, 21)).passed("late") == 1


def test_large_packets_are_a_flood_by_their_size():
    victim = Victim(RULES + "megabits_per_second = 2").send(stream("big", reflected(size=1400), 600, 0, 3))
    assert victim.attacks() == [(SERVER, "NTP reflection")]
    assert "floods.megabits_per_second = 2" in victim.reports[-1].detail
    assert victim.passed("big", since=1.5) < 0.05


def test_report_only_says_what_it_would_drop():
    victim = Victim(f"report_only = true\n{RULES}", hosts_react=False).send(
        stream("ntp", reflected(), 3000, 0, 2)
    )
    assert victim.verdicts[-1][2] == reported("flood_filter")
    dropped, would_drop = (sum(row[at] for each in victim.reports for row in each.rows) for at in (3, 4))
    assert dropped == 0 < would_drop


def test_a_change_of_vector_is_followed():
    victim = Victim().send(
        stream("ntp", reflected(), 3000, 0, 2), stream("ssdp", reflected(1900), 3000, 2, 4)
    )
    assert victim.attacks() == [(SERVER, "NTP reflection"), (SERVER, "SSDP reflection")]
    assert victim.passed("ssdp", since=2.8) < 0.05


def test_two_victims_in_one_network_are_two_floods_and_a_carpet_is_one():
    victim = Victim().send(
        stream("one", reflected(), 3000, 0, 2), stream("other", reflected(161, NEIGHBOUR), 3000, 1, 2)
    )
    assert victim.attacks() == [(SERVER, "NTP reflection"), (NEIGHBOUR, "SNMP reflection")]

    def carpet(random):
        return reflected(to=stamp.address_in("198.51.100.0/24", random))(random)

    victim = Victim().send(stream("carpet", carpet, 5000, 0, 2))
    assert victim.attacks() == [("198.51.100.0/24", "NTP reflection")]
    assert victim.passed("carpet", since=1) < 0.05


def test_floods_at_many_hosts_become_one_at_their_network():
    hosts = [f"198.51.100.{n}" for n in range(1, 6)]
    rules = RULES.replace("000", "00")
    victim = Victim(rules).send(*(stream(to, reflected(to=to), 200, at, 6) for at, to in enumerate(hosts)))
    under_way = {report.target: not report.is_over for report in victim.reports}
    assert [target for target, is_on in under_way.items() if is_on] == ["198.51.100.0/24"]
    assert max(victim.passed(to, since=5) for to in hosts) < 0.05


def test_an_entry_of_servers_is_a_network_too():
    def carpet(random):
        return reflected(to=stamp.address_in("254.0.0.0/16", random))(random)

    victim = Victim(f'gateway.servers = ["254.0.0.0/16"]\n{RULES}').send(stream("carpet", carpet, 5000, 0, 2))
    assert victim.attacks() == [("254.0.0.0/16", "NTP reflection")]


def test_the_hosts_own_lookups_and_allowed_sources_lose_nothing():
    clock, own = ("192.0.2.123", 123), (SERVER, 40000)
    victim = Victim(RULES + '[decisions]\nallow = ["203.0.113.5"]').send(
        stream("ntp", reflected(size=48), 3000, 0, 3),
        stream("asked", lambda _: stamp.udp(own, clock, bytes(48)), 1, 1.5, 2.5),
        stream("answer", lambda _: stamp.udp(clock, own, bytes(48)), 1, 1.6, 2.6),
        stream("allowed", lambda _: stamp.udp(("203.0.113.5", 123), own, bytes(48)), 10, 1, 3),
        stream("peer", lambda _: stamp.udp(("192.0.2.9", 123), (SERVER, 123), bytes(48)), 10, 1, 3),
    )
    assert [victim.passed(name) for name in ("answer", "allowed", "peer")] == [1, 1, 1]
    assert victim.passed("ntp", since=1) < 0.05


def test_an_error_about_the_hosts_own_packet_is_solicited_and_its_own_errors_answer_nothing():
    sent = stamp.udp((SERVER, 40000), ("192.0.2.9", 53), b"query")
    stranger = stamp.udp(("240.0.0.1", 123), (SERVER, 50000), bytes(440))

    def backscatter(random):
        return stamp.port_unreachable(stamp.udp((SERVER, 4000), forged(random), b"query"))

    victim = Victim().send(
        stream("icmp", backscatter, 3000, 0, 3),
        stream("ntp", reflected(), 3000, 0, 3),
        stream("sent", lambda _: sent, 1, 1.5, 2.5),
        stream("error", lambda _: stamp.port_unreachable(sent), 1, 1.6, 2.6),
        stream("refusal", lambda _: stamp.port_unreachable(stranger), 1, 1.5, 2.5),
        stream("stranger", lambda _: stranger, 1, 1.6, 2.6),
    )
    assert (victim.passed("error"), victim.passed("stranger")) == (1, 0)
    assert victim.passed("icmp", since=1) < 0.05


def test_newcomers_of_a_usual_length_are_cut_out_of_a_flood_of_random_lengths():
    victim = Victim().send(
        stream("players", newcomer(25), 30, 0, 8), stream("junk", junk(1, 1400), 3000, 5, 8)
    )
    assert victim.attacks() == [(SERVER, "UDP flood")]
    assert victim.passed("players") == 1
    assert victim.passed("junk", since=6) < 0.05


def test_a_flood_that_sends_each_packet_twice_does_not_crowd_out_real_retries():
    flood = stream("junk", junk(25, 25), 800, 0, 4)
    victim = Victim().send(
        flood,
        [(at + sec(0.2), name, packet) for at, name, packet in flood],
        stream("first try", newcomer(25), 5, 2, 3),
        stream("second try", newcomer(25), 5, 3, 4),
    )
    assert victim.passed("second try") == 1


def web_syn(random):
    return stamp.tcp(forged(random), (SERVER, 80), "S", 1)


@pytest.mark.parametrize("honest", [web_syn, junk(30, 90)], ids=["web", "game"])
@pytest.mark.parametrize(("flood_rate", "honest_rate"), [(4000, 15), (8000, 50), (8000, 150), (1500, 400)])
def test_the_honest_traffic_in_and_after_a_flood_is_no_vector_of_it(honest, flood_rate, honest_rate):
    victim = Victim().send(
        stream("ntp", reflected(), flood_rate, 8, 10), stream("honest", honest, honest_rate, 0, 12)
    )
    assert victim.attacks() == [(SERVER, "NTP reflection")]
    assert victim.engine.take_peer_updates() == []
    assert victim.passed("honest") == 1


def test_syns_that_join_a_flood_at_a_busy_host_are_a_vector_of_it():
    victim = Victim().send(
        stream("ntp", reflected(), 3000, 8, 11),
        stream("honest", web_syn, 400, 0, 11),
        stream("forged", web_syn, 1500, 9, 11),
    )
    assert victim.attacks() == [(SERVER, "NTP reflection"), (SERVER, "SYN flood")]


def test_a_refused_flood_from_one_source_is_filtered_by_that_source():
    def one(random):
        return stamp.udp(("240.0.0.1", random.randint(1024, 65535)), (SERVER, GAME), bytes(25))

    victim = Victim(host=lambda _, __, packet: stamp.port_unreachable(packet))
    victim.send(stream("junk", one, 1500, 0, 2), stream("players", newcomer(25), 20, 0, 2))
    assert victim.reports[-1].filters[0]["from"] == "240.0.0.1"
    assert victim.passed("players") == 1


def test_syns_get_no_filter_but_are_named():
    def syn(random):
        return stamp.tcp(forged(random), (SERVER, GAME), "S", random.getrandbits(32))

    victim = Victim().send(stream("syn", syn, 3000, 0, 2))
    assert (victim.attacks(), victim.passed("syn")) == ([(SERVER, "SYN flood")], 1)
    assert 'set tcp.ports = "all"' in victim.reports[-1].detail


def sample(victim, packets, weight=1, public=(0, 0)):
    for at, _, packet in packets:
        victim.wait_until(at)
        victim.engine.sample(packet, 0, min(len(packet), 128), weight, public, at)
    return victim.rest(0.5)


def test_live_the_filter_is_leased_renewed_and_withdrawn():
    victim = sample(Victim(live=True), stream("ntp", reflected(), 200, 0, 5), 16, address_of("203.0.113.1"))
    assert victim.reports[-1].public_address == "203.0.113.1"
    updates = victim.engine.leases.take_unsent()
    assert [each.seconds for each in updates if each.filter == updates[0].filter] == [6, 6, 6]
    victim.engine.apply(rules_of(""))
    assert updates[0]._replace(seconds=0) in victim.rest(0.5).engine.leases.take_unsent()
    assert victim.reports[-1].is_over


def test_a_replacement_worker_knows_the_flood_the_services_and_the_senders():
    feed = stream("feed", flow("192.0.2.7"), 20, 0, 4)
    first = Victim().send(feed, stream("junk", junk(30, 30), 1500, 3, 4))
    second = Victim(live=True, is_new=True)
    second.wait_until(sec(4.5))
    for saved in first.engine.journal.take_saved():
        second.engine.guards["floods"].restore(saved, sec(4.5))
    assert second.services()[SERVER, GAME]["usual_packets_per_second"] == 20
    lease, *_ = sample(second, stream("junk", junk(30, 30), 200, 4.5, 5.3), 16).engine.leases.take_unsent()
    assert lease.spared.senders == ("192.0.2.7",)


def test_live_under_report_only_no_filter_is_asked_for():
    victim = sample(
        Victim(RULES + "report_only = true", live=True), stream("ntp", reflected(), 200, 0, 2), 16
    )
    assert victim.reports[-1].filters
    assert victim.engine.leases.take_unsent() == []


def test_a_few_heavy_samples_in_anothers_flood_make_no_attack():
    assert (
        sample(Victim("[floods]", live=True), stream("honest", junk(30, 30), 4, 0, 1), 4096).attacks() == []
    )


def test_a_static_filter_matches_either_way_and_leaves_its_limit():
    rules = f'[[filter]]\nto = "{SERVER6}"\nsource_ports = [123]\nlimit = 10\n[[filter]]\nfrom = "{SERVER}"\n'
    victim = Victim(rules).send(
        stream("in", lambda _: stamp.udp(("2001:db8:1::1", 123), (SERVER6, 999), b""), 100, 1, 3),
        stream("other port", lambda _: stamp.udp(("2001:db8:1::1", 124), (SERVER6, 999), b""), 10, 1, 3),
        stream("out", lambda _: stamp.udp((SERVER, 1), ("192.0.2.7", 2), b""), 10, 1, 3),
    )
    assert victim.passed("in", since=2) == pytest.approx(0.1, abs=0.02)
    assert (victim.passed("other port"), victim.passed("out")) == (1, 0)


def test_a_flood_that_xdp_drops_gets_its_filter_and_lends_no_weight_to_honest_packets():
    victim = Victim("[floods]", live=True)
    samples = heapq.merge(stream("ntp", reflected(), 500, 0, 5), stream("honest", junk(30, 90), 200, 0, 5))
    for at, name, packet in samples:
        victim.wait_until(at)
        victim.engine.sample(
            packet,
            0,
            len(packet),
            600 if name == "ntp" else 1,
            (0, 0),
            at,
            DROPPED if name == "ntp" else FIRST,
        )
    victim.rest(0.3)
    assert victim.attacks() == [(SERVER, "NTP reflection")]
    assert {each.reason for each in victim.engine.leases.take_unsent()} == {"NTP reflection"}
    assert "NOT STOPPED" not in victim.reports[-1].detail
