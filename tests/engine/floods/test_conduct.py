"""The rows of the table: what is done to heavy traffic, by what the host does with it."""

from itertools import count
from random import Random

import pytest

from inline.lab import stamp
from tests.engine.floods.victim import (
    GAME,
    Victim,
    answer,
    flow,
    forged,
    junk,
    newcomer,
    reflected,
    steady,
    stream,
)
from tests.packets import SERVER
from tests.script import sec

PEER = "192.0.2.7"
SYSLOG = 514


def answers(*names):
    return lambda _, name, packet: answer(packet) if name in names else None


def later(packets, seconds, name):
    return [(at + sec(seconds), name, packet) for at, _, packet in packets]


def assert_untouched(victim):
    assert victim.attacks() == []
    assert {verdict for *_, verdict in victim.verdicts} == {"accept"}


def test_a_server_that_answers_everybody_is_never_attacked_however_sudden_the_crowd():
    victim = Victim(host=answers("crowd")).send(stream("crowd", junk(48, 48), 4000, 0, 3))
    assert_untouched(victim)
    assert victim.notices() == []
    assert victim.services()[SERVER, GAME]["state"] == "answering"


def test_a_tunnel_is_answered_though_both_of_its_ends_send_to_one_port():
    back = stamp.udp((SERVER, 50000), (PEER, 4789), bytes(100))
    victim = Victim(host=lambda *_: back).send(
        stream("tunnel", flow(PEER, 4789, source_port=47808), 2000, 0, 3)
    )
    assert_untouched(victim)
    assert victim.notices() == []
    assert victim.services()[SERVER, 4789]["answered"] > 0.8


def from_new_ports(random):
    return stamp.udp(
        (f"192.0.2.{random.randrange(200)}", random.randint(40000, 60000)), (SERVER, SYSLOG), bytes(90)
    )


def calls(random):
    port = 2 * random.randrange(60)
    return stamp.udp((PEER, 10_000 + port), (SERVER, 30_000 + port), bytes(172))


def around_the_gateway(random, sequence=count(1, 100)):  # noqa: B008
    return stamp.tcp(
        (f"192.0.2.{random.randrange(200)}", 40000), (SERVER, 443), "A", next(sequence), 1, bytes(100)
    )


@pytest.mark.parametrize(
    "make",
    [
        flow(PEER, size=1316),
        flow(PEER, source_port=443),
        steady(200),
        from_new_ports,
        calls,
        around_the_gateway,
    ],
    ids=["video", "from a reflector's port", "sensors", "syslog", "calls", "tcp"],
)
def test_a_silent_stream_from_steady_senders_passes_and_is_named_with_the_way_to_stop_it(make):
    victim = Victim().send(stream("feed", make, 2000, 0, 3))
    assert_untouched(victim)
    [notice] = victim.notices()
    assert "pass, because its senders" in notice and f"inline filters add --to {SERVER} --protocol" in notice


def test_a_time_server_whose_replies_go_around_the_gateway_may_grow_and_may_be_there_at_the_start():
    assert_untouched(
        Victim().send(stream("a", junk(48, 48), 800, 0, 4), stream("b", junk(48, 48), 1300, 4, 6))
    )
    assert_untouched(Victim(is_new=True).send(stream("a", junk(48, 48), 2000, 0, 5)))


def test_a_resolver_whose_queries_go_around_the_gateway_keeps_its_answers():
    assert_untouched(Victim(is_new=True).send(stream("answers", reflected(53), 2000, 0, 4)))


def test_a_flood_that_is_there_at_the_start_is_not_usual_for_a_host_whose_replies_are_seen():
    victim = Victim(host=answers("players"), is_new=True).send(
        stream("junk", junk(30, 30), 3000, 0, 2), stream("players", newcomer(25), 10, 0, 2)
    )
    assert victim.passed("junk", since=1) < 0.05


@pytest.mark.parametrize("refuses", [False, True])
def test_a_game_that_is_down_is_not_attacked_by_its_players(refuses):
    def game(at, _, packet):
        return answer(packet) if not 1 < at < 3 else stamp.port_unreachable(packet) if refuses else None

    victim = Victim(host=game).send(
        stream("before", newcomer(25), 20, 0, 1), stream("players", steady(300), 1500, 1.1, 4)
    )
    assert_untouched(victim)


