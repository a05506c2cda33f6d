"""Floods that are shaped to get past the guard. Each is named within a second, and then stopped."""

import socket
from ipaddress import ip_address

import pytest

from inline.engine.floods import detector
from inline.engine.floods.vectors import REFLECTORS
from inline.lab import stamp
from inline.lab.traffic.messages import WWW, Question
from tests.engine.floods.victim import GAME, RULES, Victim, answer, flow, forged, junk, reflected, stream
from tests.packets import SERVER, SERVER6
from tests.script import sec

PEER = "192.0.2.7"
QUESTION = Question(7, "www.example.test")


def assert_stopped(victim, vector, target=SERVER, start=0):
    assert victim.attacks() == [(target, vector)]
    started = next(each for each in victim.engine.journal.take_events() if each.what == "attack_started")
    assert started.at < sec(start + 1)
    assert victim.passed("flood", since=start + 1) <= 0.05
    assert "NOT STOPPED" not in victim.reports[-1].detail


def at_53(payload, source_port=None):
    return lambda random: stamp.udp(forged(random, source_port), (SERVER, 53), payload(random))


def query(_):
    return QUESTION.query()


def name_server(_, name, packet):
    asker = packet[12:16], int.from_bytes(packet[20:22])
    return name == "lookups" and stamp.udp((SERVER, 53), asker, QUESTION.response(WWW))


AT_PORT_53 = {
    "noise": (at_53(lambda random: random.randbytes(random.randint(0, 600))), "UDP flood"),
    "noise as long as a query": (at_53(lambda random: random.randbytes(len(query(0)))), "UDP flood"),
    "ntp": (at_53(lambda _: bytes(440), 123), "NTP reflection"),
    "answers from port 53": (at_53(lambda _: QUESTION.response(WWW), 53), "DNS reflection"),
}


@pytest.mark.parametrize("shape", AT_PORT_53)
def test_a_name_servers_port_takes_its_queries_and_no_flood(shape):
    make, vector = AT_PORT_53[shape]
    victim = Victim(host=name_server).send(
        stream("lookups", at_53(query), 100, 0, 3),
        stream("old resolvers", at_53(query, 53), 10, 0, 3),
        stream("flood", make, 2000, 1, 3),
    )
    assert_stopped(victim, vector, start=1)
    assert (victim.passed("lookups"), victim.passed("old resolvers")) == (1, 1)


@pytest.mark.parametrize("refuses", [False, True])
def test_queries_at_a_host_with_no_name_server_are_a_flood(refuses):
    victim = Victim(host=lambda _, __, packet: refuses and stamp.port_unreachable(packet))
    assert_stopped(victim.send(stream("flood", at_53(query), 2000, 0, 2)), "DNS query flood")


def test_a_name_server_whose_replies_go_around_the_gateway_keeps_a_sudden_crowd():
    victim = Victim().send(
        stream("usual", at_53(query), 20, 0, 4), stream("crowd", at_53(query), 1500, 4, 5.5)
    )
    assert (victim.attacks(), victim.passed("crowd")) == ([], 1)


def test_a_vpn_on_port_53_is_no_flood():
    victim = Victim(host=lambda _, __, packet: answer(packet)).send(stream("vpn", flow(PEER, 53), 1500, 0, 2))
    assert (victim.attacks(), victim.passed("vpn")) == ([], 1)


def test_dhcp_answers_are_exempt_only_up_to_a_rate():
    def offer(random):
        return stamp.udp(forged(random, 67), (SERVER, 68), bytes(300))

    victim = Victim(RULES.replace("000", "500")).send(stream("flood", offer, 4000, 0, 2))
    assert_stopped(victim, "UDP flood")


def test_a_dhcp_answer_passes_a_filter_for_every_port():
    def scattered(random):
        return stamp.udp(forged(random), (SERVER, random.randint(1, 2000)), bytes(300))

    victim = Victim().send(
        stream("flood", scattered, 2000, 0, 2),
        stream("dhcp", lambda random: stamp.udp(forged(random, 67), (SERVER, 68), bytes(300)), 10, 1, 2),
    )
    assert_stopped(victim, "UDP flood")
    assert victim.passed("dhcp") == 1


def solicitation(hop_limit):
    def make(random):
        body = bytearray(b"\x87" + bytes(7) + stamp.packed(SERVER6))
        source = stamp.address_in("2001:db8:8000::/33", random)
        packet = stamp.datagram(source, stamp.packed(SERVER6), socket.IPPROTO_ICMPV6, body)
        return packet[:7] + bytes([hop_limit]) + packet[8:]

    return make


