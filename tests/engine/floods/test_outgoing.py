"""What a protected host sends: its floods are named and left alone, and its honest traffic is no attack."""

import shlex
from itertools import count

import pytest

from inline.lab import stamp
from tests.engine.floods.victim import RULES, Victim, answer, stream
from tests.packets import SERVER, SERVER6
from tests.script import sec

THIRD_PARTY, THIRD_PARTY6 = "203.0.113.9", "2001:db8:9::9"


def any_port(random):
    return random.randint(1024, 65535)


def udp(source_port=None, port=None, to=THIRD_PARTY, size=100, source=SERVER):
    return lambda random: stamp.udp(
        (source, source_port or any_port(random)),
        (stamp.address_in(to, random), port or any_port(random)),
        random.randbytes(size),
    )


def tcp(flags):
    return lambda random: stamp.tcp(
        (SERVER, any_port(random)), (THIRD_PARTY, 80), flags, random.getrandbits(32)
    )


def copies(_):
    return stamp.udp((SERVER, 4000), (THIRD_PARTY, 9), bytes(1400))


def pings(random):
    return stamp.echo_request(SERVER, THIRD_PARTY, random.randbytes(56))


@pytest.mark.parametrize(
    ("make", "vector", "options"),
    [
        (udp(port=80), "UDP flood", f"--from {SERVER} --to {THIRD_PARTY} --protocol udp --port 80"),
        (udp(4000), "UDP flood", f"--from {SERVER} --to {THIRD_PARTY} --protocol udp"),
        (udp(to="203.0.113.0/24"), "UDP flood", f"--from {SERVER} --to 203.0.113.0/24 --protocol udp"),
        (
            udp(to=THIRD_PARTY6, source=SERVER6),
            "UDP flood",
            f"--from {SERVER6} --to {THIRD_PARTY6} --protocol udp",
        ),
        (copies, "UDP flood", f"--from {SERVER} --to {THIRD_PARTY} --protocol udp --port 9"),
        (tcp("S"), "SYN flood", f"--from {SERVER} --to {THIRD_PARTY} --protocol tcp --port 80"),
        (tcp("A"), "ACK flood", f"--from {SERVER} --to {THIRD_PARTY} --protocol tcp --port 80"),
        (pings, "ICMP echo flood", f"--from {SERVER} --to {THIRD_PARTY} --protocol icmp"),
    ],
    ids=["one port", "one socket", "carpet", "ipv6", "copies", "syn", "ack", "pings"],
)
def test_a_flood_is_named_within_a_second_with_its_host_and_its_filter_and_passes(make, vector, options):
    victim = Victim().send(stream("flood", make, 2000, 0, 1))
    _, host, _, to, *_ = shlex.split(options)
    assert victim.attacks() == [(f"{to} from {host}", f"outgoing {vector}")]
    assert victim.engine.journal.take_events()[0].at < sec(1)
    assert victim.reports[-1].detail.endswith(f"To stop it: inline filters add {options}")
    assert sum(row[1] for each in victim.reports for row in each.rows) == pytest.approx(2000, 0.2)
    assert victim.passed("flood") == 1


def test_a_victim_that_refuses_or_answers_a_little_is_still_flooded_and_the_record_ends_with_the_flood():
    turns = count()
    victim = Victim(
        host=lambda _, __, packet: stamp.port_unreachable(packet) if next(turns) % 100 else answer(packet)
    )
    assert len(victim.send(stream("flood", udp(), 1500, 0, 1.5)).attacks()) == 1
    assert not victim.rest(5).reports[-1].is_over
    assert victim.rest(8).reports[-1].is_over


def test_the_filter_that_is_offered_stops_the_flood():
    filter = f'[[filter]]\nfrom = "{SERVER}"\nto = "{THIRD_PARTY}"\nprotocol = "udp"\nports = [80]'
    victim = Victim(RULES + filter).send(stream("flood", udp(port=80), 2000, 0, 1))
    assert (victim.attacks(), victim.passed("flood")) == ([], 0)


def calls(random):
    return udp(10_000 + 2 * random.randrange(60), 5004)(random)


def served_around_the_gateway(random):
    ends = (SERVER, 443), (THIRD_PARTY, 40_000 + random.randrange(100))
    return stamp.tcp(*ends, "A", random.getrandbits(32), 1, bytes(1000))


@pytest.mark.parametrize("make", [udp(5004, 5004, size=1316), calls, served_around_the_gateway])
@pytest.mark.parametrize("refuses", [False, True])
def test_a_feed_is_no_attack_even_if_its_receiver_is_down_and_gets_one_notice(make, refuses):
    turns = count()
    victim = Victim(
        host=lambda _, __, packet: refuses and next(turns) % 1500 == 0 and stamp.port_unreachable(packet)
    )
    assert victim.send(stream("feed", make, 1300, 0, 4.5)).attacks() == []
    [notice] = victim.notices()
    assert f"inline filters add --from {SERVER} --to {THIRD_PARTY}" in notice


def test_logs_from_new_sockets_are_usual_if_they_were_there_first_or_have_grown():
    assert Victim(is_new=True).rest(0.1).send(stream("logs", udp(port=514), 1500, 0.1, 4)).attacks() == []
    logs = stream("before", udp(port=514), 700, 0, 3), stream("after", udp(port=514), 1500, 3, 4.5)
    assert Victim().send(*logs).attacks() == []


def handshakes():
    steps = []
    for number in range(2000):
        own, far, at = (SERVER, 10_000 + number), (THIRD_PARTY, 443), sec(number / 1500)
        steps += [(at, own, far, "S", 1), (at + sec(0.2), far, own, "SA", 7, 2)]
        steps += [(at + sec(0.21), own, far, "A", 2, 8), (at + sec(0.3), far, own, "A", 8, 2)]
    return sorted((at, "proxy", stamp.tcp(*step)) for at, *step in steps)


TUNNEL = stamp.udp((THIRD_PARTY, 50_000), (SERVER, 4789), bytes(100))


@pytest.mark.parametrize(
    ("packets", "host"),
    [
        (lambda: stream("lookups", udp(port=53), 1500, 0, 1.5), lambda _, __, packet: answer(packet)),
        (lambda: stream("upload", copies, 1500, 0, 1.5), lambda at, _, packet: at == 0 and answer(packet)),
        (lambda: stream("tunnel", udp(port=4789), 1500, 0, 1.5), lambda *_: TUNNEL),
        (lambda: stream("replies", udp(123, to="240.0.0.0/4"), 1500, 0, 1.5), None),
        (handshakes, None),
    ],
    ids=["a resolver", "an upload", "a tunnel", "replies to requests that go around the gateway", "a proxy"],
)
def test_what_is_answered_or_has_no_one_victim_is_no_attack(packets, host):
    victim = Victim(host=host).send(packets())
    assert (victim.attacks(), victim.notices()) == ([], [])