def test_a_forged_flood_stays_filtered_when_its_service_stops():
    def game(at, name, packet):
        return stamp.port_unreachable(packet) if at > 2 else name == "players" and answer(packet)

    victim = Victim(host=game).send(
        stream("players", steady(5), 50, 0, 3), stream("junk", junk(30, 30), 2000, 0.5, 3)
    )
    assert victim.passed("junk", since=1.5) < 0.05


def test_what_a_host_refuses_is_dropped_until_its_first_answer():
    def game(at, _, packet):
        return stamp.port_unreachable(packet) if at < 3 else answer(packet)

    victim = Victim(host=game).send(stream("players", steady(300), 1500, 0, 4))
    assert victim.attacks() == [(SERVER, "UDP flood")]
    assert "refuses it" in victim.reports[-1].detail
    assert victim.passed("players", 1, 3) < 0.05
    assert victim.passed("players", since=3.3) == 1


def test_a_receiver_that_stops_refusing_gets_its_feed_though_it_never_answers():
    victim = Victim(host=lambda at, _, packet: at < 2 and stamp.port_unreachable(packet))
    assert victim.send(stream("feed", flow(PEER), 2000, 0, 4)).passed("feed", 1, 2) < 0.05
    assert victim.passed("feed", since=3.5) == 1


def test_a_server_that_was_slow_to_start_lifts_the_filter_by_answering_the_trickle():
    victim = Victim(host=lambda at, _, packet: at > 2 and answer(packet))
    assert victim.send(stream("crowd", junk(48, 48), 2000, 0, 5)).passed("crowd", 1, 2) < 0.05
    assert victim.passed("crowd", since=2.6) == 1


@pytest.mark.parametrize("wait", [0.5, 5, 15])
def test_newcomers_get_in_at_their_retry_and_being_answered_does_not_lift_the_filter(wait):
    tries = stream(
        "first try", lambda random: stamp.udp(forged(random), (SERVER, GAME), bytes(25)), 30, 1.5, 3
    )
    victim = Victim(host=answers("first try", "retry")).send(
        stream("junk", junk(25, 25), 1300, 0, 3.5 + wait), tries, later(tries, wait, "retry")
    )
    assert victim.passed("retry") == 1
    assert victim.passed("junk", since=1.5) < 0.05


def test_every_known_sender_is_spared_whether_or_not_it_keeps_its_port():
    victim = Victim().send(
        stream("feeds", steady(20, SYSLOG, 90), 40, 0, 5),
        stream("loggers", from_new_ports, 300, 0, 5),
        stream("junk", lambda random: stamp.udp(forged(random), (SERVER, SYSLOG), bytes(90)), 3000, 3, 5),
    )
    assert victim.passed("feeds") == 1
    assert victim.passed("loggers") > 0.98
    assert victim.passed("junk", since=4) < 0.25


def test_a_gateway_that_takes_over_in_a_flood_keeps_the_feeds_and_lets_a_new_one_in():
    victim = Victim().send(
        stream("junk", junk(25, 25), 3000, 0, 3),
        stream("feed", flow(PEER), 200, 0, 3),
        stream(
            "logger",
            lambda random: stamp.udp(("192.0.2.9", forged(random)[1]), (SERVER, GAME), bytes(25)),
            200,
            0,
            3,
        ),
        stream("new feed", flow("192.0.2.8"), 100, 1.5, 3),
    )
    assert (victim.passed("feed"), victim.passed("logger")) == (1, 1)
    assert victim.passed("new feed") > 0.99
    assert victim.passed("junk", since=1) < 0.05


def test_a_tunnels_new_peer_is_spared_once_it_is_answered_and_does_not_lift_the_filter():
    back = stamp.udp((SERVER, 50000), (PEER, GAME), bytes(25))
    victim = Victim(host=lambda _, name, __: name != "junk" and back).send(
        stream("junk", junk(25, 25), 2000, 0, 4),
        stream("first flow", flow(PEER), 100, 1, 4),
        stream("new flows", newcomer(25), 20, 2.5, 4),
    )
    assert victim.passed("new flows") == 1
    assert victim.passed("junk", since=1) < 0.05