def test_neighbour_discovery_is_spared_only_from_the_link():
    victim = Victim().send(
        stream("flood", solicitation(60), 2000, 0, 2), stream("neighbours", solicitation(255), 20, 0, 2)
    )
    assert_stopped(victim, "ICMP flood", SERVER6)
    assert victim.passed("neighbours") == 1


@pytest.mark.parametrize(
    ("rules", "make", "why"),
    [
        ("", solicitation(255), "it is neighbour discovery from the gateway's own link"),
        ('decisions.allow = ["240.0.0.0/4"]\n', reflected(), "its sources are on the allow list"),
    ],
    ids=["neighbours", "allowed"],
)
def test_a_flood_that_is_exempt_passes_and_is_named(rules, make, why):
    victim = Victim(rules + RULES).send(stream("flood", make, 1500, 0, 3.5))
    assert (len(victim.attacks()), victim.passed("flood"), victim.reports[-1].filters) == (1, 1, [])
    assert f"NOT STOPPED, because {why}" in victim.reports[-1].detail


@pytest.mark.parametrize("is_answered", [False, True])
def test_errors_that_quote_one_flow_are_a_flood_and_other_flows_still_get_theirs(is_answered):
    bait = stamp.udp(("240.0.0.1", 4000), (SERVER, GAME), b"bait")
    error = stamp.port_unreachable(answer(bait))
    asked = stream("asked", lambda random: stamp.udp((SERVER, 4000), forged(random), b"answer"), 50, 1, 2)
    victim = Victim(host=lambda _, name, packet: is_answered and name == "bait" and answer(packet)).send(
        stream("bait", lambda _: bait, 1, 0, 1),
        stream("flood", lambda _: error, 2000, 0.01, 2),
        asked,
        [(at + 1, "errors", stamp.port_unreachable(packet)) for at, _, packet in asked],
    )
    assert_stopped(victim, "ICMP flood")
    assert victim.passed("errors") == 1


def test_icmp_of_random_types_is_stopped_and_pings_are_not():
    def any_type(random):
        body = bytearray([random.randint(9, 255)]) + bytes(40)
        return stamp.datagram(forged(random)[0], stamp.packed(SERVER), socket.IPPROTO_ICMP, body)

    victim = Victim().send(
        stream("flood", any_type, 2000, 0, 2),
        stream("pings", lambda random: stamp.echo_request(forged(random)[0], SERVER, bytes(37)), 10, 1, 2),
    )
    assert_stopped(victim, "ICMP flood")
    assert victim.passed("pings") == 1


@pytest.mark.parametrize("make", [reflected(), junk(30, 30)], ids=["reflection", "forged"])
def test_forged_handshakes_do_not_make_a_host_one_way(make):
    pairs = [
        (sec(n / 10) + step, "pairs", stamp.tcp((f"240.0.0.{n}", 4000), (SERVER, 80), flags, 1 + step, step))
        for n in range(20)
        for step, flags in enumerate("SA")
    ]
    victim = Victim(f"{RULES}[tcp]").send(pairs, stream("flood", make, 2000, 2, 4))
    assert len(victim.attacks()) == 1
    assert victim.passed("flood", since=3) <= 0.05


@pytest.mark.parametrize("sources", ["240.0.0.0/4", "240.0.0.0/24"])
def test_a_random_protocol_in_each_packet_gets_one_filter_that_spares_the_hosts_own(sources):
    def protocol(numbers, sources):
        return lambda random: stamp.datagram(
            stamp.address_in(sources, random), stamp.packed(SERVER), random.choice(numbers), bytearray(30)
        )

    victim = Victim().send(
        stream("tunnels", protocol([4], "192.0.2.0/24"), 5, 0, 6),
        stream("players", junk(22, 22), 5, 0, 6),
        stream("flood", protocol(range(5, 256), sources), 2000, 2, 6),
    )
    assert_stopped(victim, "IP protocol flood", start=2)
    assert victim.reports[-1].filters[0]["protocol"] == "other"
    assert (victim.passed("tunnels"), victim.passed("players")) == (1, 1)


def test_the_filters_for_every_reflector_at_once_are_merged_and_spare_their_peers():
    def any_reflector(random):
        port = random.choice(list(REFLECTORS))
        return reflected(port, size=200 + port % 900)(random)

    def peers(random):
        port = random.choice([5060, 4500, 27015])
        return stamp.udp(forged(random, port), (SERVER, port), bytes(200 + port % 900))

    victim = Victim(RULES.replace("000", "0000")).send(
        stream("flood", any_reflector, 20_000, 0, 1.5), stream("peers", peers, 40, 0.5, 1.5)
    )
    assert victim.attacks() == [(SERVER, "multi-vector flood")]
    assert len(victim.reports[-1].filters) == detector.MAX_FILTERS_EACH
    assert victim.passed("flood", since=1) <= 0.05
    assert victim.passed("peers") == 1


def refuses(_, __, packet):
    return stamp.port_unreachable(packet)


def ping_from(source):
    return lambda random: stamp.echo_request(source, SERVER, random.randbytes(56))


def at_40_ports(source=forged):
    return lambda random: stamp.udp(source(random), (SERVER, GAME + random.randrange(40)), bytes(30))


@pytest.mark.parametrize(
    ("make", "host", "vector"),
    [
        (flow(PEER), refuses, "UDP flood"),
        (at_53(query), refuses, "DNS query flood"),
        (ping_from(PEER), None, "ICMP echo flood"),
        (at_40_ports(), None, "UDP flood"),
    ],
    ids=["a known sender at a closed port", "queries at one", "a known sender's pings", "many silent ports"],
)
def test_a_trickle_that_is_sent_ahead_of_a_flood_does_not_excuse_it(make, host, vector):
    victim = Victim(host=host).send(
        stream("ahead", make, 100, 0, 4),
        stream("flood", make, 5000, 4, 5.5),
        stream("monitor", ping_from("192.0.2.8"), 10, 0, 5.5),
    )
    assert victim.attacks() == [(SERVER, vector)]
    assert victim.passed("flood", since=5) <= 0.05
    assert victim.passed("monitor") == 1


@pytest.mark.parametrize(
    ("make", "host"),
    [
        (flow(PEER), lambda at, name, packet: at > 4 and refuses(at, name, packet)),
        (at_40_ports(lambda random: (f"192.0.2.{random.randrange(100)}", forged(random)[1])), None),
        (at_40_ports(), lambda _, __, packet: answer(packet)),
    ],
    ids=["a feed whose receiver restarts", "logs to many ports", "a crowd at many games"],
)
def test_honest_traffic_that_grows_like_those_floods_is_left_alone(make, host):
    victim = Victim(host=host).send(stream("light", make, 100, 0, 4), stream("heavy", make, 1500, 4, 5.5))
    assert (victim.attacks(), victim.passed("heavy")) == ([], 1)


@pytest.mark.parametrize(
    ("make", "ahead"), [(junk(900, 900), 600), (at_53(lambda _: query(0) + bytes(860)), 5)]
)
@pytest.mark.parametrize("capacity", [0, 8])
def test_a_flood_that_has_made_itself_look_usual_passes_with_a_notice_until_it_does_harm(
    make, ahead, capacity
):
    victim = Victim(f"{RULES}capacity_megabits = {capacity}").send(
        stream("ahead", make, ahead, 0, 4), stream("flood", make, 1400, 4, 7)
    )
    if capacity:
        assert "near floods.capacity_megabits" in victim.reports[-1].detail
        assert victim.passed("flood", since=6) < 0.8
    else:
        assert (victim.attacks(), victim.passed("flood"), len(victim.notices())) == ([], 1, 1)


def weighed(victim, streams):
    """Each stream has the weight of its samples."""
    for at, weight, packet in sorted(each for packets in streams for each in packets):
        victim.wait_until(at)
        victim.engine.sample(packet, 0, len(packet), weight, (0, 0), at)
    return victim.rest(0.3)


def hosts(count):
    return [str(ip_address("254.0.0.1") + 256 * number) for number in range(count)]


def filtered(victim):
    leases = {each.match: each for each in victim.engine.leases.take_unsent()}
    return [str(match.to[0]) for match, lease in leases.items() if lease.seconds]


MANY = f"gateway.servers = {hosts(77)}\n{RULES}".replace("'", '"')


def test_a_burst_at_each_of_76_hosts_leaves_room_for_a_real_flood():
    *others, target = hosts(77)
    bursts = [stream(16, reflected(to=each), 1000, 0, 0.09) for each in others]
    victim = weighed(Victim(MANY, live=True), [*bursts, stream(16, reflected(to=target), 200, 2, 2.6)])
    assert (target, "NTP reflection") in victim.attacks()
    assert target in filtered(victim)


def test_a_small_flood_gives_its_place_to_a_large_one_and_not_to_its_like():
    *others, like, large = hosts(66)
    small = [stream(16, reflected(to=each), 100, 0, 1.6) for each in others]
    late = [stream(16, reflected(to=like), 100, 0.4, 1.6), stream(16, reflected(to=large), 1000, 1.2, 1.6)]
    victim = weighed(Victim(MANY, live=True), small + late)
    in_force = filtered(victim)
    assert (large in in_force, like in in_force, len(set(in_force))) == (True, False, detector.MAX_FLOODS)
    assert len(in_force) <= detector.MAX_FILTERS
    assert any("64 other floods" in each for each in victim.notices())