def test_a_length_that_only_earlier_senders_use_is_left_out_of_the_filter():
    def once(*sizes):
        return lambda random: stamp.udp(forged(random), (SERVER, SYSLOG), bytes(random.choice(sizes)))

    victim = Victim().send(stream("logs", once(150), 80, 0, 5), stream("junk", once(48, 200), 1500, 3, 5))
    assert victim.passed("logs") == 1
    assert victim.passed("junk", since=4) < 0.15


def test_a_reflection_does_not_turn_a_filter_on_a_new_silent_service_beside_it():
    victim = Victim().send(stream("ntp", reflected(), 1500, 0, 2), stream("logs", junk(90, 90), 300, 0.5, 2))
    assert (victim.attacks(), victim.passed("logs")) == ([(SERVER, "NTP reflection")], 1)


def test_one_burst_is_no_flood():
    assert_untouched(Victim("[floods]").send(stream("ntp", reflected(5060), 300_000, 0, 0.01)))


def test_a_filter_goes_with_its_own_traffic_while_the_attack_goes_on():
    victim = Victim().send(
        stream("ntp", reflected(), 1500, 0, 4),
        stream("junk", junk(25, 25), 1500, 0, 1.5),
        stream("once", lambda random: stamp.udp(forged(random), (SERVER, GAME), bytes(25)), 20, 2.8, 4),
    )
    assert victim.passed("junk", since=0.8) < 0.05
    assert victim.passed("once") == 1


@pytest.mark.parametrize("to", [SERVER, "198.51.100.0/24"])
def test_a_flood_at_random_ports_spares_the_services_of_its_host_and_its_network(to):
    def scattered(random):
        host = stamp.address_in(to, random) if "/" in to else to
        return stamp.udp(forged(random), (host, random.randint(1, 65535)), bytes(random.randint(20, 60)))

    def once(port):
        return lambda random: stamp.udp(forged(random), (SERVER, port), bytes(random.randint(20, 60)))

    victim = Victim(host=answers("time")).send(
        stream("time", once(1123), 30, 0, 4),
        stream("logs", once(SYSLOG), 30, 0, 4),
        stream("junk", scattered, 4000, 2, 4),
    )
    assert victim.attacks() == [(to, "UDP flood")]
    assert (victim.passed("time"), victim.passed("logs")) == (1, 1)
    assert victim.passed("junk", since=3) < 0.05


def test_a_feed_from_a_reflectors_port_goes_on_through_a_reflection_from_that_port():
    victim = Victim().send(
        stream("trunk", flow(PEER, 5080, 440, source_port=5060), 20, 0, 4),
        stream("sip", reflected(5060), 3000, 2, 4),
    )
    assert victim.passed("trunk") == 1
    assert victim.passed("sip", since=3) < 0.02


def test_a_busy_network_does_not_hide_a_flood_at_one_of_its_hosts():
    def anywhere(random):
        return stamp.udp(forged(random), (stamp.address_in("198.51.100.128/25", random), 123), bytes(48))

    victim = Victim(host=answers("time")).send(
        stream("time", anywhere, 2500, 0, 4), stream("ntp", reflected(), 1500, 2, 4)
    )
    assert victim.attacks() == [(SERVER, "NTP reflection")]
    assert victim.passed("time") == 1


@pytest.mark.parametrize("is_one_way", [False, True])
def test_handshakes_that_finish_are_no_syn_flood(is_one_way):
    random = Random(1)

    def handshake(at):
        proxy, web = forged(random), (SERVER, 443)
        steps = [(proxy, web, "S", 1), (web, proxy, "SA", 7, 2), (proxy, web, "A", 2, 8)]
        return [(at + n, "proxy", stamp.tcp(*step)) for n, step in enumerate(steps[:: 1 + is_one_way])]

    victim = Victim().send([packet for n in range(4000) for packet in handshake(sec(n / 2000))])
    assert_untouched(victim)
    assert victim.engine.take_peer_updates() == []


def test_pings_are_limited_and_a_monitor_that_was_there_before_is_not():
    def ping(random):
        return stamp.echo_request(stamp.address_in("240.0.0.0/24", random), SERVER, bytes(56))

    monitor = stamp.echo_request(PEER, SERVER, bytes(56))
    victim = Victim().send(stream("monitor", lambda _: monitor, 5, 0, 4), stream("pings", ping, 3000, 2, 4))
    assert victim.attacks() == [(SERVER, "ICMP echo flood")]
    assert victim.passed("monitor") == 1
    assert victim.passed("pings", since=3) < 0.05
